"""Select the database backend for a URL."""

from grms_luigi.databases.backend import DatabaseBackend
from grms_luigi.databases.mysql import MySqlBackend
from grms_luigi.databases.postgres import PostgresBackend
from grms_luigi.databases.sqlite import SqliteBackend
from grms_luigi.databases.url import split_scheme
from grms_luigi.errors import SettingError

BACKENDS: tuple[type[DatabaseBackend], ...] = (SqliteBackend, MySqlBackend, PostgresBackend)
URL_FORMS = f"{', '.join(backend.url_form for backend in BACKENDS[:-1])} or {BACKENDS[-1].url_form}"


def _find_backend_class(text: str) -> type[DatabaseBackend] | None:
    scheme, _ = split_scheme(text)
    return next((backend for backend in BACKENDS if scheme in backend.schemes), None)


def is_database_url(text: str) -> bool:
    return _find_backend_class(text) is not None


def get_database_file(text: str) -> str | None:
    """Return the absolute path of the database file that `text` names, or None for a server's URL or other text."""
    backend_class = _find_backend_class(text)
    return backend_class.parse_file_path(text) if backend_class else None


def create_backend(url: str) -> DatabaseBackend:
    """Validate `url` and return its backend, without connecting."""
    backend_class = _find_backend_class(url)
    if backend_class is None:
        raise SettingError(f"A database URL must have the form {URL_FORMS}.")
    return backend_class(url)
