"""Read from another thread, or kill a process, while a table is being published."""

import itertools
import multiprocessing
import os
import re
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from threading import Event

import psycopg
import pymysql

from support.databases import open_connection

PRELOADED_MODULES = ["polars", "pytest", "pymysql", "psycopg", "grms_luigi.publishing.table_destination"]
WAIT_TIMEOUT_SECONDS = 60


def wait_until(condition):
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def poll_results(url):
    """Yield the set of (row count, min gid, max gid) that a reader has seen. An error in the reader fails the test."""
    observations = set()
    stop_event = Event()

    def read_repeatedly():
        with closing(open_connection(url)) as connection:
            cursor = connection.cursor()
            while not stop_event.wait(0.002):
                cursor.execute("SELECT COUNT(*), MIN(gid), MAX(gid) FROM results")
                observations.update(cursor.fetchall())

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read_repeatedly)
        try:
            yield observations
        finally:
            stop_event.set()
        reader.result()


def run_in_process(action, *arguments):
    """Call `action` in a child process, and return its exit code."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    process = context.Process(target=action, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def _run_until_write(write_index, action, *arguments):
    write_indices = itertools.count()
    sqlite_connect = sqlite3.connect
    mysql_execute = pymysql.cursors.Cursor.execute
    postgres_execute = psycopg.Connection.execute

    def trace_statement(statement):
        is_write = re.match("CREATE TABLE|INSERT|ALTER|DROP|RENAME|COMMIT", statement)
        if is_write and next(write_indices) == write_index:
            os.kill(os.getpid(), signal.SIGKILL)

    def connect_to_sqlite(*arguments, **options):
        connection = sqlite_connect(*arguments, **options)
        connection.set_trace_callback(trace_statement)
        return connection

    def execute_on_mysql(cursor, statement):
        trace_statement(statement)
        return mysql_execute(cursor, statement)

    def execute_on_postgres(connection, statement):
        trace_statement(statement.decode())
        return postgres_execute(connection, statement)

    sqlite3.connect = connect_to_sqlite
    pymysql.cursors.Cursor.execute = execute_on_mysql
    psycopg.Connection.execute = execute_on_postgres
    action(*arguments)


def is_killed_before_write(write_index, action, *arguments):
    """Call `action` in a process that gets SIGKILL before that writing statement. Return False if it finished first."""
    exit_code = run_in_process(_run_until_write, write_index, action, *arguments)
    assert exit_code in (0, -signal.SIGKILL)
    return exit_code != 0
