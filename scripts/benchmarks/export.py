"""Time publishing beside other ways to load a table of the same definition, each on a new temporary server.

GRMS is timed for a whole publication: checks, encoding, load, rebuild, count and swap. The peers are timed for the load
alone, from tuples or files that are made beforehand. The servers have their default settings. GRMS_TEST_MYSQLD gives
the path of MySQL's server.
"""

import argparse
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pymysql
from timing import Measurement, format_ratio, measure_call, print_header, print_row

from grms_luigi import DuplicateDataForResult
from grms_luigi.databases.registry import create_backend
from grms_luigi.publishing.destination import PublishRequest
from grms_luigi.publishing.table_destination import TableDestination
from grms_luigi.publishing.table_spec import ResultSet

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.databases import execute_sql, find_server_program, open_connection, run_server

TABLE_SPEC = DuplicateDataForResult.table_spec
LIST_LENGTH = 20
ROWS_PER_FRAME = 500_000
ROW_COUNTS = {"small": 116_000, "medium": 1_160_000, "large": 11_600_000}
CORE_COUNT = os.cpu_count() or 1
COPY_CHUNK_BYTES = 2**20

type Loader = Callable[[str, ResultSet], Measurement]


def generate_result(row_count: int) -> ResultSet:
    """Return random ranked lists with `row_count` rows in all."""
    generator = np.random.default_rng(1)
    user_indices, rank_indices = np.divmod(np.arange(row_count), LIST_LENGTH)
    columns = {
        "uid": 10_000_000 + user_indices,
        "gid": 20_000_000 + generator.integers(100_000, size=row_count),
        "exp": 50 * (LIST_LENGTH - rank_indices) + generator.integers(50, size=row_count),
        "pos": 1 + rank_indices,
    }
    rows = pl.DataFrame(columns).cast({"uid": pl.String, "gid": pl.String, "pos": pl.Int32})
    user_ids = rows["uid"].unique()
    catalogue = rows.select(id=pl.col("gid").unique(), allowed=True)
    return ResultSet(
        table_spec=TABLE_SPEC,
        fingerprint="bench",
        has_integer_scores=True,
        row_count=row_count,
        list_count=len(user_ids),
        item_count=len(catalogue),
        max_id_lengths={"uid": 8, "gid": 8},
        read_frames=lambda: rows.iter_slices(ROWS_PER_FRAME),
        read_list_keys=user_ids.clone,
        read_catalogue=catalogue.clone,
    )


@contextmanager
def create_temporary_database(database_name: str) -> Iterator[str]:
    """Yield the URL of an empty database, on a new server unless it is SQLite."""
    if database_name == "sqlite":
        with tempfile.TemporaryDirectory() as directory:
            yield f"sqlite:///{directory}/shop.db"
    else:
        with run_server(database_name) as server:
            yield server.create_database()


def publish_with_grms(url: str, result: ResultSet) -> Measurement:
    destination = TableDestination(url, "results", TABLE_SPEC, result.fingerprint)
    return measure_call(lambda: destination.publish_result(PublishRequest(result), lambda *_: None))


def create_empty_table(url: str) -> None:
    """Create `results` with the definition that GRMS gives it."""
    publish_with_grms(url, generate_result(LIST_LENGTH))
    execute_sql(url, "DELETE FROM results" if url.startswith("sqlite") else "TRUNCATE results")


@contextmanager
def write_temporary_files(result: ResultSet, file_count: int) -> Iterator[list[Path]]:
    """Yield the paths of `file_count` tab-separated files that together hold the rows of `result`."""
    slices = pl.concat(result.read_frames()).iter_slices(math.ceil(result.row_count / file_count))
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.tsv") for index in range(file_count)]
        for path, rows in zip(paths, slices, strict=True):
            rows.write_csv(path, separator="\t", include_header=False)
        yield paths


def load_with_executemany(url: str, result: ResultSet) -> Measurement:
    create_empty_table(url)
    placeholder = "?" if url.startswith("sqlite") else "%s"
    statement = f"INSERT INTO results (uid, gid, exp, pos) VALUES ({', '.join([placeholder] * 4)})"
    with closing(open_connection(url)) as connection:

        def insert_rows(rows: list[tuple]) -> None:
            cursor = connection.cursor()
            cursor.execute("BEGIN")
            cursor.executemany(statement, rows)
            connection.commit()

        measurements = [measure_call(partial(insert_rows, frame.rows())) for frame in result.read_frames()]
    return Measurement(sum(measurement.seconds for measurement in measurements))


def load_with_load_data(
    url: str, result: ResultSet, *, connection_count: int = 1, has_checks: bool = True, uses_aria: bool = False
) -> Measurement:
    """Time `LOAD DATA`. Without `has_checks`, MariaDB sorts an empty table's rows and builds its pages directly."""
    create_empty_table(url)
    address = create_backend(url).url
    connect = partial(pymysql.connect, host=address.host, port=address.port, database=address.database, user="root")
    execute_sql(url, "SET GLOBAL local_infile = ON")
    if uses_aria:
        execute_sql(url, "ALTER TABLE results DROP PRIMARY KEY, ENGINE = Aria TRANSACTIONAL = 0")

    def load_file(path: Path) -> None:
        with connect(autocommit=True, local_infile=True) as connection:
            connection.query(f"SET unique_checks = {has_checks}, foreign_key_checks = {has_checks}")
            connection.query(f"LOAD DATA LOCAL INFILE '{path}' INTO TABLE results CHARACTER SET binary")
            if uses_aria:
                connection.query("ALTER TABLE results ADD PRIMARY KEY (uid, pos), ENGINE = InnoDB")

    with write_temporary_files(result, connection_count) as paths, ThreadPoolExecutor(connection_count) as pool:
        return measure_call(lambda: list(pool.map(load_file, paths)))


def load_with_copy(url: str, result: ResultSet) -> Measurement:
    """Time PostgreSQL's `COPY` into a table without a key, and then adding the key."""
    create_empty_table(url)
    execute_sql(url, "ALTER TABLE results DROP CONSTRAINT results_pkey")

    def load_file(path: Path) -> None:
        with open_connection(url) as connection, path.open("rb") as file:
            with connection.cursor().copy("COPY results FROM STDIN") as copy:
                while chunk := file.read(COPY_CHUNK_BYTES):
                    copy.write(chunk)
            connection.execute("ALTER TABLE results ADD PRIMARY KEY (uid, pos)")

    with write_temporary_files(result, file_count=1) as [path]:
        return measure_call(partial(load_file, path))


PEERS: dict[str, dict[str, Loader]] = {
    "sqlite": {"`executemany`": load_with_executemany},
    "mariadb": {
        "`executemany`": load_with_executemany,
        "`LOAD DATA`": load_with_load_data,
        "`LOAD DATA`, no checks": partial(load_with_load_data, has_checks=False),
        f"`LOAD DATA`, {CORE_COUNT} connections": partial(load_with_load_data, connection_count=CORE_COUNT),
        "`LOAD DATA` into Aria, then InnoDB": partial(load_with_load_data, uses_aria=True),
    },
    "mysql": {"`executemany`": load_with_executemany, "`LOAD DATA`": load_with_load_data},
    "postgres": {"`COPY`, then the index": load_with_copy},
}


def measure_loader(database_name: str, loader: Loader, result: ResultSet) -> Measurement:
    """Run `loader` on a new database, and exit unless the table's totals are those of `result`."""
    rows = pl.concat(result.read_frames())
    expected_totals = (rows.height, (rows["exp"] * rows["pos"]).sum(), rows["gid"].cast(pl.Int64).sum())
    with create_temporary_database(database_name) as url:
        measurement = loader(url, result)
        [totals] = execute_sql(url, "SELECT COUNT(*), SUM(exp * pos), SUM(CAST(gid AS DECIMAL(20))) FROM results")
    if totals != expected_totals:
        sys.exit(f"The table in database={database_name} has totals={totals}, expected {expected_totals}.")
    return measurement


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench export", description=__doc__)
    parser.add_argument("size", nargs="?", choices=ROW_COUNTS, default="large")
    parser.add_argument("--rows", type=int, help="overrides the size")
    parser.add_argument("--only", choices=PEERS, help="one database")
    options = parser.parse_args()
    result = generate_result(options.rows or ROW_COUNTS[options.size])
    database_names = [options.only] if options.only else list(PEERS)

    print_header(f"{result.row_count:,} rows", "GRMS", "Peer", "Peer's time", "Peer / GRMS")
    for database_name in database_names:
        if database_name != "sqlite" and not find_server_program(database_name):
            print(f"Skipping database={database_name}: its server is not installed.", file=sys.stderr)
            continue
        grms = measure_loader(database_name, publish_with_grms, result)
        for peer_name, loader in PEERS[database_name].items():
            peer = measure_loader(database_name, loader, result)
            ratio = format_ratio(peer, grms)
            print_row(database_name, f"{grms.seconds:.1f} s", peer_name, f"{peer.seconds:.1f} s", ratio)


if __name__ == "__main__":
    main()
