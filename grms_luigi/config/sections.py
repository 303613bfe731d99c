"""The sections and values of Luigi's config, read as their author intended.

Luigi's parser keeps comments and quotes as part of a value, and a lone `%` raises an error that prints the value.
"""

import configparser
import os
import re
from collections.abc import Collection
from difflib import get_close_matches

from luigi.configuration import LuigiTomlParser, get_config

from grms_luigi.compat.luigi_internals import get_config_sections
from grms_luigi.config.fields import build_unknown_setting_error
from grms_luigi.config.files import check_skipped_format
from grms_luigi.errors import SettingError

SHARED_SECTION = "grms"
SQL_KEY_SUFFIXES = ("query", "where")
SHORT_NAME_SIMILARITY = 0.75  # one wrong letter in a name as short as "grms"
LONG_NAME_SIMILARITY = 0.85

_QUOTED_VALUE = re.compile(r"""(["'])((?:(?!\1).)*)\1(?:\s*[#;].*)?""", re.DOTALL)
_INLINE_COMMENT = re.compile(r"(?:^|\s+)(?!(?<=\S )#(?:\d|$|\s+#))[#;].*")  # `Order #` and `shop #2` are names
_SQL_STATEMENT = re.compile(r"(?:\s|\(|--[^\n]*\n|/\*.*?\*/)*+(?:select|with)\s", re.IGNORECASE | re.DOTALL)
_LITERAL_PERCENT = re.compile(r"%(?!\([^)]+\)s)")  # as in a URL or a LIKE pattern
_UNBRACED_VARIABLE = re.compile(r"\$([A-Z_][A-Z_\d]+)")


def has_section(section: str) -> bool:
    return section in get_config_sections()


def get_section_keys(section: str) -> dict[str, str]:
    """Return the section's own keys as written, by their names with underscores."""
    keys = get_config().defaults() if section == "DEFAULT" else get_config_sections().get(section, ())
    return {key.replace("-", "_"): key for key in keys}


def _strip_quotes_and_comments(key: str, text: str, location: str) -> str:
    if quoted := _QUOTED_VALUE.fullmatch(text):
        return quoted[2]
    if key.endswith(SQL_KEY_SUFFIXES) or _SQL_STATEMENT.match(text):
        return text
    uncommented_lines = (_INLINE_COMMENT.sub("", line) for line in text.splitlines())
    lines = [line for line in uncommented_lines if line]
    if len(lines) > 1:
        raise SettingError(f"The line after {location} is indented, which makes it part of that value. Unindent it.")
    value = "".join(lines)
    if any(match.start() == 0 or match[1] in os.environ for match in _UNBRACED_VARIABLE.finditer(value)):
        raise SettingError(
            f"In the value of {location}, write a variable as ${{NAME}}. For a literal $, quote the value."
        )
    return value


def read_value(section: str, key: str) -> object:
    config = get_config()
    if isinstance(config, LuigiTomlParser):
        return config.data[section][key]
    location = f"{key} under [{section}]"
    raw_text = configparser.ConfigParser.get(config, section, key, raw=True)
    text = _strip_quotes_and_comments(key, raw_text.strip(), location)
    if _LITERAL_PERCENT.search(text.replace("%%", "")):
        text = _LITERAL_PERCENT.sub("%%", text)
    try:
        value = configparser.ConfigParser.get(config, section, key, vars={key: text})
    except configparser.InterpolationError:  # its message would show the value
        raise SettingError(f"The value of {location} names a variable that is not set, or is malformed.") from None
    if text and not value.strip():
        raise SettingError(f"The value of {location} names a variable that is empty.")
    return value


def check_section_keys(section: str, known_names: Collection[str]) -> None:
    for name in get_section_keys(section):
        if name not in known_names:
            raise build_unknown_setting_error(name, known_names, f" under [{section}]")


def _normalize_section_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _find_intended_section(section: str, grms_sections: Collection[str], setting_names: Collection[str]) -> str | None:
    """Return the section of GRMS that `section` misspells, if any."""
    sections_by_name = {_normalize_section_name(name): name for name in grms_sections} | {"grmsluigi": SHARED_SECTION}
    name = _normalize_section_name(section.removeprefix(f"{SHARED_SECTION}."))
    if name in sections_by_name:
        return sections_by_name[name]
    has_setting = any(key in setting_names for key in get_section_keys(section))
    extends_known_name = any(known_name in name for known_name in sections_by_name)  # probably a user's task
    if extends_known_name or not has_setting:
        return None
    cutoff = SHORT_NAME_SIMILARITY if len(name) <= len(SHARED_SECTION) + 1 else LONG_NAME_SIMILARITY
    close_matches = get_close_matches(name, sections_by_name, n=1, cutoff=cutoff)
    return sections_by_name[close_matches[0]] if close_matches else None


def check_sections(
    grms_sections: Collection[str], user_task_names: Collection[str], setting_names: Collection[str]
) -> None:
    """Raise if Luigi would skip a file or a section that is intended for GRMS."""
    if not has_section(SHARED_SECTION):
        check_skipped_format()
    for section in get_config_sections():
        if section in user_task_names or section.removeprefix(f"{SHARED_SECTION}.") in grms_sections:
            continue
        if intended := _find_intended_section(section, grms_sections, setting_names):
            raise SettingError(f"The config has a section [{section}], which nothing reads. Did you mean [{intended}]?")
