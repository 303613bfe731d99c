"""Expansion of paths, directories and globs into input files."""

import os
from pathlib import Path

import pytest

from grms_luigi.ingestion.discovery import InputNotFoundError, discover_files, is_part_of_input
from support.logs import HEADER, ROWS, format_csv, load_log, write_log

DATA_FILES = ["log/a.csv", "log/b.txt", "log/day=1/part-0.csv"]
IGNORED_FILES = ["log/_SUCCESS", "log/.a.csv.crc", "log/~$a.csv", "log/_temporary/x.csv"]


@pytest.fixture(autouse=True)
def log_directory(isolated_directory):
    for name in DATA_FILES + IGNORED_FILES:
        write_log("", name)


def discover_paths(path_pattern):
    return [os.path.relpath(file.path) for file in discover_files(path_pattern)]


@pytest.mark.parametrize(
    ("path_pattern", "expected_paths"),
    [
        ("log", DATA_FILES),
        ("log/", DATA_FILES),
        ("log/*", DATA_FILES),
        ("log/**", DATA_FILES),
        ("log/*.csv", ["log/a.csv"]),
        ("l?g/day=*", ["log/day=1/part-0.csv"]),
        ("log/**/*.csv", ["log/a.csv", "log/day=1/part-0.csv"]),
        ("log/[ab].*", ["log/a.csv", "log/b.txt"]),
        ("log/_temporary/x.csv", ["log/_temporary/x.csv"]),
    ],
)
def test_discover_files_expands_directories_and_globs(path_pattern, expected_paths):
    assert discover_paths(path_pattern) == expected_paths


def test_discover_files_prefers_literal_path_to_glob():
    write_log("", "log/[ab].csv")
    assert discover_paths("log/[ab].csv") == ["log/[ab].csv"]
    write_log(format_csv(ROWS), "订单 [2024]/my log.csv")
    rows, _ = load_log("订单 [2024]/*.csv")
    assert rows.rows() == ROWS


def test_discover_files_deduplicates_links():
    Path("log/latest.csv").symlink_to("a.csv")
    Path("log/loop").symlink_to(".")
    assert sorted(os.path.relpath(os.path.realpath(path)) for path in discover_paths("log")) == DATA_FILES


@pytest.mark.parametrize(
    ("path_pattern", "expected_message"),
    [("absent", "does not exist"), ("log/*.gz", "matches no file"), ("empty", "holds no files")],
)
def test_discover_files_rejects_empty_result(path_pattern, expected_message):
    write_log("", "empty/_SUCCESS")
    with pytest.raises(InputNotFoundError, match=expected_message):
        discover_files(path_pattern)


def test_directory_allows_empty_files_and_different_schemas():
    write_log(format_csv(ROWS[:2], "\t"), "log/a.csv")
    write_log(format_csv([row[::-1] for row in (HEADER, *ROWS[2:])], ";"), "log/b.txt")
    rows, _ = load_log("log")
    assert rows.rows() == ROWS


@pytest.mark.parametrize(
    ("purchases", "path", "expected"),
    [
        ("log/a.csv", "log/a.csv", True),
        ("log/a.csv", "log/new.csv", False),
        ("log/a.csv", "log", True),
        ("log", "log/new/deep.tsv", True),
        ("log", "log/.work", False),
        ("log", "logs", False),
        ("log/*.csv", "log/new.csv", True),
        ("log/*.csv", "log/new.tsv", False),
        ("log/*.csv", "log/work", False),
        ("*.csv", "grms-work", False),
        ("log/**/*.csv", "log/day=2/new.csv", True),
        ("log/**/*.csv", "log/day=2/new.tsv", False),
        ("log", "link/new.csv", True),
        ("link", "log/new.csv", True),
        ("log", "outside.csv", True),
        ("sqlite:///shop.db", "shop.db", True),
        ("mysql://shop@127.0.0.1/shop", "shop", False),
    ],
)
def test_is_part_of_input_follows_globs_and_links(purchases, path, expected):
    write_log("", "outside.csv")
    Path("link").symlink_to("log")
    Path("log/linked.csv").symlink_to(Path("outside.csv").absolute())
    assert is_part_of_input(purchases, path) is expected
