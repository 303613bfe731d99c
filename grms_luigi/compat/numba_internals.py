"""Private parts of numba: compiler options, the disk cache and code generation. setup.cfg pins its minor version.

numba's own cache stops the program when no directory is writable, and at every start once a file is corrupt. The cache
here survives read-only containers and crashes.
"""

import os
import pickle
import stat
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import caching, cgutils
from numba.extending import intrinsic

# Kernels never allocate, so they need no reference counts, which slow down every call and every compilation.
NO_REFERENCE_COUNTING = {"_nrt": False, "no_cfunc_wrapper": True}
NO_PYTHON_WRAPPER = {"no_cpython_wrapper": True}
_CACHE_LINE_BYTES = 64
_CHECKSUM_BYTES = 4


class _TemporaryDirectoryLocator(caching.InTreeCacheLocator):
    """The last fallback, for a read-only installation with no home directory."""

    def __init__(self, function: Callable[..., Any], source_path: str) -> None:
        super().__init__(function, source_path)
        self._source_path = source_path

    def _get_root(self) -> Path:
        user = os.getuid() if hasattr(os, "getuid") else "user"  # on Windows the temporary directory is per user
        return Path(tempfile.gettempdir(), f"grms-compiled-{user}")

    def get_cache_path(self) -> str:
        return str(self._get_root() / self.get_suitable_cache_subpath(self._source_path))

    def ensure_cache_path(self) -> None:
        root = self._get_root()
        root.mkdir(0o700, exist_ok=True)
        status = root.lstat()
        is_private_directory = status.st_mode & ~stat.S_ISGID == stat.S_IFDIR | 0o700
        if hasattr(os, "getuid") and not (is_private_directory and status.st_uid == os.getuid()):
            raise PermissionError(f"{root} is not private, and code that other users can write must not be run")
        super().ensure_cache_path()


class _CacheImplementation(caching.CompileResultCacheImpl):
    _locator_classes = [*caching.CacheImpl._locator_classes, _TemporaryDirectoryLocator]  # noqa: RUF012


class _ChecksummedCacheFile(caching.IndexDataCacheFile):
    """Treats a corrupt file as missing. Corrupt machine code would be executed, so it has a checksum."""

    def _load_index(self) -> dict[Any, str]:
        with suppress(Exception):  # a corrupt pickle can raise any exception
            return super()._load_index()
        return {}

    def _dump(self, value: Any) -> bytes:
        payload = super()._dump(value)
        return payload + zlib.crc32(payload).to_bytes(_CHECKSUM_BYTES)

    def _load_data(self, name: str) -> Any:
        content = Path(self._data_path(name)).read_bytes()
        payload, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
        if not payload or checksum != zlib.crc32(payload).to_bytes(_CHECKSUM_BYTES):
            return None
        return pickle.loads(payload)


class _KernelCache(caching.FunctionCache):
    _impl_class = _CacheImplementation

    def __init__(self, function: Callable[..., Any], on_miss: Callable[[], None]) -> None:
        super().__init__(function)
        self._on_miss = on_miss
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _ChecksummedCacheFile(self._cache_path, self._impl.filename_base, stamp)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Load without first importing the whole compiler, as numba does, which takes a fifth of a small run."""
        compiled = self._load_overload(sig, target_context)
        # Two processes that compile at once can leave an index entry that points to the code for other types.
        if compiled and compiled.signature.args == tuple(sig):
            return compiled
        self._on_miss()
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # such as a full disk; the next run is only slower
            self._save_overload(sig, data)


def enable_disk_cache(dispatcher: Any, on_miss: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # no directory is writable, so every run compiles
        dispatcher._cache = _KernelCache(dispatcher.py_func, on_miss)


def _define_prefetch(_: Any, array: Any, index: Any, line_count: Any) -> Any:
    """Start loading a constant number of cache lines from `array[index]`. As a hint, it may be out of bounds.

    Kernels jump between rows in an order that the processor cannot predict, and numba has no prefetch function.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        start = builder.gep(data, [context.cast(builder, arguments[1], index, types.int64)])
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *3 * [cgutils.int32_t]])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        flags = [cgutils.int32_t(flag) for flag in (0, 3, 1)]  # for reading, highest locality, data cache
        for line in range(line_count.literal_value):
            address = cgutils.pointer_add(builder, start, line * _CACHE_LINE_BYTES, cgutils.voidptr_t)
            builder.call(function, [address, *flags])
        return context.get_dummy_value()

    return types.void(array, index, line_count), generate_code


prefetch: Any = intrinsic(prefer_literal=True)(_define_prefetch)
