"""The embedded runner with spawned processes, and without the system calls that Windows lacks."""

import os
import sys
from pathlib import Path

import pytest

from support.commands import run_command, run_grms, run_luigi
from support.databases import read_table_rows
from support.example import CHECKOUT, EXAMPLE_PATH, EXAMPLE_ROWS


@pytest.fixture(autouse=True)
def simulate_windows(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT / "tests" / "support" / "laptop"), prepend=os.pathsep)


def test_simulation_hides_posix_calls():
    script = "import os, multiprocessing as m; __name__='grms_luigi'; print(m.get_start_method(), hasattr(os, 'fork'))"
    assert run_command(sys.executable, "-c", script).stdout == "spawn False\n"


def test_luigi_publishes_with_spawned_workers():
    run_luigi("SaveToDB", "--purchases", EXAMPLE_PATH, "--workers", 2, timeout=300)
    assert read_table_rows() == EXAMPLE_ROWS


def test_run_replaces_file_and_publishes_tables():
    Path("lists.tsv").touch()
    run_grms("run", EXAMPLE_PATH, "--output", "lists.tsv", "--force")
    assert len(Path("lists.tsv").read_text().splitlines()) == len(EXAMPLE_ROWS)
    run_grms("run", EXAMPLE_PATH, "--all")
    assert read_table_rows() == EXAMPLE_ROWS


def test_classic_job_counts_words():
    for name in "ab":
        Path(name).write_text("é b é\n" * 50_000, "utf-8")
    process = run_grms("classic", "word-count", "a", "b", "--threads", 2)
    assert sorted(process.stdout.splitlines()) == ["b\t100000", "é\t200000"]
