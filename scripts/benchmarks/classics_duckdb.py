"""classics_duckdb.py JOB OUTPUT: compute a classic job's result in one query, from the current directory's inputs."""

import sys

import duckdb

WORDS = """(
    SELECT parse_filename(filename) AS file_name, unnest(string_split(line, ' ')) AS word
    FROM read_csv('texts/*', columns = {'line': 'text'}, delim = '\t', quote = '', header = false, filename = true))"""


def format_read_csv(path: str, *columns: str, separator: str = ",") -> str:
    """Return the SQL that reads `path`, which has no header, as text columns."""
    return f"read_csv('{path}', columns = {dict.fromkeys(columns, 'text')}, delim = '{separator}', header = false)"


QUERIES = {
    "word-count": f"SELECT word, count(*) FROM {WORDS} GROUP BY word",
    "inverted-index": f"""
        SELECT word, string_agg(file_name || '-->' || word_count, ' ' ORDER BY file_name)
        FROM (SELECT word, file_name, count(*) AS word_count FROM {WORDS} GROUP BY ALL) GROUP BY word""",
    "common-friends": f"""
        WITH edges AS (
            SELECT DISTINCT person, unnest(string_split(friends, ',')) AS friend
            FROM {format_read_csv("friends.txt", "person", "friends", separator=":")})
        SELECT a.person || '-' || b.person, array_to_string(list_sort(list(a.friend)), ' ')
        FROM edges a JOIN edges b ON a.friend = b.friend AND a.person < b.person GROUP BY a.person, b.person""",
    "join": f"""
        SELECT id, name, product, amount FROM {format_read_csv("orders.csv", "id", "product", "amount")} orders
        LEFT JOIN {format_read_csv("products.csv", "product", "name")} products USING (product)""",
    "top-n": f"""
        SELECT group_key, unnest(max_by(amount, amount::DOUBLE, 2))
        FROM {format_read_csv("amounts.csv", "group_key", "product", "amount")} GROUP BY group_key""",
}


def main(job_name: str, output_path: str) -> None:
    duckdb.sql(f"COPY ({QUERIES[job_name]}) TO '{output_path}' (DELIMITER '\t', HEADER false, QUOTE '')")


if __name__ == "__main__":
    main(*sys.argv[1:])
