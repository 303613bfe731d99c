"""Invalid input, settings and passwords give one clear message and a non-zero exit code, and lose nothing."""

import os
import resource
import shutil
import subprocess
from functools import partial
from pathlib import Path

import polars as pl
import pytest
from luigi.configuration import get_config

from grms_luigi import SaveToDB, SaveToFile
from grms_luigi.config.settings import Settings
from grms_luigi.databases.url import extract_password, get_password
from grms_luigi.errors import DatabaseError, InputError, ResourceLimitError, SettingError
from grms_luigi.mapreduce.build import build_task
from support.commands import run_command, run_grms, run_luigi
from support.databases import create_user, execute_sql, read_table_rows
from support.example import EXAMPLE_PATH, EXAMPLE_ROWS
from support.in_process import run_cli
from support.requirements import require_dependency

DATA_LIMIT_BYTES = 900 << 20  # well above memory=400M: it also counts what allocators and threads reserve


@pytest.fixture(params=["grms", "luigi"])
def run_publish(request):
    """Run the command that publishes the users' lists, without checking its exit code."""
    if request.param == "grms":
        return partial(run_grms, "run", check=False)
    return partial(run_luigi, "SaveToDB", check=False)


def assert_rejected(process, *expected_phrases):
    assert process.returncode != 0
    assert "Traceback" not in process.stderr
    assert all(phrase in process.stderr for phrase in expected_phrases), process.stderr


def require_namespace(unshare_flags, description):
    is_available = shutil.which("unshare") and subprocess.call(["unshare", unshare_flags, "true"]) == 0
    require_dependency(is_available, description)


def run_unprivileged(*arguments):
    """Run a command subject to file permissions, which apply to root only in a new user namespace."""
    if os.geteuid() != 0:
        return run_command(*arguments, check=False)
    require_namespace("-U", "a user namespace")
    return run_command("unshare", "-U", *arguments, check=False)


@pytest.mark.parametrize(
    ("content", "expected_phrases"),
    [(None, ["bad.tsv"]), ("", ["bad.tsv"]), ("1\ta\t1\n1\tb\t1\n2\ta\tmany\n2\tc\t1\n", ["bad.tsv", "line 3"])],
    ids=["missing", "empty", "malformed"],
)
def test_run_keeps_table_if_log_is_invalid(run_publish, content, expected_phrases):
    build_task(SaveToDB(purchases=EXAMPLE_PATH))
    if content is not None:
        Path("bad.tsv").write_text(content)
    assert_rejected(run_publish("--purchases", "bad.tsv"), *expected_phrases)
    assert read_table_rows() == EXAMPLE_ROWS


def test_run_rejects_unknown_output_extension():
    assert_rejected(run_grms("run", EXAMPLE_PATH, "--output", "lists.txt", check=False), "lists.txt", ".csv")


def test_run_rejects_pipe():
    assert_rejected(run_grms("run", "/dev/stdin", input="1\ta\t1\n", check=False), "is a pipe")


def test_run_expands_tilde_in_paths():
    Path("home").mkdir()
    shutil.copy(EXAMPLE_PATH, "home/log.tsv")
    Path("home/none.txt").touch()
    flags = ["--purchases=~/log.tsv", "--workdir=~/work", "--exclude-items=~/none.txt"]
    environment = {"HOME": str(Path("home").absolute())}
    run_grms("run", *flags, "--output=~/lists.tsv", env=environment)
    assert len(Path("home/lists.tsv").read_text().splitlines()) == len(EXAMPLE_ROWS)
    assert_rejected(run_grms("run", *flags, "--output=~/log.tsv", check=False, env=environment), "the input")
    assert [path.name for path in Path().iterdir()] == ["home"]


def test_run_requires_purchases(run_publish):
    assert_rejected(run_publish(), "--purchases")


def test_run_names_invalid_flag(run_publish):
    assert_rejected(run_publish("--purchases", EXAMPLE_PATH, "--top-n", "many"), "top-n", "'many'")


def test_run_names_unknown_config_key(run_publish):
    Path("luigi.cfg").write_text(f"[grms]\npurchases = {EXAMPLE_PATH}\nneighbors = 5\n")
    assert_rejected(run_publish(), "neighbors", "neighbours")


def test_flag_overrides_config(run_publish):
    Path("luigi.cfg").write_text(f"[grms]\npurchases = {EXAMPLE_PATH}\ntop-n = 1\nexplain = true\ntable = 100%\n")
    assert run_publish("--top-n", 0, "--explain", "false").returncode == 0
    assert read_table_rows(table='"100%"') == EXAMPLE_ROWS


@pytest.mark.parametrize(
    ("name", "value"),
    [("top_n", -1), ("top_n", 1.5), ("memory", "4"), ("alpha", "nan"), ("similarity", "cos"), ("db", "x")],
)
def test_task_names_invalid_argument(name, value):
    with pytest.raises(SettingError, match=name.replace("_", "-")):
        SaveToDB(**{name: value})


@pytest.mark.parametrize(("text", "expected_bytes"), [("4G", 4 << 30), ("512 MiB", 512 << 20), ("1.5k", 1536)])
def test_memory_setting_parses_units(text, expected_bytes):
    assert Settings.parse(memory=text).memory_bytes == expected_bytes


@pytest.mark.parametrize(
    ("task_class", "settings"),
    [
        (SaveToFile, {"purchases": "logs/a.tsv", "path": "logs/../logs/a.tsv"}),
        (SaveToFile, {"purchases": "logs", "path": "logs/out.tsv"}),
        (SaveToFile, {"purchases": "logs/*.tsv", "path": "logs/out.tsv"}),
        (SaveToFile, {"purchases": EXAMPLE_PATH, "exclude_items": "logs/a.tsv", "path": "logs/a.tsv"}),
        (SaveToDB, {"purchases": "logs", "db": "sqlite:///logs/shop.db"}),
        (SaveToDB, {"purchases": "logs", "workdir": "logs/work"}),
    ],
)
def test_task_rejects_output_among_inputs_before_writing(task_class, settings):
    Path("logs").mkdir()
    shutil.copy(EXAMPLE_PATH, "logs/a.tsv")
    with pytest.raises(SettingError, match=r"input|among the purchases"):
        build_task(task_class(**settings))
    assert [str(path) for path in Path().rglob("*")] == ["logs", "logs/a.tsv"]
    assert Path("logs/a.tsv").read_bytes() == EXAMPLE_PATH.read_bytes()


def test_run_rejects_huge_basket_unless_max_basket_is_set():
    crawler_rows = "".join(f"crawler\t{item}\t1\n" for item in range(20_001))
    Path("log.tsv").write_text(EXAMPLE_PATH.read_text() + crawler_rows)
    with pytest.raises(ResourceLimitError, match=r"crawler has 20,001 .* max-basket"):
        build_task(SaveToDB(purchases="log.tsv"))
    assert "Left out by max-basket: 1" in run_grms("run", "log.tsv", "--max-basket", 100).stderr
    assert read_table_rows() == EXAMPLE_ROWS


@pytest.mark.parametrize(
    ("url", "expected_url", "expected_password"),
    [
        ("mysql://shop:p%40ss@db/shop", "mysql://shop@db/shop", "p@ss"),
        ("mysql://shop:a@b/c?d#e@db:3306/shop", "mysql://shop@db:3306/shop", "a@b/c?d#e"),
        (
            "jdbc:mysql://db:3306/shop?user=shop&password=x&useSSL=true",
            "jdbc:mysql://db:3306/shop?user=shop&useSSL=true",
            "x",
        ),
        ("jdbc:mysql://db:3306/shop?user=a@b&password=x@y", "jdbc:mysql://db:3306/shop?user=a@b", "x@y"),
        ("mysql://shop@other:3306/shop", "mysql://shop@other:3306/shop", None),
    ],
)
def test_extract_password_removes_it_from_url(url, expected_url, expected_password):
    assert extract_password(url) == expected_url
    assert get_password(expected_url) == expected_password


@pytest.mark.parametrize(
    "flags", [["--db", "mysql://a:s3cret@127.0.0.1/x"], ["--purchases=mysql://a:s3cret@127.0.0.1/x"]]
)
def test_run_rejects_password_in_flag_without_printing_it(run_publish, flags):
    process = run_publish(*flags)
    assert_rejected(process, "GRMS_DB_PASSWORD")
    assert "s3cret" not in process.stdout + process.stderr


@pytest.mark.parametrize("password_source", ["config", "environment"])
@pytest.mark.parametrize("password", ["s3cret%zz", "s3cret-wrong"])
def test_run_stores_and_prints_no_password(run_publish, mariadb, password_source, password):
    url = create_user(mariadb, password="s3cret%zz")
    environment = {}
    if password_source == "config":
        url = url.replace("@", f":{password}@")
    else:
        environment["GRMS_DB_PASSWORD"] = password
    Path("luigi.cfg").write_text(f"[core]\nlog_level = DEBUG\n[grms]\npurchases = {EXAMPLE_PATH}\ndb = {url}\n")
    process = run_publish(env=environment)
    if "wrong" in password:
        assert_rejected(process, "password")
        assert not Path("grms-work").exists()
    else:
        assert read_table_rows(mariadb) == EXAMPLE_ROWS
    stored_bytes = b"".join(path.read_bytes() for path in Path("grms-work").rglob("*") if path.is_file())
    assert b"s3cret" not in stored_bytes
    assert "s3cret" not in process.stdout + process.stderr


@pytest.mark.parametrize(
    ("unreadable_path", "command"),
    [
        ("logs", "grms run logs"),
        ("luigi.cfg", "grms run logs"),
        ("grms-work", "grms run logs"),
        ("grms-work/grms-runs", "grms show 7"),
        ("grms-work", "luigi --module grms_luigi SaveToDB --purchases logs"),
    ],
)
def test_command_reports_permission_error_in_one_line(unreadable_path, command):
    Path("logs").mkdir()
    Path("luigi.cfg").touch()
    shutil.copy(EXAMPLE_PATH, "logs")
    build_task(SaveToDB(purchases="logs"))
    Path(unreadable_path).chmod(0)
    process = run_unprivileged(*command.split())
    Path(unreadable_path).chmod(0o700)
    assert_rejected(process, unreadable_path, "Permission denied")
    if command.startswith("grms"):
        assert process.stderr.count("\n") == 1


def test_evaluate_reports_full_temporary_disk_in_one_line():
    require_namespace("-rm", "a mount namespace")
    Path("log.tsv").write_text("".join(f"u{row % 997}\ti{row * row % 211}\t1\n" for row in range(20_000)))
    script = "mkdir tmp && mount -t tmpfs -o size=16k none tmp && TMPDIR=$PWD/tmp grms evaluate log.tsv"
    process = run_command("unshare", "-rm", "sh", "-c", script, check=False)
    assert_rejected(process, "No space is left", "/tmp")
    assert process.stderr.count("\n") == 1


def test_doctor_finds_malformed_row_late_in_log():
    Path("log.tsv").write_text(EXAMPLE_PATH.read_text() * 999 + "1\ta\tmany\n")
    process = run_grms("doctor", "log.tsv", check=False)
    assert process.returncode != 0
    assert "line 16984" in process.stdout.replace(",", "")


def write_project(config):
    Path("logs").mkdir()
    shutil.copy(EXAMPLE_PATH, "logs")
    execute_sql("sqlite:///grms.db", "create table incompatible(x)")
    get_config().read_string(config)


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ("[grms]\ntable = incompatible\n[SaveToDB]\ntable = live", []),
        ("[grms]\ntable = incompatible", ["--output", "lists.tsv"]),
    ],
)
def test_doctor_accepts_what_run_accepts(config, flags):
    write_project(config)
    run_cli("doctor", "logs", *flags)
    run_cli("run", "logs", *flags)


@pytest.mark.parametrize(
    ("config", "flags", "error_class", "message"),
    [
        ("[SaveToDB]\ntable = incompatible", [], DatabaseError, "has no column"),
        ("[SaveToDB]\nexclude-items = missing.txt", [], InputError, "missing.txt"),
        ("[SaveSimilarItems]\nexclude-items = missing.txt", ["--all"], InputError, "missing.txt"),
        ("", ["--output", "logs/lists.tsv"], SettingError, "the input"),
        ("", ["--workdir", "logs/work"], SettingError, "among the purchases"),
        ("[SaveToDB]\ncount-column = 4", [], SettingError, "count-column"),
    ],
)
def test_doctor_rejects_what_run_rejects(config, flags, error_class, message):
    write_project(config)
    with pytest.raises(SystemExit, match="1"):
        run_cli("doctor", "logs", *flags)
    with pytest.raises(error_class, match=message):
        run_cli("run", "logs", *flags)


def build_log_with_many_items():
    return pl.select(user=pl.int_range(1_500_000) // 2, item=pl.int_range(1_500_000))


def build_log_with_huge_basket():
    return pl.select(user=pl.int_range(60_000) // 59_000 + 700, item=pl.int_range(60_000))


@pytest.mark.parametrize(
    ("build_log", "expected_phrases"),
    [
        (build_log_with_many_items, ["1,500,000 items", "Set memory to"]),
        (build_log_with_huge_basket, ["59,000", "max-basket"]),
    ],
)
def test_run_reports_limit_before_exhausting_memory(build_log, expected_phrases):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (DATA_LIMIT_BYTES, DATA_LIMIT_BYTES))

    build_task(SaveToDB(purchases=EXAMPLE_PATH))
    build_log().write_csv("log.csv", include_header=False)
    arguments = ["run", "log.csv", "--memory", "400M", "--threads", 2]
    process = run_grms(*arguments, preexec_fn=limit_memory, env={"POLARS_MAX_THREADS": "2"}, check=False)
    assert_rejected(process, *expected_phrases)
    assert read_table_rows() == EXAMPLE_ROWS
