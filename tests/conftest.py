import os

import pytest
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],  # shrinking a whole run takes minutes
)
settings.load_profile("seeded")
os.environ["GRMS_TEST_SMALL_MEMORY"] = "1"  # a memory setting of a few KB partitions a test's small log

pytest.register_assert_rewrite("support")
pytest_plugins = ["support.databases", "support.hadoop", "support.object_store"]


@pytest.fixture(autouse=True)
def isolated_directory(tmp_path, monkeypatch):
    """Start every test in an empty directory, with no Luigi config."""
    from support.in_process import isolate_directory  # after pytest has registered `support` for rewriting

    isolate_directory(tmp_path, monkeypatch)
