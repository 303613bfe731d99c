"""The docs' commands give the output that the docs show."""

import re
import shutil

import pytest

from grms_luigi.config.fields import format_setting_name
from grms_luigi.config.settings import Settings
from support.commands import run_command
from support.example import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


def normalize_output(output):
    """Return the lines without timings and the notices of a first run."""
    output = re.sub(r" *\d+\.\d\d s\b", " TIME", output)
    return [line for line in output.splitlines() if not line.startswith(("Compiling", "Installing"))]


@pytest.mark.parametrize("page", ["README.md", "docs/algorithm.md"])
def test_console_blocks_match_output(page):
    shutil.copytree(CHECKOUT / "data", "data")
    shutil.copy(CHECKOUT / "luigi.cfg", ".")
    sessions = "".join(re.findall(r"```console\n(.*?)```", (CHECKOUT / page).read_text(), re.S))
    commands = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", sessions, re.M)
    assert commands
    for command, expected in commands:
        printed = run_command("bash", "-o", "pipefail", "-c", f"exec 2>&1; {command}").stdout
        assert normalize_output(printed) == normalize_output(expected), command


def test_run_script_prints_readme_lists():
    for directory in ("data", "scripts"):
        shutil.copytree(CHECKOUT / directory, directory)
    shutil.copy(CHECKOUT / "luigi.cfg", ".")
    with open("scripts/setup", "w") as setup:  # these tests are already running in what it installs
        setup.write("#!/bin/sh\n")
    rows = ["\t".join(line.split("\t")[:2]) for line in run_command("scripts/run").stdout.splitlines()]
    assert len(rows) == 8
    assert all(row in (CHECKOUT / "README.md").read_text() for row in rows)


def test_settings_page_lists_every_setting():
    manual = (CHECKOUT / "docs" / "settings.md").read_text()
    assert [name for name in Settings.get_definitions() if f"`{format_setting_name(name)}`" not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
