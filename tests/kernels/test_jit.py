"""The disk cache of compiled kernels."""

import os
import sys
from pathlib import Path

import pytest

from support.commands import run_command

KERNEL_SCRIPT = """
import numpy as np
from grms_luigi.kernels.jit import compile_kernel

@compile_kernel
def get_first(values):
    return values[0]

print(get_first(np.ones(1, np.uint32)), get_first(np.ones(1, np.float32)))
"""


@pytest.fixture(autouse=True)
def write_kernel_script(isolated_directory):
    Path("first.py").write_text(KERNEL_SCRIPT)


def run_script(environment=None):
    """Run the script, check its result, and return its stderr."""
    process = run_command(sys.executable, "first.py", env=environment or {"NUMBA_CACHE_DIR": "cache"})
    assert process.stdout == "1 1.0\n"
    return process.stderr


def test_cache_recompiles_code_indexed_under_other_types():
    assert "Compiling" in run_script()
    assert "Compiling" not in run_script()
    integer_code, float_code = sorted(Path("cache").rglob("*.nbc"))
    float_code.write_bytes(integer_code.read_bytes())  # two processes that save at once can cause this
    assert "Compiling" in run_script()
    assert "Compiling" not in run_script()


def test_cache_replaces_corrupt_files():
    run_script()
    truncated_file, corrupt_file = sorted(Path("cache").rglob("*.nbc"))
    truncated_file.write_bytes(b"")
    code = corrupt_file.read_bytes()
    corrupt_file.write_bytes(code[:300] + bytes(600) + code[900:])
    assert "Compiling" in run_script()
    next(Path("cache").rglob("*.nbi")).write_bytes(b"")
    assert "Compiling" in run_script()
    assert "Compiling" not in run_script()


def test_cache_uses_private_temporary_directory_in_read_only_install(tmp_path):
    Path("__pycache__").touch()  # even root cannot create a directory here
    environment = {"HOME": os.devnull, "XDG_CACHE_HOME": os.devnull, "NUMBA_CACHE_DIR": "", "TMPDIR": str(tmp_path)}
    assert "Compiling" in run_script(environment)
    assert "Compiling" not in run_script(environment)

    cache_directory = next(tmp_path.glob("grms-compiled-*"))
    cache_directory.chmod(0o777)
    code_files = list(cache_directory.rglob("*.nbc"))
    assert code_files
    for code_file in code_files:
        code_file.unlink()
    run_script(environment)
    assert not list(cache_directory.rglob("*.nbc"))
