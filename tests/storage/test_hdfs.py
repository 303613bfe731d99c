"""Behaviour specific to HDFS. `test_storage_contract.py` has what it shares with the local disk."""

import errno
import multiprocessing
import os
import random
import socket
import subprocess
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from luigi.configuration import get_config

from grms_luigi import UserBuyGoodsList
from grms_luigi.errors import InputError
from grms_luigi.mapreduce.build import build_task
from grms_luigi.storage import get_storage
from grms_luigi.storage.hdfs.cluster_config import read_site_properties
from support.hadoop import update_config
from support.relay import run_relay
from support.storage import read_bytes, write_bytes

DATA = random.Random(2).randbytes(2_500_000)


@pytest.fixture
def closed_port():
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield reserved_socket.getsockname()[1]


@pytest.fixture
def set_site_properties(tmp_path, monkeypatch):
    def write_site_file(properties):
        elements = (
            f"<property><name>{name}</name><value>{value}</value></property>" for name, value in properties.items()
        )
        (tmp_path / "core-site.xml").write_text(f"<configuration>{''.join(elements)}</configuration>")
        monkeypatch.setenv("HADOOP_CONF_DIR", str(tmp_path))

    return write_site_file


def replace_authority(url, authority):
    return f"hdfs://{authority}{urlsplit(url).path}"


def list_blocks(path):
    from grms_luigi.storage.hdfs.namenode import call_namenode

    return call_namenode(path, "getBlockLocations", offset=0, length=len(DATA)).response.locations.blocks


@pytest.mark.parametrize("checksum_type", ["CRC32", "CRC32C"])
def test_reader_crosses_block_boundaries(cluster, checksum_type):
    path = f"{cluster}/file"
    options = [f"-Ddfs.checksum.type={checksum_type}", "-Ddfs.blocksize=1048576", "-Ddfs.bytes-per-checksum=4096"]
    subprocess.run(["hadoop", "fs", *options, "-put", "-", path], input=DATA, check=True)
    assert len(list_blocks(path)) == 3
    for offset in (0, 513, 1048575, 1048576, 2_400_001):
        assert read_bytes(path, offset) == DATA[offset:]


def test_read_blocks_fails_over_to_next_replica(cluster, closed_port):
    from grms_luigi.storage.hdfs.datanode import read_blocks

    path = f"{cluster}/file"
    write_bytes(path, DATA)
    [block] = list_blocks(path)
    block.locs.add().CopyFrom(block.locs[0])
    block.locs[0].id.xferPort = closed_port
    assert b"".join(read_blocks(path, [block], offset=7, use_hostnames=False)) == DATA[7:]


def test_reader_rejects_corrupt_replica(cluster):
    path = f"{cluster}/file"
    write_bytes(path, DATA)
    block_id = list_blocks(path)[0].b.blockId
    [replica_path] = Path(os.environ["HADOOP_HOME"]).parent.glob(f"data/dfs/data/**/blk_{block_id}")
    with replica_path.open("r+b") as file:
        file.seek(2_000_000)
        file.write(b"bad")
    with pytest.raises(OSError, match="fails the checksum"):
        read_bytes(path)


def test_list_entries_paginates_long_listing(cluster):
    names = [f"{number:04}" for number in range(1003)]  # the NameNode returns 1,000 entries a call
    storage = get_storage(cluster)
    for name in names:
        storage.mkdir(f"{cluster}/{name}")
    assert [entry.name for entry in storage.list_entries(cluster)] == names


def test_channel_reassembles_fragmented_response(cluster):
    storage = get_storage(cluster)
    for number in range(100):
        storage.mkdir(f"{cluster}/{number}")
    with run_relay(urlsplit(cluster).port, reply_bytes=10) as relay_port:
        assert len(storage.list_entries(replace_authority(cluster, f"127.0.0.1:{relay_port}"))) == 100


@pytest.mark.parametrize("client", ["snakebite", "hadoopcli"])
def test_build_rejects_input_open_for_writing(cluster, client):
    path = f"{cluster}/log.tsv"
    storage = get_storage(path)
    with storage.open_writer(path) as file:
        file.write(b"1\ta\t1\n" * 200_000)
        file.flush()
        while not storage.exists(path):
            time.sleep(0.05)
        update_config("hdfs", client=client)
        with pytest.raises(InputError, match=r"log\.tsv.*still being written"):
            build_task(UserBuyGoodsList(purchases=path))
        with pytest.raises(OSError, match="still being written"):
            storage.open_reader(path)
    get_storage(path).check_closed(path)


def test_namenode_resolves_from_luigi_then_hadoop_config(cluster, set_site_properties):
    write_bytes(f"{cluster}/file", b"data")
    directory = replace_authority(cluster, "")
    site_properties = read_site_properties()
    set_site_properties({})
    assert read_bytes(f"{directory}/file") == b"data"
    get_config().remove_section("hdfs")
    with pytest.raises(OSError, match="names no NameNode"):
        read_bytes(f"{directory}/file")
    set_site_properties(site_properties)
    assert get_storage(directory).listdir(directory) == [f"{directory}/file"]


def test_nameservice_skips_dead_namenode(cluster, set_site_properties, closed_port):
    set_site_properties(
        {
            "dfs.ha.namenodes.shop": "dead, alive",
            "dfs.namenode.rpc-address.shop.dead": f"127.0.0.1:{closed_port}",
            "dfs.namenode.rpc-address.shop.alive": urlsplit(cluster).netloc,
            "dfs.namenode.http-address.shop.alive": read_site_properties()["dfs.namenode.http-address"],
        }
    )
    update_config("hadoop", command="no-jvm-may-start")
    path = replace_authority(f"{cluster}/file", "shop")
    write_bytes(path, b"data")
    assert read_bytes(path) == b"data"
    assert read_bytes(f"{cluster}/file") == b"data"


def test_read_json_raises_for_dead_namenode(closed_port):
    path = f"hdfs://127.0.0.1:{closed_port}/file"
    with pytest.raises(OSError, match=f"NameNode at 127.0.0.1:{closed_port} does not answer"):
        get_storage(path).read_json(path)


def test_writer_uses_command_without_webhdfs(cluster, set_site_properties):
    set_site_properties({"fs.defaultFS": f"hdfs://{urlsplit(cluster).netloc}"})
    write_bytes(f"{cluster}/file", DATA)
    assert read_bytes(f"{cluster}/file") == DATA


def test_client_applies_hadoop_umask_and_user(cluster, set_site_properties, monkeypatch):
    set_site_properties(read_site_properties() | {"fs.permissions.umask-mode": "077"})
    write_bytes(f"{cluster}/file", b"private")
    with monkeypatch.context() as patch:
        patch.setenv("HADOOP_USER_NAME", "guest")
        with pytest.raises(PermissionError):
            read_bytes(f"{cluster}/file")


def test_writer_reports_exceeded_quota(cluster):
    subprocess.run(["hdfs", "dfsadmin", "-setSpaceQuota", "1m", cluster], check=True)
    with pytest.raises(OSError, match="quota") as raised:
        write_bytes(f"{cluster}/file", DATA * 10)
    assert raised.value.errno == errno.EDQUOT


def test_reader_works_after_fork(cluster):
    path = f"{cluster}/file"
    write_bytes(path, b"data")
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(read_bytes, [path] * 8) == [read_bytes(path)] * 8


def test_lock_reports_claim_of_another_host(cluster):
    storage = get_storage(cluster)
    lock_path = f"{cluster}/lock"
    claim_path = f"{lock_path}/42@elsewhere-1700000000-{'0' * 32}"
    storage.mkdir(claim_path)
    with pytest.raises(OSError, match="held by process 42 on elsewhere") as raised, storage.acquire_lock(lock_path):
        pass
    assert str(raised.value).endswith(f"hadoop fs -rm -r {claim_path}")
    assert storage.listdir(lock_path) == [claim_path]


def test_lock_removes_stale_claim_with_reused_pid(cluster):
    storage = get_storage(cluster)
    claim_path = f"{cluster}/lock/{os.getpid()}@{socket.gethostname()}-1700000000-{'0' * 32}"
    storage.mkdir(claim_path)
    with storage.acquire_lock(f"{cluster}/lock"):
        assert not storage.exists(claim_path)
