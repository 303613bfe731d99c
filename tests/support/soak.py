"""Kill runs of `--all` with changing inputs at random moments, while a reader polls the tables.

Every read, and the state after each kill, must be all the tables of one input: the last published or the next one.
"""

import argparse
import multiprocessing.connection
import os
import pkgutil
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import luigi

import grms_luigi
from grms_luigi import SaveAll
from grms_luigi.mapreduce.build import build_task
from support.databases import open_connection, run_server
from support.shop import read_snapshot, write_shop

MAX_KILLS_PER_INPUT = 6
POLL_INTERVAL_SECONDS = 0.1
TABLE_DEFINITION_CHANGED = 1412  # MySQL's request to retry
PRELOADED_MODULES = [
    module.name
    for package in ("kernels", "ingestion", "model", "publishing")
    for module in pkgutil.iter_modules([Path(grms_luigi.__path__[0], package)], f"grms_luigi.{package}.")
]
EXPECTED_OUTCOMES = {
    "nights",
    "kills",
    "kills while publishing",
    "kills after the swap",
    "reads",
    "reads told to retry",
}


def run_save_all(directory, settings, start_time_sender):
    """Run in a process forked from one that has done the imports, so that a kill costs little."""
    os.chdir(directory)
    multiprocessing.set_start_method("fork", force=True)  # otherwise each kill leaks Luigi's semaphores
    SaveAll.event_handler(luigi.Event.START)(lambda _: start_time_sender.send(time.perf_counter()))
    build_task(SaveAll(**settings))


def read_database(url):
    with closing(open_connection(url)) as connection:
        return read_snapshot(connection)


class Soak:
    def __init__(self, url, directory, seed=0, input_count=4):
        self.url = url
        self.directory = Path(directory)
        self.generator = random.Random(seed)
        self.input_count = input_count
        self.settings = {}
        self.expected_rows = []  # by input index
        self.valid_states = []  # the rows that a reader may see now
        self.counts = Counter()
        self.stop_event = threading.Event()
        self.process_context = multiprocessing.get_context("forkserver")
        self.process_context.set_forkserver_preload(["pytest", "support.shop", __name__, *PRELOADED_MODULES])
        self.build_seconds = 0.0  # in the last complete run, like `publish_seconds`
        self.publish_seconds = 0.0

    def poll_tables(self):
        with closing(open_connection(self.url)) as connection:
            while not self.stop_event.wait(POLL_INTERVAL_SECONDS):
                earlier_states = list(self.valid_states)
                try:
                    is_valid = read_snapshot(connection) in earlier_states + self.valid_states
                    outcome = "reads" if is_valid else "wrong reads"
                except Exception as error:
                    is_retryable = error.args[0] == TABLE_DEFINITION_CHANGED
                    outcome = "reads told to retry" if is_retryable else f"failed reads ({error})"
                self.counts[outcome] += 1

    def run_process(self, url, *, kill=False):
        """Return whether a kill ended the run. Half of the kills wait until publishing has started."""
        settings = self.settings | {"db": url, "memory": self.generator.choice(["1M", "1G"])}
        receiver, sender = self.process_context.Pipe(duplex=False)
        process = self.process_context.Process(target=run_save_all, args=(self.directory, settings, sender))
        start_time = time.perf_counter()
        process.start()
        timeout = None
        if kill and self.generator.random() < 0.5:
            timeout = self.generator.uniform(0, self.build_seconds)
        multiprocessing.connection.wait([receiver, process.sentinel], timeout)
        if kill:
            process.join(self.generator.uniform(0, self.publish_seconds) if receiver.poll() else 0)
            process.kill()
        process.join()

        was_killed = process.exitcode == -signal.SIGKILL
        if was_killed:
            self.counts["kills"] += 1
            if receiver.poll():
                self.counts["kills while publishing"] += 1
        elif process.exitcode:
            self.counts["failed runs"] += 1
        elif receiver.poll():
            publish_start_time = receiver.recv()
            self.build_seconds = publish_start_time - start_time
            self.publish_seconds = time.perf_counter() - publish_start_time
        return was_killed

    def publish_input(self, input_index):
        self.settings = write_shop(input_index, self.directory)
        expected_rows = self.expected_rows[input_index]
        self.valid_states = [*self.valid_states, expected_rows]
        for kill_count in range(MAX_KILLS_PER_INPUT + 1):
            if not self.run_process(self.url, kill=kill_count < MAX_KILLS_PER_INPUT):
                break
            rows = read_database(self.url)
            if rows not in self.valid_states:
                self.counts["wrong tables after a kill"] += 1
            elif rows == expected_rows:
                self.counts["kills after the swap"] += 1
                break  # so that the next input starts from what the killed run left
        self.counts["nights" if read_database(self.url) == expected_rows else "wrong tables"] += 1
        self.valid_states = [expected_rows]

    def run(self, kill_count):
        """Return the count of each outcome after `kill_count` kills, or after the first unexpected outcome."""
        reference_url = f"sqlite:///{self.directory}/reference.db"
        for input_index in range(self.input_count):
            self.settings = write_shop(input_index, self.directory)
            self.run_process(reference_url)
            self.expected_rows.append(read_database(reference_url))
        assert all(self.expected_rows.count(rows) == 1 for rows in self.expected_rows)
        self.run_process(self.url)
        self.valid_states = [self.expected_rows[input_index]]
        reader = threading.Thread(target=self.poll_tables)
        reader.start()
        try:
            while self.counts["kills"] < kill_count and self.counts.keys() <= EXPECTED_OUTCOMES:
                other_indices = [index for index in range(self.input_count) if index != input_index]
                input_index = self.generator.choice(other_indices)
                self.publish_input(input_index)
        finally:
            self.stop_event.set()
            reader.join()
        return self.counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--db", choices=["sqlite", "mariadb", "mysql"], default="mariadb")
    arguments = parser.parse_args()
    os.environ["GRMS_TEST_SMALL_MEMORY"] = "1"
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        url = f"sqlite:///{directory}/shop.db"
        if arguments.db != "sqlite":
            url = stack.enter_context(run_server(arguments.db)).create_database()
        counts = Soak(url, directory).run(arguments.kills)
    print(", ".join(f"{count:,} {outcome}" for outcome, count in counts.items()))
    sys.exit(bool(counts.keys() - EXPECTED_OUTCOMES))


if __name__ == "__main__":
    main()
