"""Name PostgreSQL's relations in SQL."""

import uuid

from grms_luigi.databases.publish_session import PublishSession
from grms_luigi.databases.sql import quote_identifiers, quote_literal


def format_oid(table_name: str) -> str:
    """Return SQL for the table's object id, which is NULL if there is no such table."""
    return format_relation_oid(quote_identifiers(table_name))


def format_relation_oid(sql_name: str) -> str:
    return f"to_regclass({quote_literal(sql_name)})::oid"


def format_comment(comment: str | None) -> str:
    return quote_literal(comment) if comment else "NULL"


def has_table(session: PublishSession, table_name: str) -> bool:
    return session.fetch_value(f"SELECT {format_oid(table_name)}") is not None


def generate_temporary_name() -> str:
    return f"grms_{uuid.uuid4().hex}"
