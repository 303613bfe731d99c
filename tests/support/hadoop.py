"""The Hadoop cluster that `scripts/cluster exec pytest` provides."""

import os
import shutil
import uuid
from configparser import RawConfigParser

import pytest
from luigi.configuration import get_config

from grms_luigi.storage import get_storage
from support.requirements import require_dependency

HDFS_URL = os.environ.get("GRMS_TEST_HDFS")
CLUSTER_CONFIG_PATH = os.environ.get("LUIGI_CONFIG_PATH")  # read on import, since every test starts without it


def update_config(section, **keys):
    """Add keys to the config of a test that uses `cluster`, for this process and for subprocesses."""
    path = os.environ["LUIGI_CONFIG_PATH"]
    parser = RawConfigParser()
    parser.read(path)
    parser.read_dict({section: {key: str(value).replace("%", "%%") for key, value in keys.items()}})
    with open(path, "w") as file:
        parser.write(file)
    get_config().read(path)


@pytest.fixture
def cluster(isolated_directory, tmp_path_factory, monkeypatch):
    """Yield the URL of an empty HDFS directory. Luigi's config names the cluster, and `<URL>/work` as `workdir`."""
    require_dependency(HDFS_URL, "a cluster: scripts/cluster start, then scripts/cluster exec pytest")
    directory = f"{HDFS_URL}/tmp/grms-tests/{uuid.uuid4().hex}"
    config_path = tmp_path_factory.mktemp("cluster") / "luigi.cfg"
    shutil.copyfile(CLUSTER_CONFIG_PATH, config_path)
    monkeypatch.setenv("LUIGI_CONFIG_PATH", str(config_path))
    update_config("grms", workdir=f"{directory}/work")
    storage = get_storage(directory)
    storage.mkdir(directory)
    yield directory
    storage.remove(directory)
