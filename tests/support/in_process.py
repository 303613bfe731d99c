"""Run the `grms` command in the test's own process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module

from luigi.configuration import LuigiConfigParser

from grms_luigi.cli.arguments import parse_arguments


def isolate_directory(directory, monkeypatch):
    """Change to `directory`, with no Luigi config."""
    monkeypatch.chdir(directory)
    monkeypatch.delenv("LUIGI_CONFIG_PATH", raising=False)
    monkeypatch.delenv("GRMS_DB_PASSWORD", raising=False)
    monkeypatch.setattr(LuigiConfigParser, "_instance", LuigiConfigParser())


def dispatch_command(*arguments):
    namespace, overrides = parse_arguments([str(argument) for argument in arguments])
    import_module(f"grms_luigi.cli.{namespace.command}").run_command(namespace, overrides)


def run_cli(*arguments):
    """Return what the command printed to standard output and standard error."""
    output = io.StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        dispatch_command(*arguments)
    return output.getvalue()


def read_status(*flags):
    """Return the object that `grms status --json` prints, and assert that the exit code agrees with it."""
    output = io.StringIO()
    exit_code = 0
    with redirect_stdout(output):
        try:
            dispatch_command("status", "--json", *flags)
        except SystemExit as system_exit:
            exit_code = system_exit.code
    report = json.loads(output.getvalue())
    assert report["ok"] == (not report["attention"])
    assert exit_code == (0 if report["ok"] else 1)
    return report
