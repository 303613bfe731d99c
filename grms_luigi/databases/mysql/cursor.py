"""Stream a query's rows from MySQL or MariaDB."""

from typing import Any, override

from pymysql.constants import FIELD_TYPE, FLAG
from pymysql.cursors import SSCursor


class StreamingCursor(SSCursor):
    """An unbuffered cursor that returns a BIT value as decimal text, like any other number."""

    @override
    def execute(self, query: str | bytes, args: object = None) -> int:
        row_count = super().execute(query, args)
        result: Any = vars(self)["_result"]  # PyMySQL has no public access to a column's flags
        for index, field in enumerate(result.fields if self.description else ()):
            if field.type_code != FIELD_TYPE.BIT:
                continue
            if field.length == 1:
                result.converters[index] = (None, _decode_single_bit)
            elif field.flags & FLAG.BINARY:  # MariaDB sends the value of an expression as digits
                result.converters[index] = ("ascii", None)
            else:
                result.converters[index] = (None, _decode_bits)
        return row_count


def _decode_single_bit(value: bytes) -> str:
    """Accept a raw bit or its digit, since MySQL sends COALESCE of two columns as a digit and sets no flag."""
    return str(int.from_bytes(value) & 1)


def _decode_bits(value: bytes) -> str:
    return str(int.from_bytes(value))
