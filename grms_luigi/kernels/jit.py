"""The decorators that compile kernels."""

import logging
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

from grms_luigi.compat.numba_internals import NO_PYTHON_WRAPPER, NO_REFERENCE_COUNTING, enable_disk_cache

_JIT_OPTIONS: Any = {"nogil": True, "error_model": "numpy", **NO_REFERENCE_COUNTING}

# numba's cache detects a change to a kernel's own file, but not to a function inlined from another file.
_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_SOURCE_PATHS = sorted([*_PACKAGE_DIRECTORY.glob("kernels/*.py"), *_PACKAGE_DIRECTORY.glob("compat/numba_*.py")])
_SOURCE_CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCE_PATHS))


@cache
def _log_compilation_once() -> None:
    logging.getLogger("grms").warning("Compiling for this machine. Later runs skip this.")


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on first use for its argument types, cache it on disk, and run it without the GIL."""
    function.__qualname__ += f"_{_SOURCE_CHECKSUM:08x}"
    dispatcher = numba.njit(**_JIT_OPTIONS)(function)
    enable_disk_cache(dispatcher, on_miss=_log_compilation_once)
    return dispatcher


def compile_inline(function: Callable[..., Any]) -> Any:
    """Compile `function` into the kernels that call it. Python code cannot call it."""
    return numba.njit(forceinline=True, **_JIT_OPTIONS | NO_PYTHON_WRAPPER)(function)
