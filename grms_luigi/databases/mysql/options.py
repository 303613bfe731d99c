"""Build PyMySQL's connection arguments from a URL and MySQL's option files. The strictest TLS requirement applies.

PyMySQL's own reader of option files would let a file's socket override the URL's host, and quote lines in its errors.
"""

import os
import re
from collections.abc import Iterator
from enum import IntEnum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from grms_luigi.databases.url import DatabaseUrl, get_password
from grms_luigi.errors import SettingError

if TYPE_CHECKING:
    import ssl


class TlsMode(IntEnum):
    DISABLED = auto()
    PREFERRED = auto()
    REQUIRED = auto()
    VERIFY_CA = auto()
    VERIFY_IDENTITY = auto()


class Option(NamedTuple):
    group: str
    name: str
    value: str


SYSTEM_OPTION_FILES = ("/etc/my.cnf", "/etc/mysql/my.cnf", "$MARIADB_HOME/my.cnf", "$MYSQL_HOME/my.cnf")
CLIENT_GROUPS = ("client", "client-server", "client-mariadb")
CONSOLE_GROUPS = ("mysql", "mariadb-client")

# Names are compared without case, dashes or underscores, so JDBC's spelling and the mysql client's both work.
_OPTION_SYNONYMS = {
    "defaultsfile": "optionfile",
    "readdefaultfile": "optionfile",
    "unixsocket": "socket",
    "localsocket": "socket",
    "serversslcert": "sslca",
    "ssl": "usessl",
    "sslenforce": "requiressl",
    "verifyservercertificate": "sslverifycert",
    "sslverifyservercert": "sslverifyidentity",
}
_OTHER_DRIVERS_OPTION = re.compile(
    r"useunicode|char(acter)?(set|encoding).*|connectioncollation|.*time(zone|out).*|.*datetime.*|autoreconnect.*"
    r"|allow(publickeyretrieval|multiqueries)|.*prepstmt.*|rewritebatchedstatements|tinyint1isbit|usecursorfetch"
    r"|failoverreadonly|maxreconnects|tcpkeepalive|usecompression|useaffectedrows|nullcatalogmeanscurrent"
)
_OPTION_LINE = re.compile(
    r"""\s*(?:loose[-_])?(?:(?P<negation>skip|disable)[-_]|enable[-_])?(?P<name>[\w-]+)\s*"""
    r"""(?:=\s*(?:"(?P<double_quoted>.*)"|'(?P<single_quoted>.*)'|(?P<unquoted>[^#]*?)))?\s*(?:#.*)?""",
    re.I,
)
_ESCAPES = {"b": "\b", "t": "\t", "n": "\n", "r": "\r", "s": " ", "\\": "\\", '"': '"', "'": "'"}

_TLS_MODES = {mode.name.lower().replace("_", ""): mode for mode in TlsMode}
_TLS_MODES |= {"disable": TlsMode.DISABLED, "trust": TlsMode.REQUIRED, "verifyfull": TlsMode.VERIFY_IDENTITY}  # MariaDB
_TLS_SWITCHES = {
    "sslverifyidentity": TlsMode.VERIFY_IDENTITY,
    "sslverifycert": TlsMode.VERIFY_CA,
    "requiressl": TlsMode.REQUIRED,
    "usessl": TlsMode.REQUIRED,
}
_TLS_FILE_OPTIONS = ("sslca", "sslcapath", "sslcert", "sslkey", "sslcrl")
_OPTIONS_IMPLYING_TLS = (*_TLS_FILE_OPTIONS, "sslcipher", "tlsversion")
_TLS_OPTIONS = {"sslmode", *_TLS_SWITCHES, *_OPTIONS_IMPLYING_TLS}
_IGNORED_TLS_OPTION = re.compile("sslfipsmode|sslsessiondata.*")


def _fold_spelling(text: str) -> str:
    return re.sub("[-_]", "", text.lower())


def _normalize_option_name(name: str) -> str:
    folded_name = _fold_spelling(name)
    return _OPTION_SYNONYMS.get(folded_name, folded_name)


def normalize_url_options(url_options: dict[str, str]) -> dict[str, str]:
    """Return the supported options by normalized name. Drop those that only tune another driver; reject the rest."""
    options = {}
    for given_name, value in url_options.items():
        name = _normalize_option_name(given_name)
        if name in {"user", "optionfile", "socket", *_TLS_OPTIONS}:
            options[name] = value
        elif not _OTHER_DRIVERS_OPTION.fullmatch(name):
            raise SettingError(
                f"The database URL has the unsupported option {given_name}. "
                "Supported options are user, option-file, socket, ssl-mode, ssl-ca, ssl-cert and ssl-key."
            )
    return options


def build_connect_arguments(url: DatabaseUrl) -> dict[str, Any]:
    named_file = url.options.get("optionfile")
    user_file = Path(os.path.expanduser(named_file or "~/.my.cnf"))
    user_options = []
    if named_file or os.path.exists(user_file):
        user_options = list(_read_option_file(user_file, is_required=True))
    # The account comes from the user's file alone, but a TLS requirement counts wherever the mysql client finds it.
    file_options = user_options if named_file else [*_read_system_options(), *user_options]
    tls_sources = [
        _select_groups(file_options, CLIENT_GROUPS + CONSOLE_GROUPS),
        _select_groups(file_options, CLIENT_GROUPS),
        url.options,
    ]
    account = _select_groups(user_options, CLIENT_GROUPS) | url.options
    password = get_password(url.text)
    if password is None:
        password = account.get("password", "")
    return {
        "host": url.host,
        "port": url.port,
        "unix_socket": url.options.get("socket"),
        "database": url.database,
        "user": account.get("user"),
        "password": password.encode(errors="surrogateescape"),  # PyMySQL would encode text as Latin-1
        "charset": "utf8mb4",
        **_build_tls_arguments(tls_sources),
    }


def _select_groups(options: list[Option], groups: tuple[str, ...]) -> dict[str, str]:
    return {option.name: option.value for option in options if option.group in groups}


def _read_system_options() -> Iterator[Option]:
    """Skip files that only the server may read, as the mysql client does."""
    for path in SYSTEM_OPTION_FILES:
        yield from _read_option_file(Path(os.path.expandvars(path)), is_required=False)


def _read_option_file(path: Path, including_paths: tuple[str, ...] = (), *, is_required: bool) -> Iterator[Option]:
    real_path = os.path.realpath(path)
    if real_path in including_paths:
        return
    try:
        lines = path.read_text("utf-8-sig", "surrogateescape").splitlines()
    except OSError as error:
        if is_required:
            raise SettingError(f"Cannot read the option file {path}: {error.strerror}.") from None
        return
    group = ""
    for line in lines:
        if match := re.fullmatch(r"\s*!include(?P<directory>dir)?\s+(?P<path>.*?)\s*", line):
            included_paths = [_resolve_include(path.parent, match["path"])]
            if match["directory"]:
                included_paths = _list_option_files(included_paths[0], is_required=is_required)
            for included_path in included_paths:
                yield from _read_option_file(included_path, (*including_paths, real_path), is_required=is_required)
        elif match := re.match(r"\s*\[(.*?)\]", line):
            group = match[1].strip().lower()
        elif match := _OPTION_LINE.fullmatch(line):
            value = match["double_quoted"] or match["single_quoted"] or match["unquoted"] or ""
            value = re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), value)
            yield Option(group, _normalize_option_name(match["name"]), "0" if match["negation"] else value)


def _resolve_include(including_directory: Path, name: str) -> Path:
    """Look for a relative `name` in `including_directory`, and then in the working directory."""
    path = Path(os.path.expanduser(name))
    return including_directory / path if os.path.exists(including_directory / path) else path


def _list_option_files(directory: Path, *, is_required: bool) -> list[Path]:
    try:
        return sorted(path for path in directory.iterdir() if path.suffix == ".cnf")
    except OSError as error:
        if is_required and not isinstance(error, FileNotFoundError):
            raise SettingError(f"Cannot read the directory of option files {directory}: {error.strerror}.") from None
        return []


def _resolve_tls_mode(options: dict[str, str]) -> TlsMode:
    disabled_names = {name for name, value in options.items() if value.lower() in ("false", "0", "no", "off")}
    requested_modes = [mode for name, mode in _TLS_SWITCHES.items() if name in options and name not in disabled_names]
    if "sslmode" in options:
        mode_name = _fold_spelling(options["sslmode"])
        if mode_name not in _TLS_MODES:
            raise SettingError("ssl-mode must be DISABLED, PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY.")
        requested_modes.append(_TLS_MODES[mode_name])
    elif options.get("sslca") or options.get("sslcapath"):
        requested_modes.append(TlsMode.VERIFY_CA)
    elif any(map(options.get, _OPTIONS_IMPLYING_TLS)):
        requested_modes.append(TlsMode.REQUIRED)
    return max(requested_modes, default=TlsMode.DISABLED if "usessl" in disabled_names else TlsMode.PREFERRED)


def _build_tls_arguments(sources: list[dict[str, str]]) -> dict[str, object]:
    """Merge `sources`. A later one overrides an earlier one's files, but cannot weaken its mode."""
    options = {name: value for source in sources for name, value in source.items()}
    for name in sorted(options.keys() - _TLS_OPTIONS):
        if name.startswith(("ssl", "tls")) and not _IGNORED_TLS_OPTION.fullmatch(name):
            raise SettingError(
                f"A MySQL option file has the unsupported TLS option {name}. "
                "Name a file without it in the URL: ?option-file=PATH."
            )
    explicit_modes = [mode for mode in map(_resolve_tls_mode, sources) if mode is not TlsMode.PREFERRED]
    mode = max([*explicit_modes, _resolve_tls_mode(options)])
    if mode < TlsMode.REQUIRED:
        return {"ssl_disabled": mode is TlsMode.DISABLED}
    return {"ssl": _create_ssl_context(mode, options)}


def _create_ssl_context(mode: TlsMode, options: dict[str, str]) -> ssl.SSLContext:
    import ssl

    paths = {name: os.path.expanduser(options[name]) for name in _TLS_FILE_OPTIONS if options.get(name)}
    try:
        context = ssl.create_default_context(cafile=paths.get("sslca"), capath=paths.get("sslcapath"))
        if "sslcert" in paths:
            context.load_cert_chain(paths["sslcert"], paths.get("sslkey"))
        if "sslcrl" in paths:
            context.load_verify_locations(paths["sslcrl"])
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_LEAF
        if options.get("sslcipher"):
            context.set_ciphers(options["sslcipher"])
    except OSError as error:
        raise SettingError(f"Cannot use ssl-ca, ssl-cert, ssl-key, ssl-crl or ssl-cipher as given: {error}") from None
    if options.get("tlsversion", "").strip().lower() == "tlsv1.3":  # Python's own minimum is 1.2
        context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the certificates that MySQL generates for itself fail it
    context.check_hostname = mode is TlsMode.VERIFY_IDENTITY
    context.verify_mode = ssl.CERT_NONE if mode is TlsMode.REQUIRED else ssl.CERT_REQUIRED
    return context
