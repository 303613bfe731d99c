"""Translate the error codes of MySQL and MariaDB."""

import pymysql

from grms_luigi.databases.publish_session import LockUnavailableError, MissingTableError, RowsRejectedError
from grms_luigi.errors import DatabaseError

REQUIRED_PRIVILEGES = "SELECT, INSERT, CREATE, DROP, ALTER, TRIGGER"

_NO_SUCH_TABLE_CODE = 1146
_LOCK_CODES = (1205, 1213)  # lock wait timeout, deadlock
REFERENCED_TABLE_CODES = (1217, 3776)  # MariaDB's and MySQL's
DENIED_CODES = (1044, 1142, 1143)
READ_ONLY_CODES = (1290, 1792, 1836)
REJECTED_ROW_CODES = (1048, 1062, 1264, 1265, 1292, 1366, 1406, 1526, 3819, 3988, 4025)


class MySqlServerError(DatabaseError):
    def __init__(self, code: int, reason: str) -> None:
        super().__init__(code, reason)  # both, so that it can be unpickled
        self.code = code
        self.reason = reason

    def __str__(self) -> str:
        message = f"The database failed: {self.reason}."
        if self.code in DENIED_CODES:
            message += f" GRMS needs the privileges {REQUIRED_PRIVILEGES} on the database."
        return message


def translate_error(error: pymysql.MySQLError) -> DatabaseError:
    code = error.args[0]
    reason = error.args[-1] or "the connection was lost"
    if code in _LOCK_CODES:
        return LockUnavailableError("a transaction that has the table open")
    if code in REJECTED_ROW_CODES:
        return RowsRejectedError(reason)
    if code == _NO_SUCH_TABLE_CODE:
        return MissingTableError(f"The database failed: {reason}.")
    return MySqlServerError(code, reason)
