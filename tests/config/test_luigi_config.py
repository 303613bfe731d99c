"""A config is read as its author intended, or the run stops with a one-line error."""

import os
import sys
from pathlib import Path

import pytest
from luigi.configuration import get_config

from grms_luigi import DuplicateDataForResult, SaveAll, SaveSimilarItems, SaveToDB, WordCount
from grms_luigi.cli.arguments import parse_arguments
from grms_luigi.config.settings import resolve_settings
from grms_luigi.errors import SettingError
from support.commands import run_command, run_grms, run_luigi
from support.databases import read_table_rows
from support.example import EXAMPLE_PATH, EXAMPLE_ROWS

PASSWORD_LINE = "db = mysql://shop:s3cret@127.0.0.1/shop\n"


def write_config(text):
    Path("luigi.cfg").write_text(text)
    get_config().read_string(text)


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("table = results  # live", "table", "results"),
        ("table = results #live", "table", "results"),
        ("table = results\t; live", "table", "results"),
        ("table = # none yet", "table", "results"),
        ("top-n = 5  # 10 was too many", "top_n", 5),
        ('table = "live"  # quoted', "table", "live"),
        ("table = 'a # b'", "table", "a # b"),
        ("order-column = Order #", "order_column", "Order #"),
        ("order-column = Order #  # as exported", "order_column", "Order #"),
        ("purchases = shop #2/a#b.csv", "purchases", "shop #2/a#b.csv"),
        ("purchases = ${SHOP}/100%.csv", "purchases", "north/100%.csv"),
        ("purchases = %(root)s/100%.csv", "purchases", "/srv/100%.csv"),
        ("purchases = %(root)s/100%%.csv", "purchases", "/srv/100%.csv"),
        ("where = kind = 'a #b'\n  and paid", "where", "kind = 'a #b'\nand paid"),
        ("query = select '%a #b'\n  from ${SHOP}", "query", "select '%a #b'\nfrom north"),
    ],
)
@pytest.mark.parametrize("section", ["grms", "SaveToDB"])
def test_read_value_strips_quotes_and_comments(monkeypatch, recwarn, section, line, name, value):
    monkeypatch.setenv("SHOP", "north")
    write_config(f"[DEFAULT]\nroot = /srv\n[{section}]\n{line}\n")
    assert getattr(SaveToDB(), name) == value
    assert not recwarn


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[GRMS]\ntop-n = 5", r"\[GRMS\].* \[grms\]"),
        ("[ grms ]\ntop-n = 5", r"mean \[grms\]"),
        ("[grms_luigi]\ntop-n = 5", r"mean \[grms\]"),
        ("[grsm]\ntop-n = 5", r"mean \[grms\]"),
        ("[SaveToDb]\ntable = live", r"mean \[SaveToDB\]"),
        ("[SaveSimilarItem]\ntop-n = 5", r"mean \[SaveSimilarItems\]"),
        ("[SaveToDB]\nTable = live", r"Table under \[SaveToDB\]. Did you mean table"),
        ("[PersonalLists]\nneighbors = 5", "neighbours"),
        ("[grms]\ntop-n = 5\ntop_n = 6", "both top-n and top_n"),
        (f"[grms]\ntable = live\n  {PASSWORD_LINE}", "indented"),
        ("[grms]\nworkdir = $HOME/work", r"\$\{NAME\}"),
        ("[grms]\ndb = mysql://shop:s3cret%@${NO_SUCH_HOST}/shop", "not set"),
        ("[grms]\nexclude-items = ${BLANK}", "empty"),
    ],
)
def test_config_error_names_mistake_without_value(monkeypatch, text, expected_message):
    monkeypatch.setenv("BLANK", "")
    write_config(text)
    with pytest.raises(SettingError, match=expected_message) as raised:
        SaveToDB()
    assert "s3cret" not in str(raised.value)


def test_check_sections_ignores_other_pipelines():
    write_config("[SaveToS3]\ntable = a\n[NightlySaveToDB]\ntable = b\n[grpc]\nthreads = 1\n[grms_north]\ntable = c\n")
    assert SaveToDB().table == "results"


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (f"[grms]\n{PASSWORD_LINE}".encode("utf-8-sig"), "byte-order mark"),
        (f"[grms]\n{PASSWORD_LINE}".encode("utf-16"), "byte-order mark"),
        (f"[grms]\ntable = caf\xe9\n{PASSWORD_LINE}".encode("latin-1"), "UTF-8"),
        (PASSWORD_LINE.encode(), "line 1, is in no section"),
        (f"[grms]\n{PASSWORD_LINE}{PASSWORD_LINE}".encode(), "line 3, sets db a second time"),
        (b"[grms]\n[grms]\n", "[grms] a second time"),
        (b"[grms]\ns3cret\n", "line 2"),
    ],
)
def test_run_reports_unparsable_config_in_one_line(content, expected_message):
    Path("luigi.cfg").write_bytes(content)
    process = run_grms("run", EXAMPLE_PATH, check=False)
    (line,) = process.stderr.splitlines()
    assert process.returncode != 0
    assert "luigi.cfg" in line
    assert expected_message in line
    assert "s3cret" not in line


def test_import_hides_password_of_unparsable_config():
    Path("luigi.cfg").write_text(PASSWORD_LINE)
    stderr = run_command(sys.executable, "-c", "import grms_luigi", check=False).stderr
    assert "SettingError" in stderr and "s3cret" not in stderr


@pytest.mark.parametrize(
    ("create_file", "expected_message"),
    [
        (lambda: os.mkdir("luigi.cfg"), "not a regular file"),
        (lambda: os.symlink("moved.cfg", "luigi.cfg"), "Cannot read the config luigi.cfg"),
        (lambda: Path("luigi.toml").write_text("[grms]\ntop-n = 5\n"), "LUIGI_CONFIG_PARSER=toml"),
    ],
)
def test_check_config_files_rejects_skipped_file(create_file, expected_message):
    create_file()
    with pytest.raises(SettingError, match=expected_message):
        SaveToDB()


def test_commands_reject_missing_config_path():
    options = {"env": {"LUIGI_CONFIG_PATH": "shop.cfg"}, "check": False}
    process = run_grms("run", EXAMPLE_PATH, **options)
    assert process.returncode and process.stderr.startswith("grms: LUIGI_CONFIG_PATH names shop.cfg")
    assert run_luigi("SaveToDB", "--purchases", EXAMPLE_PATH, **options).returncode
    assert not os.listdir()


def test_settings_follow_section_precedence():
    write_config(
        "[DEFAULT]\ntable = d\ntop-n = 1\n[grms]\ntable = g\nneighbours = 2\nmin-support = 2\n"
        "[PersonalLists]\nneighbours = 3\nmin-support = 3\n[SaveToDB]\nmin-support = 4\n"
    )

    def get_values(task):
        return task.top_n, task.table, task.neighbours, task.min_support

    assert get_values(SaveToDB()) == get_values(resolve_settings({})) == (1, "g", 3, 4)
    assert get_values(DuplicateDataForResult()) == (1, "g", 3, 3)
    assert get_values(resolve_settings({"top_n": 9}, "SaveSimilarItems")) == (9, "g", 2, 2)
    for flags, personal, similar in (({}, (3, 4), (2, 2)), ({"neighbours": 2, "min_support": 5}, (2, 4), (2, 5))):
        group = SaveAll(**flags)
        assert get_values(group.build_member(SaveToDB))[2:] == personal
        assert get_values(group.build_member(SaveSimilarItems))[2:] == similar


def test_resolve_settings_reads_namespaced_section():
    write_config("[SaveToDB]\ntheirs = 1\n[grms.SaveToDB]\ntable = live\n")
    assert resolve_settings({}).table == "live"


def test_task_flag_overrides_config():
    Path("luigi.cfg").write_text(f"[grms]\npurchases = {EXAMPLE_PATH}\ntable = other\n")
    run_luigi("SaveToDB", "--SaveToDB-table", "results")
    assert read_table_rows() == EXAMPLE_ROWS


def test_classic_job_accepts_only_own_settings():
    write_config("[grms]\nhalf-life = 7\nthreads = 1\n")
    assert WordCount().threads == 1 and not hasattr(WordCount, "half_life")
    write_config("[WordCount]\nhalf-life = 7\n")
    with pytest.raises(SettingError, match="half-life"):
        WordCount()


@pytest.mark.parametrize(
    "command_line",
    [
        "recommend 10001 --top-n 1",
        "similar 20001 --similarity=cosine",
        "show 7 --explain false",
        "evaluate --table live",
        "rollback --top-n 1",
        "clean --db sqlite:///a.db",
        "classic word-count a.txt --half-life 7",
    ],
)
def test_command_rejects_flag_without_effect(command_line, capsys):
    arguments = command_line.split()
    with pytest.raises(SettingError, match="would change nothing"):
        parse_arguments(arguments)
    with pytest.raises(SystemExit):
        parse_arguments([arguments[0], "--help"])
    flag = next(argument.partition("=")[0] for argument in arguments if argument.startswith("--"))
    assert f"[{flag} " not in capsys.readouterr().out
