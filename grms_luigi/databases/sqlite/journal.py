"""Use write-ahead logging (WAL) for as long as GRMS writes to an SQLite file.

With the default rollback journal, a process that dies in a commit leaves the file half written, and only a writable
connection can recover it, so a read-only website would be locked out. A WAL needs no recovery, but a read-only account
can use one only while its -wal and -shm files exist. So the original mode is restored afterwards, and each change of
mode is a single write, before and after which every reader can read.
"""

import os
import sqlite3
import stat
from contextlib import closing, suppress
from pathlib import Path

FILE_FORMAT_OFFSET = 18  # of the two version bytes in SQLite's file header
ROLLBACK_FILE_FORMAT = b"\1\1"
MIN_WAL_BYTES = 64


def connect_read_only(path: str, timeout_seconds: float = 5) -> sqlite3.Connection:
    return sqlite3.connect(f"{Path(path).as_uri()}?mode=ro", uri=True, timeout=timeout_seconds)


def _get_flag_path(path: str) -> Path:
    """Return the hidden file which records that GRMS, and not the user, enabled WAL mode."""
    return Path(path).with_name(f".{os.path.basename(path)}.grms-wal")


def _is_in_wal_mode(connection: sqlite3.Connection) -> bool:
    return connection.execute("PRAGMA journal_mode").fetchone() == ("wal",)


def enable_wal(connection: sqlite3.Connection, path: str) -> None:
    connection.execute("PRAGMA schema_version").fetchall()  # a read, after which the connection knows the mode
    if not _is_in_wal_mode(connection):
        _switch_to_wal(connection, path)
    # A kill can leave a WAL with only its header, which a read-only account cannot open. It can open a longer one.
    wal_path = f"{path}-wal"
    connection.execute("BEGIN IMMEDIATE")
    try:
        if os.path.getsize(wal_path) < MIN_WAL_BYTES:
            os.truncate(wal_path, MIN_WAL_BYTES)
    finally:
        connection.rollback()


def _switch_to_wal(connection: sqlite3.Connection, path: str) -> None:
    connection.execute("PRAGMA journal_mode = OFF")  # the change is one write to the header, and needs no journal
    # Changing the mode does not wait for readers, so the lock is taken first. It lasts until the change is made.
    connection.executescript("BEGIN EXCLUSIVE; PRAGMA locking_mode = EXCLUSIVE; COMMIT; PRAGMA locking_mode = NORMAL")
    _get_flag_path(path).touch()
    file_status = os.stat(path)
    for side_file in (Path(f"{path}-wal"), Path(f"{path}-shm")):
        if not side_file.exists():  # closing a file that is in use would drop this process's locks on it
            side_file.touch(stat.S_IMODE(file_status.st_mode))
            side_file.chmod(stat.S_IMODE(file_status.st_mode))
            with suppress(OSError, AttributeError):  # a website may read through the file's group
                os.chown(side_file, file_status.st_uid if os.geteuid() == 0 else -1, file_status.st_gid)
    try:
        connection.execute("PRAGMA journal_mode = WAL")
    finally:
        if not _is_in_wal_mode(connection):
            connection.execute("PRAGMA journal_mode = DELETE")
    # This sets the read mark that readers need, which a read-only one cannot set for itself.
    connection.executescript("PRAGMA schema_version; PRAGMA wal_checkpoint(TRUNCATE)")


def close_restoring_journal(connection: sqlite3.Connection, path: str) -> None:
    """Restore the rollback journal, unless another connection has the WAL open. A later run then tries again."""
    with suppress(sqlite3.Error, OSError):
        if _get_flag_path(path).exists() and _checkpoint_exclusively(connection):
            # PRAGMA journal_mode would delete the side files first, and a kill just then would lock readers out.
            with open(path, "r+b", buffering=0) as file:
                file.seek(FILE_FORMAT_OFFSET)
                file.write(ROLLBACK_FILE_FORMAT)
                os.fsync(file.fileno())
                _get_flag_path(path).unlink()
                connection.close()
            return
    close_keeping_wal(connection, path)


def _checkpoint_exclusively(connection: sqlite3.Connection) -> bool:
    """Lock every other connection out and move the whole WAL into the file. Return whether that succeeded."""
    connection.executescript("PRAGMA wal_checkpoint(TRUNCATE); PRAGMA busy_timeout = 200")
    try:
        connection.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN IMMEDIATE; COMMIT")
    except sqlite3.OperationalError:
        # The failed attempt still blocks new readers. This statement fails too, and that releases them.
        connection.execute("PRAGMA journal_mode = OFF").fetchall()
    is_busy, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    return not is_busy


def close_keeping_wal(connection: sqlite3.Connection, path: str) -> None:
    """Close a read-only connection last, because any other last connection deletes the side files."""
    with suppress(sqlite3.Error):
        if _get_flag_path(path).exists():
            connection.executescript("PRAGMA locking_mode = NORMAL; PRAGMA schema_version")
            with closing(connect_read_only(path)) as reader:
                reader.execute("PRAGMA schema_version").fetchall()
                connection.close()
    connection.close()
