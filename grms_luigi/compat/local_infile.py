"""Run LOAD DATA LOCAL from memory.

With `local_infile` on, PyMySQL sends whatever file the server names. So that option stays off, and this module answers
the server's request with the given bytes, through the connection's private packet methods. No file is ever opened.
"""

from typing import Any

COM_QUERY = 3


def load_data_from_memory(connection: Any, statement: str, data: bytes, packet_bytes: int) -> tuple[int, int]:
    """Run a LOAD DATA LOCAL `statement` on `data`, and return the row count and the warning count."""
    connection._execute_command(COM_QUERY, statement)
    if not connection._read_packet().is_load_local_packet():  # a proxy answered instead of the server
        return 0, 0
    for start in range(0, len(data), packet_bytes):
        connection.write_packet(data[start : start + packet_bytes])
    connection.write_packet(b"")
    row_count = connection._read_query_result()
    return row_count, connection._result.warning_count
