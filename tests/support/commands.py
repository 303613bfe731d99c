"""Run the installed commands in subprocesses, as a user would."""

import os
import subprocess
import sys
from pathlib import Path


def run_command(program, *arguments, check=True, env=None, **options):
    """Run `program` in the current directory, with this environment's scripts first on PATH."""
    scripts_directory = Path(sys.executable).parent
    environment = {**os.environ, "PATH": f"{scripts_directory}{os.pathsep}{os.environ['PATH']}", **(env or {})}
    process = subprocess.run(
        [program, *map(str, arguments)], capture_output=True, text=True, env=environment, **options
    )
    assert not check or process.returncode == 0, process.stderr
    return process


def run_grms(*arguments, **options):
    return run_command("grms", *arguments, **options)


def run_luigi(task_name, *arguments, **options):
    return run_command("luigi", "--module", "grms_luigi", task_name, *arguments, **options)
