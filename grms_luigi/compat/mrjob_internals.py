"""The parts of mrjob that GRMS needs and that have no public name. setup.cfg bounds its version for that reason."""

from pathlib import Path
from typing import Any


def get_uploaded_path(runner: Any, path: str) -> str:
    """Return the path that tasks see. The Hadoop runner uploads files to one directory, and renames duplicates."""
    return runner._upload_mgr.add(path) if runner._upload_mgr else path


def add_to_distributed_cache(runner: Any, name: str, text: str) -> None:
    """Add a file to an existing runner. mrjob reads `FILES` earlier, before the runner has named the inputs."""
    path = Path(runner._get_local_tmp_dir(), name)
    path.write_text(text, "utf-8")
    runner._working_dir_mgr.add("file", str(path), name)


def get_task_arguments(job: Any) -> list[str | dict[str, str]]:
    """Return the arguments that `job` passes to its tasks. A file argument is a dict with `path` and `name`."""
    return job._non_option_kwargs()["extra_args"]
