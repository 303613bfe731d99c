"""Editing of a Luigi config file. Unlike `ConfigParser.write`, it keeps every line that it does not change."""

import configparser
import locale
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Self

from configupdater import ConfigUpdater, Option, Section

from grms_luigi.config.fields import format_setting_name
from grms_luigi.config.files import CaseSensitiveParser
from grms_luigi.errors import SettingError, StorageError
from grms_luigi.storage import copy_permissions, get_storage, resolve_real_path, to_absolute_path


def format_config_value(name: str, value: object) -> str:
    """Return the text from which Luigi reads `value` back unchanged. An empty text means the default."""
    text = "" if value is None else str(value)
    if isinstance(value, float):
        text = text.removesuffix(".0")
    escaped_text = text.replace("%", "%%")
    has_variable_or_comment_line = re.search(r"\$\{.+\}|\n\s*[#;]", text)  # quotes do not protect these
    if not has_variable_or_comment_line:
        if not re.search(r"""^["']|(^|\s)[#;]|[$\n]""", text):
            return escaped_text
        for quote in "\"'":
            if quote not in text:
                return quote + escaped_text + quote
        if re.match(r"\s*(select|with)\s", text, re.IGNORECASE):  # a query is read verbatim
            return escaped_text
    raise SettingError(
        f"The value of {format_setting_name(name)} cannot be saved: part of it would be read as a variable or comment."
    )


def _parse_config(text: str) -> CaseSensitiveParser:
    parser = CaseSensitiveParser()
    parser.read_string(text)
    return parser


def _set_option(section: Section, name: str, value: str) -> None:
    """Replace the option `name` in either spelling, or add it after the section's last option."""
    options = section.option_blocks()
    old_option = next((option for option in options if option.raw_key.replace("-", "_") == name), None)
    key = format_setting_name(name)
    if old_option is None:
        section.insert_at(options[-1].container_idx + 1 if options else 0).option(key, "")
        first_line = (options[-1] if options else section).lines[0]
        trailing_lines = []
    else:
        key = old_option.raw_key
        first_line = old_option.lines[0]
        # ConfigUpdater treats the indented comments after a value as part of it.
        trailing_lines = list(takewhile(lambda line: line.lstrip()[:1] in "#;", reversed(old_option.lines)))

    # ConfigUpdater writes a key unindented, which would turn the indented keys after it into part of its value.
    indent = first_line.removesuffix(first_line.lstrip())
    text = f"{indent}{format_setting_name(name)} = {value}".rstrip().replace("\n", f"\n{indent}    ")
    section[key] = Option(key, line="".join([text, "\n", *reversed(trailing_lines)]))


@dataclass(frozen=True)
class ConfigFile:
    path: str
    text: str

    @classmethod
    def read(cls, path: str) -> Self:
        """Read the file at `path`. A missing file is empty."""
        if path.endswith(".toml") or not get_storage(path).is_local:
            raise SettingError(f"The settings cannot be saved to {path}. Name a local .cfg file.")
        try:
            with open(to_absolute_path(path), newline="") as file:
                text = file.read()
            _parse_config(text)
        except FileNotFoundError:
            text = ""
        except OSError as error:
            raise StorageError(f"Cannot read {path}: {error.strerror}.") from None
        except configparser.Error, UnicodeError:  # their messages quote a line, which may hold a password
            raise SettingError(f"{path} exists, and is not a Luigi config. Name another file.") from None
        return cls(path, text)

    @property
    def sections(self) -> list[str]:
        return _parse_config(self.text).sections()

    def get_values(self, section: str) -> dict[str, str]:
        """Return the section's raw values, by setting name."""
        parser = _parse_config(self.text)
        items = parser.items(section) if parser.has_section(section) else []
        return {key.replace("-", "_"): value for key, value in items}

    def replace_values(self, section: str, values: Mapping[str, str]) -> Self:
        """Return a copy in which `section` has `values`, which are formatted by `format_config_value`."""
        if not values:
            return self
        # ConfigUpdater ends new lines with LF, so a CRLF file is converted before and after.
        newline = "\r\n" if "\r\n" in self.text else "\n"
        text = self.text.replace("\r\n", "\n")
        if text and not text.endswith("\n"):
            text += "\n"
        if section not in self.sections:
            text += f"\n[{section}]\n" if text else f"[{section}]\n"
        updater = ConfigUpdater()
        updater.optionxform = str  # type: ignore[method-assign,assignment]
        updater.read_string(text)
        for name, value in values.items():
            _set_option(updater[section], name, value)
        return replace(self, text=str(updater).replace("\n", newline))

    def save(self) -> None:
        path = resolve_real_path(self.path)
        try:
            with get_storage(path).open_atomic_writer(path) as file:
                copy_permissions(path, file)  # it may hold a password
                file.write(self.text.encode(locale.getpreferredencoding(False)))  # the encoding that Luigi reads
        except (OSError, UnicodeError) as error:
            raise StorageError(f"Cannot write {self.path}: {error}") from None
