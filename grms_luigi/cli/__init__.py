"""The `grms` command: parse, call, print."""

import logging
import os
import signal
import sys
from importlib import import_module

from grms_luigi.cli.arguments import parse_arguments
from grms_luigi.config.luigi_command import tune_process
from grms_luigi.databases.url import reject_password_arguments
from grms_luigi.errors import GrmsError, describe_system_error


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which a progress display replaces."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)


def main() -> None:
    tune_process()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C, so that temporary directories are removed
    logging.getLogger("grms").addHandler(_StderrHandler())
    try:
        reject_password_arguments(sys.argv[1:])
        arguments, overrides = parse_arguments(sys.argv[1:])
        import_module(f"grms_luigi.cli.{arguments.command}").run_command(arguments, overrides)
        sys.stdout.flush()
    except GrmsError as error:
        sys.exit(f"grms: {error}")
    except KeyboardInterrupt:
        hint = " The same command resumes where this one stopped." if sys.argv[1:2] == ["run"] else ""
        print(f"grms: interrupted.{hint}", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # as in `grms show 2 | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Exception as error:
        if message := describe_system_error(error):
            sys.exit(f"grms: {message}")
        raise
