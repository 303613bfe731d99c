"""A temporary SeaweedFS, which is a real S3 server. The fixture `bucket` returns the URL of an empty bucket."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.requirements import require_dependency

ACCESS_KEY = "grms-test"
SECRET_KEY = "not-a-real-secret"
STARTUP_TIMEOUT_SECONDS = 120
PORT_OPTIONS = [
    f"{service}.port{suffix}" for service in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")
]


def _clear_client_cache():
    if s3fs := sys.modules.get("s3fs"):
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture(autouse=True)
def isolated_aws_environment(monkeypatch):
    """Keep every test from finding the developer's credentials, or requesting some from a metadata service."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    _clear_client_cache()


def create_s3_client(endpoint):
    from s3fs import S3FileSystem

    return S3FileSystem(key=ACCESS_KEY, secret=SECRET_KEY, endpoint_url=endpoint, use_listings_cache=False)


def _find_free_ports():
    with ExitStack() as stack:
        sockets = {option: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for option in PORT_OPTIONS}
        return {option: listener.getsockname()[1] for option, listener in sockets.items()}


def _wait_until_listening(server, port, log_path):
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while True:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        assert server.poll() is None, log_path.read_text()
        assert time.monotonic() < deadline, log_path.read_text()
        time.sleep(0.1)


@pytest.fixture(scope="session")
def s3_port():
    executable = shutil.which(os.environ.get("GRMS_TEST_WEED", "weed"))
    is_available = executable and find_spec("s3fs")
    require_dependency(is_available, "the extra s3, and SeaweedFS (the path of weed in GRMS_TEST_WEED)")
    ports = _find_free_ports()
    with tempfile.TemporaryDirectory(prefix="grms-") as directory:
        credentials = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
        identity = {"name": "test", "credentials": [credentials], "actions": ["Admin"]}
        Path(directory, "users.json").write_text(json.dumps({"identities": [identity]}))
        options = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", f"-dir={directory}"]
        options += ["-s3", "-s3.config=users.json", "-s3.port.iceberg=0", "-master.raftHashicorp"]
        options += ["-master.volumeSizeLimitMB=100", "-volume.max=1000", "-volume.minFreeSpace=100MiB"]
        options += [f"-{service}.localSocket={directory}/{service}.sock" for service in ("filer", "s3")]
        options += [f"-{option}={port}" for option, port in ports.items()]
        log_path = Path(directory, "log")
        with log_path.open("wb") as log:
            server = subprocess.Popen([executable, "server", *options], cwd=directory, stdout=log, stderr=log, env={})
        try:
            _wait_until_listening(server, ports["s3.port"], log_path)
            yield ports["s3.port"]
        finally:
            server.kill()
            server.wait()


def use_endpoint(monkeypatch, port):
    """Point this process and its subprocesses at the S3 server on `port`."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    _clear_client_cache()


@pytest.fixture
def bucket(isolated_aws_environment, s3_port, monkeypatch):
    use_endpoint(monkeypatch, s3_port)
    name = f"shop-{uuid.uuid4().hex[:8]}"
    create_s3_client(os.environ["AWS_ENDPOINT_URL"]).mkdir(name)
    return f"s3://{name}"
