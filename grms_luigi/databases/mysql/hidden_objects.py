"""Account for the triggers and foreign keys that MySQL's catalog hides from an account with few privileges."""

import re

from grms_luigi.databases.mysql.errors import REFERENCED_TABLE_CODES, MySqlServerError
from grms_luigi.databases.publish_session import PublishSession
from grms_luigi.databases.sql import quote_identifiers, quote_literal

_TRIGGER_GRANT = re.compile(
    r'GRANT .*\b(TRIGGER|ALL PRIVILEGES)\b.* ON (\*|["`](?P<database>.*?)["`])\.(\*|["`](?P<table>.*?)["`]) TO '
)


def has_trigger_privilege(session: PublishSession, table_name: str) -> bool:
    for (grant_statement,) in session.execute("SHOW GRANTS"):
        grant = _TRIGGER_GRANT.match(grant_statement)
        if grant and grant["table"] in (None, table_name):
            database_pattern = quote_literal(grant["database"] or "%")
            if session.fetch_value(f"SELECT DATABASE() LIKE {database_pattern} ESCAPE '\\'"):
                return True
    return False


def is_referenced(session: PublishSession, table_name: str, *, is_mariadb: bool) -> bool:
    """Detect any foreign key to the table. The catalog omits those of tables on which the account has no privilege.

    The statement always fails, because the partitioning column does not exist, but a foreign key fails it earlier.
    """
    engine_change = "" if is_mariadb else "ENGINE = CSV, ALGORITHM = INSTANT"
    try:
        session.execute(f"ALTER TABLE {quote_identifiers(table_name)} {engine_change} PARTITION BY KEY (grms_absent)")
    except MySqlServerError as error:
        return error.code in REFERENCED_TABLE_CODES
    return False
