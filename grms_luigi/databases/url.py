"""Parse database URLs and keep passwords out of them, because Luigi logs a URL, shows it and ships it to Hadoop.

No error message here repeats the URL: a malformed one may contain a password anywhere.
"""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from grms_luigi.errors import SettingError

_SCHEME = re.compile(r"(?:jdbc:)?(?P<scheme>[a-z]+)(?:\+\w+)?:(?=/)")  # SQLAlchemy names a driver after a "+"
# Greedy up to the last "@", because people paste passwords without percent-encoding them.
_AUTHORITY_PASSWORD = re.compile(
    r"(?P<before>^\s*(?:jdbc:)?[\w+]+://[^:/]*):"
    r"(?!\d+/\w*\?\w+=)"  # a port, a database and options, one of which contains an "@"
    r"(?P<password>.*)(?P<after>@[^@]*$)",
    re.S,
)
_QUERY_PASSWORD = re.compile(
    r"(?P<before>^.*://.*[?&;])(?:password|passwd|pwd)=(?P<password>[^&]*)&?(?P<after>.*)", re.I
)

extracted_passwords: dict[str, str] = {}  # keyed by the URL without its password


@dataclass(frozen=True)
class DatabaseUrl:
    text: str
    database: str  # for a file database, its absolute path
    host: str = ""  # empty, like port 0, where the URL leaves it to the driver
    port: int = 0
    options: dict[str, str] = field(default_factory=dict)  # the user, and the query string


def split_scheme(text: str) -> tuple[str | None, str]:
    """Return the scheme, without JDBC's prefix or a driver's suffix, and the text after its colon."""
    match = _SCHEME.match(text)
    if not match:
        return None, text
    return match["scheme"], text[match.end() :]


def parse_server_url(text: str, expected_form: str) -> DatabaseUrl:
    malformed_error = SettingError(f"A database URL must have the form {expected_form}.")
    _, remainder = split_scheme(text)
    try:
        parts = urlsplit(remainder, allow_fragments=False)
        port = parts.port or 0
    except ValueError:
        raise malformed_error from None
    database = unquote(parts.path.strip("/"))
    if not database:
        raise malformed_error
    options = {"user": unquote(parts.username)} if parts.username else {}
    options.update(parse_qsl(parts.query.replace("+", "%2B").replace(";", "&")))
    return DatabaseUrl(text, database, unquote(parts.hostname or ""), port, options)


def _split_password(url: str) -> tuple[str, str | None]:
    match = _QUERY_PASSWORD.match(url) or _AUTHORITY_PASSWORD.match(url)
    if not match or url.startswith(("hdfs:", "sqlite:")):
        return url, None
    remainder = (match["before"] + match["after"]).rstrip("?&;")
    public_url, _ = _split_password(remainder)
    return public_url, unquote(match["password"])


def extract_password(url: str) -> str:
    """Return `url` without its password, and store the password for `get_password` in this process."""
    public_url, password = _split_password(url)
    if password is not None:
        extracted_passwords[public_url] = password
    return public_url


def get_password(url: str) -> str | None:
    """Return the password extracted from `url`, else GRMS_DB_PASSWORD. None defers to ~/.my.cnf or ~/.pgpass."""
    return extracted_passwords.get(url, os.environ.get("GRMS_DB_PASSWORD"))


def reject_password_arguments(arguments: list[str]) -> None:
    for argument in arguments:
        value = argument.partition("=")[2] if argument.startswith("-") else argument
        _, password = _split_password(value)
        if password is not None:
            raise SettingError(
                "A database URL on the command line contains a password, which other users can see. "
                "Put it in GRMS_DB_PASSWORD, ~/.my.cnf, ~/.pgpass or the URL in luigi.cfg."
            )
