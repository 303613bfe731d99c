"""One contract, tested on the local disk and on HDFS through both clients."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

from grms_luigi.storage import StoredTarget, get_storage
from support.hadoop import update_config
from support.storage import SPECIAL_CHARACTERS_NAME, read_bytes, write_bytes

LOCK_HOLDER_SCRIPT = """
import sys
from grms_luigi.storage import get_storage
with get_storage(sys.argv[1]).acquire_lock(sys.argv[1]):
    print()
    input()
"""


@pytest.fixture(params=["local", "snakebite", "hadoopcli"])
def directory(request, tmp_path):
    if request.param == "local":
        return str(tmp_path)
    cluster_directory = request.getfixturevalue("cluster")
    if request.param == "hadoopcli":
        update_config("hdfs", client="hadoopcli")
    else:
        update_config("hadoop", command="no-jvm-may-start")
    return cluster_directory


@pytest.fixture
def storage(directory):
    return get_storage(directory)


def test_reader_returns_written_bytes_from_any_offset(storage, directory):
    data = random.Random(1).randbytes(3_000_001)
    path = f"{directory}/new/directories/file"
    write_bytes(path, data)
    for offset in (0, 1_234_567, len(data)):
        assert read_bytes(path, offset) == data[offset:]
    view = storage.map_file(path)
    assert view.readonly
    assert view == data
    with storage.open_reader(path) as file:
        file.seek(-5, os.SEEK_END)
        assert file.read() == data[-5:]
        assert file.tell() == len(data)


def test_writer_changes_version_and_allows_empty_file(storage, directory):
    path = f"{directory}/file"
    write_bytes(path, b"one")
    entry = storage.stat(path)
    assert (entry.path, entry.size, entry.is_directory) == (path, 3, False)
    assert storage.list_entries(directory) == [entry]
    time.sleep(0.02)
    write_bytes(path, b"two")
    assert storage.stat(path).version != entry.version
    write_bytes(path)
    assert storage.map_file(path) == b""


def test_storage_handles_missing_path(storage, directory):
    write_bytes(f"{directory}/file")
    assert storage.stat(f"{directory}/file/child") is None
    assert storage.list_entries(f"{directory}/file") == []
    missing_path = f"{directory}/missing"
    assert not storage.exists(missing_path)
    assert storage.list_entries(missing_path) == []
    assert storage.read_json(missing_path) is None
    storage.remove(missing_path)
    with pytest.raises(FileNotFoundError):
        storage.open_reader(missing_path)
    with pytest.raises(FileNotFoundError):
        storage.move(missing_path, f"{directory}/other")


def test_file_operations_reject_directory(storage, directory):
    path = f"{directory}/a/b"
    storage.mkdir(path)
    storage.mkdir(path)
    with pytest.raises(FileExistsError):
        storage.mkdir(path, raise_if_exists=True)
    with pytest.raises(IsADirectoryError):
        storage.open_reader(path)
    with pytest.raises(IsADirectoryError):
        write_bytes(path)
    with pytest.raises(OSError, match="empty"):
        storage.remove(f"{directory}/a", recursive=False)
    assert storage.isdir(path)


def test_move_replaces_file_but_not_directory(storage, directory):
    write_bytes(f"{directory}/a/new", b"new")
    write_bytes(f"{directory}/a/old", b"old")
    storage.move(f"{directory}/a/new", f"{directory}/a/old")
    storage.mkdir(f"{directory}/empty")
    with pytest.raises(FileExistsError):
        storage.move(f"{directory}/a", f"{directory}/empty")
    storage.move(f"{directory}/a", f"{directory}/b")
    assert storage.listdir(f"{directory}/b") == [f"{directory}/b/old"]
    assert read_bytes(f"{directory}/b/old") == b"new"


def test_storage_treats_paths_literally(storage, directory):
    parent = f"{directory}/{SPECIAL_CHARACTERS_NAME}"
    path = f"{parent}/{SPECIAL_CHARACTERS_NAME}"
    storage.write_json(path, [1])
    storage.remove(f"{directory}/*")
    assert storage.listdir(parent) == [path]
    assert storage.read_json(path) == [1]
    storage.remove(parent)
    assert storage.list_entries(directory) == []


def test_target_keeps_previous_file_when_write_fails(storage, directory):
    path = f"{directory}/file"
    write_bytes(path, b"old")
    with pytest.raises(BrokenPipeError, match="in the caller"), StoredTarget(path).open("w") as file:
        file.write("new" * 1_000_000)
        raise BrokenPipeError("in the caller")
    assert storage.listdir(directory) == [path]
    assert read_bytes(path) == b"old"


@pytest.mark.parametrize("mode", ["a", "r+", "x", "rt"])
def test_target_rejects_unsupported_mode(tmp_path, mode):
    path = f"{tmp_path}/file"
    write_bytes(path, b"old")
    with pytest.raises(ValueError, match="mode"):
        StoredTarget(path).open(mode)
    with StoredTarget(path).open("rb") as file:
        assert file.read() == b"old"


def test_make_private_denies_other_users(storage, directory, monkeypatch):
    storage.make_private(f"{directory}/new/private")
    write_bytes(f"{directory}/new/private/file")
    write_bytes(f"{directory}/new/file")
    storage.make_private(f"{directory}/new/file")
    if storage.is_local:
        assert os.stat(f"{directory}/new/private").st_mode & 0o777 == 0o700
        assert os.stat(f"{directory}/new/file").st_mode & 0o777 == 0o600
        return
    with monkeypatch.context() as patch:
        patch.setenv("HADOOP_USER_NAME", "guest")
        for name in ("private/file", "file"):
            with pytest.raises(PermissionError):
                read_bytes(f"{directory}/new/{name}")


def test_streams_work_with_polars(storage, directory):
    frame = pl.DataFrame({"id": ["007", "商品"]})
    path = f"{directory}/ids.parquet"
    with storage.open_writer(path) as file:
        frame.write_parquet(file)
    with storage.open_reader(path) as file:
        assert pl.read_parquet(file).equals(frame)


def test_lock_blocks_until_holder_is_killed(storage, directory, caplog):
    lock_path = f"{directory}/lock"
    command = [sys.executable, "-uc", LOCK_HOLDER_SCRIPT, lock_path]

    def acquire_and_release():
        with storage.acquire_lock(lock_path):
            pass

    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder,
        ThreadPoolExecutor() as pool,
    ):
        assert holder.stdout.readline()
        with pytest.raises(BlockingIOError), storage.acquire_lock(lock_path, blocking=False):
            pass
        contender = pool.submit(acquire_and_release)
        while f"held by process {holder.pid} on" not in caplog.text and not contender.done():
            time.sleep(0.1)
        assert not contender.done()
        holder.kill()
        assert holder.wait() == -signal.SIGKILL
        contender.result(timeout=60)


@pytest.mark.parametrize("directory", ["local", "snakebite"], indirect=True)
def test_lock_serializes_concurrent_threads(storage, directory):
    barrier = threading.Barrier(4)
    counter_path = f"{directory}/count"
    storage.write_json(counter_path, 0)

    def increment_counter(_):
        barrier.wait()
        with storage.acquire_lock(f"{directory}/lock"):
            storage.write_json(counter_path, storage.read_json(counter_path) + 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_counter, range(12)))
    assert storage.read_json(counter_path) == 12
