"""Validation of Luigi's config files. Luigi reads them while it is imported, so this module must not import it.

Luigi skips a file that it cannot open, and a run would then publish with the defaults. For a file that it cannot
parse, it prints the line, which may hold a password.
"""

import codecs
import configparser
import os
import re
from pathlib import Path

from grms_luigi.errors import SettingError

SYSTEM_FILES = {"cfg": ("/etc/luigi/client.cfg", "/etc/luigi/luigi.cfg"), "toml": ("/etc/luigi/luigi.toml",)}
LOCAL_FILES = {"cfg": ("client.cfg", "luigi.cfg"), "toml": ("luigi.toml",)}
SUFFIXES = {"cfg": (".cfg", ".conf", ".ini"), "toml": (".toml",)}
BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class CaseSensitiveParser(configparser.RawConfigParser):
    def optionxform(self, optionstr: str) -> str:
        return optionstr


def _check_cfg_syntax(path: str) -> None:
    parser = CaseSensitiveParser()
    try:
        parser.read(path)
    except configparser.MissingSectionHeaderError as error:
        raise SettingError(f"{path}, line {error.lineno}, is in no section. Put the line [grms] above it.") from None
    except configparser.DuplicateOptionError as error:
        raise SettingError(f"{path}, line {error.lineno}, sets {error.option} a second time. Keep one.") from None
    except configparser.DuplicateSectionError as error:
        raise SettingError(f"{path}, line {error.lineno}, opens [{error.section}] a second time. Merge them.") from None
    except configparser.ParsingError as error:
        line_number = error.errors[0][0]
        raise SettingError(f"{path}, line {line_number}, is not KEY = VALUE, a [section] or a # comment.") from None
    for section in parser.values():
        for key, value in section.items():
            underscored_key = key.replace("-", "_")
            if section.get(underscored_key, value) != value:
                raise SettingError(f"{path} sets both {key} and {underscored_key} under [{section.name}]. Keep one.")


def _check_toml_syntax(path: str) -> None:
    import tomllib

    try:
        tomllib.loads(Path(path).read_text("utf-8"))
    except tomllib.TOMLDecodeError as error:
        raise SettingError(f"{path} is not valid TOML: {error}.") from None


def _check_file(path: str, file_format: str) -> None:
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise SettingError(f"The config {path} is not a regular file.")
        if Path(path).read_bytes().startswith(BYTE_ORDER_MARKS):
            raise SettingError(
                f"{path} starts with a byte-order mark, which Luigi cannot read. Save it as UTF-8 without a BOM."
            )
        if file_format == "toml":
            _check_toml_syntax(path)
        else:
            _check_cfg_syntax(path)
    except OSError as error:
        raise SettingError(f"Cannot read the config {path}: {error.strerror}.") from None
    except UnicodeError:
        raise SettingError(f"{path} is not in this system's encoding. Save it as UTF-8.") from None


def _get_formats() -> tuple[str, str]:
    """Return the config format that Luigi reads, and the one that it skips."""
    return ("toml", "cfg") if os.environ.get("LUIGI_CONFIG_PARSER") == "toml" else ("cfg", "toml")


def _build_skipped_file_error(path: str, file_format: str) -> SettingError:
    return SettingError(f"Luigi would skip {path}. To have it read, set LUIGI_CONFIG_PARSER={file_format}.")


def check_config_files() -> None:
    """Raise unless Luigi can read every config file that the user intends it to."""
    active_format, skipped_format = _get_formats()
    # An unreadable system file may belong to another account.
    paths = [path for path in SYSTEM_FILES[active_format] if os.access(path, os.R_OK)]
    paths += filter(os.path.lexists, LOCAL_FILES[active_format])
    named_path = os.environ.get("LUIGI_CONFIG_PATH", "")
    if named_path not in ("", os.devnull):
        if not os.path.exists(named_path):
            raise SettingError(f"LUIGI_CONFIG_PATH names {named_path}, which is missing or inaccessible.")
        if named_path.endswith(SUFFIXES[skipped_format]):
            raise _build_skipped_file_error(named_path, skipped_format)
        paths.append(named_path)
    for path in paths:
        _check_file(path, active_format)


def check_skipped_format() -> None:
    """Raise if [grms] is in the local config file of the format that Luigi skips."""
    _, skipped_format = _get_formats()
    path = Path(f"luigi.{skipped_format}")
    if os.path.isfile(path) and re.search(rb"^\[grms\]", path.read_bytes(), re.MULTILINE):
        raise _build_skipped_file_error(path.name, skipped_format)
