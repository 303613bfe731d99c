"""Defaults that make `luigi --module grms_luigi TASK` safe with no config file.

By default Luigi needs a luigid, exits with 0 after a failure, and prints a traceback for a mistyped file name.
"""

import argparse
import atexit
import gc
import logging
import multiprocessing
import os
import sys
from collections.abc import Iterator

from luigi.configuration import get_config

from grms_luigi.config.files import check_config_files
from grms_luigi.databases.url import reject_password_arguments
from grms_luigi.errors import GrmsError, describe_system_error

RETURN_CODES = {"already_running": 10, "missing_data": 20, "not_run": 25, "task_failed": 30, "scheduling_error": 35}
SCHEDULER_KEYS = ("scheduler_host", "scheduler_port", "scheduler_url")
LOCK_KEYS = ("take_lock", "lock_size", "lock_pid_dir")


def _replace_message(record: logging.LogRecord, message: str) -> None:
    record.msg = message
    record.args = ()
    record.exc_info = None


def _list_class_names(error_class: type[GrmsError]) -> Iterator[str]:
    """Yield the names of `error_class` and its subclasses, as a traceback prints them."""
    yield f"{error_class.__module__}.{error_class.__qualname__}"
    for subclass in error_class.__subclasses__():
        yield from _list_class_names(subclass)


def _shorten_grms_errors(record: logging.LogRecord) -> bool:
    """Replace the traceback of a `GrmsError` with its message.

    Luigi logs a failure in `run()` with the exception. Of a failure in `complete()` or `deps()` it keeps only the
    formatted traceback, where the error is recognized by its class name.
    """
    if record.exc_info and isinstance(record.exc_info[1], GrmsError):
        _replace_message(record, str(record.exc_info[1]))
    elif record.levelno >= logging.WARNING:
        text = record.getMessage()
        offset = max(text.rfind(f"\n{class_name}: ") for class_name in _list_class_names(GrmsError))
        if offset >= 0:
            _replace_message(record, text[offset:].partition(": ")[2].rstrip())
            record.levelno = logging.ERROR
            record.levelname = "ERROR"
    return True


def _shorten_system_errors(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if error and (description := describe_system_error(error)):
        _replace_message(record, description)
    return True


def _set_default(section: str, key: str, value: object) -> None:
    if not get_config().has_option(section, key):
        get_config().set(section, key, str(value))


def _is_any_key_set(keys: tuple[str, ...], flags: argparse.Namespace) -> bool:
    is_configured = any(get_config().has_option("core", prefix + key) for key in keys for prefix in ("", "default_"))
    return is_configured or any(getattr(flags, key) for key in keys)


def set_failure_return_codes() -> None:
    for outcome, return_code in RETURN_CODES.items():
        _set_default("retcode", outcome, return_code)


def tune_process() -> None:
    """Apply optimizations that suit only a process that runs nothing but GRMS."""
    gc.set_threshold(1_000_000)  # importing numba allocates many objects, and no garbage
    atexit.register(gc.freeze)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's threads would only spin beside the job's


def apply_command_defaults() -> None:
    """Set the defaults if `--module` is GRMS. Another pipeline that imports GRMS keeps its own scheduler."""
    luigi_logger = logging.getLogger("luigi-interface")
    luigi_logger.addFilter(_shorten_grms_errors)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for key in ("module", *SCHEDULER_KEYS, *LOCK_KEYS):
        parser.add_argument("--" + key.replace("_", "-"), nargs="?", const=True)
    flags, _ = parser.parse_known_args(sys.argv[1:])
    if flags.module != "grms_luigi" or multiprocessing.current_process().name != "MainProcess":
        return

    try:
        reject_password_arguments(sys.argv[1:])
        check_config_files()
    except GrmsError as error:
        sys.exit(f"ERROR: {error}")
    tune_process()
    luigi_logger.addFilter(_shorten_system_errors)
    set_failure_return_codes()
    _set_default("core", "log_level", "INFO")
    if not _is_any_key_set(LOCK_KEYS, flags):
        # Luigi's lock is keyed on the command line alone, so runs in two shops' directories would exclude each other.
        _set_default("core", "no_lock", True)
    if not _is_any_key_set(SCHEDULER_KEYS, flags):
        _set_default("core", "local_scheduler", True)
        print("Running locally. To see the graph in luigid, add --scheduler-url http://127.0.0.1:8082", file=sys.stderr)
