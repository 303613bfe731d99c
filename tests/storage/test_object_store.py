"""Inputs and published files on a real S3 server."""

import gzip
import os
import random
import sys
from importlib.util import find_spec
from pathlib import Path

import polars as pl
import pytest

from grms_luigi import SaveToDB, SaveToFile, WordCount
from grms_luigi.errors import InputError, SettingError, StorageError
from grms_luigi.ingestion import discover_files
from grms_luigi.mapreduce.build import build_task
from grms_luigi.storage import StoredTarget, get_storage
from support.commands import run_grms, run_luigi
from support.databases import read_table_rows
from support.example import EXAMPLE_PATH, EXAMPLE_ROWS
from support.object_store import create_s3_client, use_endpoint
from support.relay import run_relay
from support.requirements import require_dependency
from support.storage import SPECIAL_CHARACTERS_NAME, read_bytes, write_bytes

OBJECT_NAME = SPECIAL_CHARACTERS_NAME.replace("\\", "")  # SeaweedFS treats a backslash as a slash


def read_published_rows(path):
    lines = read_bytes(path).decode().splitlines()
    return sorted((user_id, item_id, int(score)) for user_id, item_id, score in map(str.split, lines))


@pytest.fixture
def s3_client(bucket):
    return create_s3_client(os.environ["AWS_ENDPOINT_URL"])


@pytest.fixture(params=["s3", "memory"])
def directory(request, tmp_path):
    """Return a directory on S3, or on fsspec's in-memory store, which unlike S3 has directories and renames."""
    require_dependency(find_spec("fsspec"), "the extra s3")
    return f"{request.getfixturevalue('bucket')}/in" if request.param == "s3" else f"memory://{tmp_path.name}"


def test_object_storage_writes_lists_reads_and_removes_literal_names(directory):
    storage = get_storage(directory)
    data = random.Random(1).randbytes(3_500_000)
    path = f"{directory}/{OBJECT_NAME}"
    empty_path = f"{directory}/deeper/empty"
    assert storage.stat(directory) is None
    assert storage.list_entries(directory) == []

    write_bytes(path, data)
    write_bytes(empty_path)
    entries = storage.list_entries(directory)
    assert [(entry.name, entry.is_directory) for entry in entries] == [(OBJECT_NAME, False), ("deeper", True)]
    assert storage.stat(path) == entries[0]
    for offset in (0, 1_234_567, len(data)):
        assert read_bytes(path, offset) == data[offset:]
    assert storage.map_file(path) == data
    assert storage.map_file(empty_path) == b""

    with pytest.raises(BrokenPipeError, match="in the caller"), StoredTarget(path).open("w") as file:
        file.write("new")
        raise BrokenPipeError("in the caller")
    assert storage.stat(path) == entries[0]
    write_bytes(path, data[::-1])
    assert storage.stat(path).version != entries[0].version

    storage.remove(f"{directory}/*")
    assert len(storage.list_entries(directory)) == 2
    storage.remove(directory)
    assert not storage.exists(empty_path)
    with pytest.raises(FileNotFoundError):
        storage.open_reader(path)


def test_pipeline_reads_several_formats_and_publishes_with_two_workers(bucket, s3_client):
    header = b"user\titem\tcount\n"
    lines = EXAMPLE_PATH.read_bytes().splitlines(keepends=True)
    write_bytes(f"{bucket}/orders/a.tsv", header + b"".join(lines[:5]))
    write_bytes(f"{bucket}/orders/2024/b.tsv.gz", gzip.compress(header + b"".join(lines[5:11])))
    with get_storage(bucket).open_writer(f"{bucket}/orders/c.parquet") as file:
        pl.read_csv(header + b"".join(lines[11:]), separator="\t").write_parquet(file)
    s3_client.call_s3("put_object", Bucket=bucket.removeprefix("s3://"), Key="orders/")  # a directory marker

    output_path = f"{bucket}/out/lists.tsv"
    run_luigi("SaveToFile", "--purchases", f"{bucket}/orders/", "--path", output_path, "--workers", 2, timeout=300)
    assert read_published_rows(output_path) == sorted(EXAMPLE_ROWS)
    assert get_storage(bucket).listdir(f"{bucket}/out") == [output_path]


def test_rerun_detects_changed_input_and_deleted_output(bucket):
    log_path = f"{bucket}/log.tsv"
    output_path = f"{bucket}/lists.tsv"
    write_bytes(log_path, EXAMPLE_PATH.read_bytes())
    task = SaveToFile(purchases=log_path, path=output_path)
    build_task(task)
    assert task.complete()
    get_storage(output_path).remove(output_path)
    assert not task.complete()
    write_bytes(log_path, EXAMPLE_PATH.read_bytes().replace(b"10001", b"10009"))
    build_task(task)
    expected_rows = sorted((user_id.replace("10001", "10009"), *columns) for user_id, *columns in EXAMPLE_ROWS)
    assert read_published_rows(output_path) == expected_rows


def put_objects(s3_client, bucket, contents_by_key):
    """Write keys verbatim. Amazon S3 keeps them so, while SeaweedFS normalizes them as file paths."""
    for key, content in contents_by_key.items():
        s3_client.call_s3("put_object", Bucket=bucket.removeprefix("s3://"), Key=key, Body=content)


def test_discovery_reads_keys_with_double_slash(bucket, s3_client):
    keys = ["orders/a.csv", "orders//b.csv", "orders//2026/c.csv", "orders//_temporary/d.csv"]
    put_objects(s3_client, bucket, {key: key.encode() for key in keys})
    files = discover_files(f"{bucket}/orders")
    assert sorted(read_bytes(file.path).decode() for file in files) == sorted(keys[:3])


@pytest.mark.parametrize("path", ["orders", "orders/2026", "orders/*/*.csv"])
def test_discovery_reads_directory_beside_empty_object(bucket, s3_client, path):
    put_objects(s3_client, bucket, {"orders/2026": b"", "orders/2026/a.csv": b"a"})
    assert [read_bytes(file.path) for file in discover_files(f"{bucket}/{path}")] == [b"a"]


def test_list_entries_paginates_over_1000_keys(bucket, s3_client):
    names = [f"{number:04}.csv" for number in range(1003)]
    s3_client.pipe({f"{bucket}/days/{name}": b"x" for name in names}, batch_size=8)
    assert [entry.name for entry in get_storage(bucket).list_entries(f"{bucket}/days")] == names


@pytest.mark.parametrize("megabytes", [3, 110], ids=["single_request", "multipart"])
def test_interrupted_upload_keeps_previous_object(bucket, s3_client, s3_port, monkeypatch, megabytes):
    path = f"{bucket}/lists.tsv"
    write_bytes(path, b"old")
    with run_relay(s3_port, max_sent_bytes=1 << 20) as relay_port:
        use_endpoint(monkeypatch, relay_port)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        with pytest.raises(OSError, match=r"lists\.tsv"), get_storage(path).open_atomic_writer(path) as file:
            file.write(bytes(megabytes << 20))
    use_endpoint(monkeypatch, s3_port)
    assert get_storage(bucket).listdir(bucket) == [path]
    assert read_bytes(path) == b"old"
    assert not s3_client.list_multipart_uploads(bucket.removeprefix("s3://"))


def test_classic_job_reads_bucket(bucket):
    write_bytes(f"{bucket}/texts/a.txt", b"to be or not to be\n")
    task = WordCount(paths=f"{bucket}/texts")
    build_task(task)
    with task.output().open() as lines:
        assert sorted(lines) == ["be\t2\n", "not\t1\n", "or\t1\n", "to\t2\n"]


def test_run_reports_invalid_credentials_without_printing_them(bucket):
    log_path = f"{bucket}/log.tsv"
    write_bytes(log_path, EXAMPLE_PATH.read_bytes())
    build_task(SaveToDB(purchases=log_path))
    result = run_grms("run", log_path, env={"AWS_SECRET_ACCESS_KEY": "hunter2"}, check=False)
    assert result.returncode == 1
    assert log_path in result.stderr
    assert "hunter2" not in result.stderr
    assert "Traceback" not in result.stderr
    assert read_table_rows() == EXAMPLE_ROWS


def test_build_finds_missing_output_bucket_before_step_1(bucket):
    with pytest.raises(StorageError, match=f"bucket {bucket}x does not exist"):
        build_task(SaveToFile(purchases=str(EXAMPLE_PATH), path=f"{bucket}x/out/lists.tsv"))
    assert not list(Path().rglob("UserBuyGoodsList*"))


def test_build_names_missing_bucket(bucket):
    with pytest.raises(InputError, match=f"{bucket}x/log.tsv does not exist"):
        build_task(SaveToDB(purchases=f"{bucket}x/log.tsv"))


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"workdir": "s3://shop/work"}, "workdir must be local or on HDFS"),
        ({"purchases": "s3://shop/log.tsv"}, "pip install s3fs"),
        ({"path": "s3://shop/lists.tsv"}, "pip install s3fs"),
        ({"purchases": "gs://shop/log.tsv"}, "Install fsspec and its package for gs://"),
        ({"purchases": "file:///log.tsv"}, "plain local path"),
        ({"purchases": "https://shop.invalid/log.tsv"}, "Download it first"),
    ],
)
def test_build_rejects_unsupported_url_with_hint(monkeypatch, settings, expected_message):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(SettingError, match=expected_message):
        build_task(SaveToFile(**{"purchases": str(EXAMPLE_PATH), "path": "lists.tsv"} | settings))
    assert not [path for path in Path().iterdir() if path.name.endswith(":")]
