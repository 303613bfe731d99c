"""Blocks: the batches that jobs map and reduce, and their binary encoding.

The encoding is a length, a JSON header, and each array or frame at a multiple of 64 bytes. Nothing is pickled, and
arrays are read without a copy. The header holds the names of the block's module, class and fields, so a job whose
blocks are renamed must raise its `format_version`.
"""

import io
import json
import mmap
import struct
from collections.abc import Iterable
from dataclasses import dataclass, fields
from importlib import import_module
from typing import Any

import numpy as np
import polars as pl

from grms_luigi.kernels.csr import make_readonly

ALIGNMENT = 64
FRAME_FORMAT = "arrow"  # an array's format is its dtype
CELL_OVERHEAD_BYTES = 12  # on average: polars' size estimate omits each string's 16-byte view
_HEADER_LENGTH = struct.Struct(">I")

_block_classes: dict[str, type[Block]] = {}


def _get_class_name(block_class: type) -> str:
    return f"{block_class.__module__}:{block_class.__name__}"


def _find_mapping(value: object) -> mmap.mmap | None:
    """Return the memory map that backs `value`, if it is a mapped array."""
    while isinstance(value, np.ndarray):
        value = value.base
    if isinstance(value, memoryview) and isinstance(value.obj, mmap.mmap):
        return value.obj
    return None


@dataclass(frozen=True, eq=False)
class Block:
    """A subclass is a dataclass of flat NumPy arrays, polars frames and JSON values."""

    def __init_subclass__(cls) -> None:
        _block_classes[_get_class_name(cls)] = cls

    def __post_init__(self) -> None:
        for name, value in self._get_field_values().items():
            if isinstance(value, np.ndarray):
                object.__setattr__(self, name, make_readonly(value))

    def _get_field_values(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def get_mappings(self) -> set[mmap.mmap]:
        """Return the memory maps that back this block's arrays."""
        return set(filter(None, map(_find_mapping, self._get_field_values().values())))

    def get_resident_bytes(self) -> int:
        """Estimate the memory that keeping this block costs. Memory-mapped arrays cost none."""
        total_bytes = 0
        for value in self._get_field_values().values():
            if isinstance(value, np.ndarray) and not _find_mapping(value):
                total_bytes += value.nbytes
            elif isinstance(value, pl.DataFrame):
                total_bytes += int(value.estimated_size()) + CELL_OVERHEAD_BYTES * value.height * value.width
        return total_bytes


def release_mapped_pages(blocks: Iterable[Block]) -> None:
    """Evict the pages that back `blocks`. Otherwise every page ever read would stay resident."""
    mappings = {mapping for block in blocks for mapping in block.get_mappings()}
    if hasattr(mmap, "MADV_DONTNEED"):  # Windows has no madvise
        for mapping in mappings:
            mapping.madvise(mmap.MADV_DONTNEED)


def encode_block(block: Block) -> list[bytes | memoryview]:
    """Return the block's encoding as a list of buffers, so that large arrays are written without a copy."""
    json_values = {}
    buffer_descriptions = []
    buffers: list[bytes | memoryview] = []
    for name, value in block._get_field_values().items():
        if isinstance(value, np.ndarray):
            data_format = value.dtype.str
            data = np.ascontiguousarray(value).view(np.uint8).data
        elif isinstance(value, pl.DataFrame):
            stream = io.BytesIO()
            value.write_ipc(stream, compression="uncompressed")
            data_format = FRAME_FORMAT
            data = stream.getbuffer()
        else:
            json_values[name] = value
            continue
        buffer_descriptions.append((name, data_format, len(data)))
        buffers += [data, bytes(-len(data) % ALIGNMENT)]
    header = json.dumps([_get_class_name(type(block)), json_values, buffer_descriptions]).encode()
    header += b" " * (-(_HEADER_LENGTH.size + len(header)) % ALIGNMENT)
    return [_HEADER_LENGTH.pack(len(header)) + header, *buffers]


def decode_block(data: memoryview) -> Any:
    offset = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(data)[0]
    class_name, values, buffer_descriptions = json.loads(bytes(data[_HEADER_LENGTH.size : offset]))
    for name, data_format, size in buffer_descriptions:
        buffer = data[offset : offset + size]
        if data_format == FRAME_FORMAT:
            values[name] = pl.read_ipc(bytes(buffer))
        else:
            values[name] = np.require(np.frombuffer(buffer, data_format), requirements="A")  # Hadoop does not align
        offset += size + -size % ALIGNMENT
    if class_name not in _block_classes and class_name.startswith("grms_luigi."):
        import_module(class_name.partition(":")[0])
    return _block_classes[class_name](**values)
