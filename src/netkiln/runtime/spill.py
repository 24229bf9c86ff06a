"""Keeping a large model's constants out of memory, for all but the step that reads them.

A compilation has the weights as read, as rewritten and as packed, and a program keeps the first
for its checks. Each set moves to a nameless file in the cache, which is mapped in its place.
"""

import ctypes
import mmap
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
from numpy.lib.array_utils import byte_bounds

from netkiln.ir import Array, Graph
from netkiln.ir.arrays import SpillFile
from netkiln.ir.sources import Constant
from netkiln.runtime import cache

#: A constant moves if it has this many bytes, and all such together have the second number.
LARGE_CONSTANT, _LARGE_MODEL = 1 << 16, 32 << 20
_ALIGNMENT = 64

#: Without this call, glibc keeps the memory of freed arrays of up to 32 MB.
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)
#: By their `id`.
_maps = weakref.WeakValueDictionary[int, SpillFile]()


def spill(graph: Graph) -> None:
    """Its constants keep their values and strides, and those that share memory still do."""
    ops = {id(x.op): x.op for part in graph.nested() for x in part.nodes}.values()
    held = [op for op in ops if isinstance(op, Constant) and _takes_memory(op.value)]
    if sum(op.value.nbytes for op in held) >= _LARGE_MODEL:
        held.sort(key=lambda op: byte_bounds(op.value))
        with cache.errors_named(), tempfile.TemporaryFile(dir=cache.root()) as file:
            offsets = [*_write([op.value for op in held], file)]
            file.flush()
            mapped = SpillFile(file.fileno(), 0, access=mmap.ACCESS_READ)
        _maps[id(mapped)] = mapped
        for op, offset in zip(held, offsets, strict=True):
            op.move_to(np.ndarray(op.value.shape, op.value.dtype, mapped, offset, op.value.strides))
    release()


def release() -> None:
    """Gives back the memory of what has been read of the files, until it is read again."""
    for reference in _maps.valuerefs():
        if (mapped := reference()) is not None:
            mapped.release()
    if _maps and _TRIM:
        _TRIM(0)


def _takes_memory(x: Array) -> bool:
    return x.nbytes >= LARGE_CONSTANT and SpillFile.under(x) is None


def _write(arrays: Sequence[Array], file: IO[bytes]) -> Iterator[int]:
    """Writes the memory of arrays that are sorted by address, and gives where each starts."""
    end = 0
    for x in arrays:
        low, high = byte_bounds(x)
        if low >= end:
            file.write(bytes((low - file.tell()) % _ALIGNMENT))
            end = low
        if high > end:
            file.write((ctypes.c_char * (high - end)).from_address(end))
            end = high
        yield file.tell() - (end - x.ctypes.data)
