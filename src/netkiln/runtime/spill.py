"""Keeping a large model's constants out of memory, for all but the step that reads them.

A compilation has the weights as read, as rewritten and as packed, and a program keeps the first
for its checks. Each set moves to a nameless file in the cache, which is mapped in its place.
"""

import ctypes
import mmap
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import IO

import numpy as np
from numpy.lib.array_utils import byte_bounds

from netkiln.ir import Array, Graph, arrays
from netkiln.ir.dims import ceil_div
from netkiln.ir.sources import Constant
from netkiln.runtime import cache

#: A constant moves if it has this many bytes, and all such together have the second number.
LARGE_CONSTANT, _LARGE_MODEL = 1 << 16, 32 << 20
_ALIGNMENT = 64

#: Without this call, glibc keeps the memory of freed arrays of up to 32 MB.
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)
_folds: ContextVar["Spiller | None"] = ContextVar("folds", default=None)


def spill(graph: Graph) -> None:
    """Its constants keep their values and strides, and those that share memory still do."""
    if held := [op for op in _large_constants(graph) if _takes_memory(op.value)]:
        held.sort(key=lambda op: byte_bounds(op.value))
        with cache.errors_named(), tempfile.TemporaryFile(dir=cache.root()) as file:
            offsets = [*_write([op.value for op in held], file)]
            file.flush()
            mapped = _map(file)
        for op, offset in zip(held, offsets, strict=True):
            op.move_to(np.ndarray(op.value.shape, op.value.dtype, mapped, offset, op.value.strides))
    release()


class Spiller:
    """Spills arrays as they come, once they show their model to be large."""

    def __init__(self, seen: int = 0) -> None:
        self._seen, self._room = seen, 0

    def __call__(self, x: Array) -> Array:
        self._seen += x.nbytes
        if x.nbytes < LARGE_CONSTANT or self._seen < _LARGE_MODEL:
            return x
        with cache.errors_named():
            if x.nbytes > self._room:
                self._start_file()
            offset = len(self._mapped) - self._room
            self._file.seek(offset)
            self._file.write(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data)
            self._file.flush()
        self._room -= ceil_div(x.nbytes, _ALIGNMENT) * _ALIGNMENT
        arrays.release()
        return np.ndarray(x.shape, x.dtype, self._mapped, offset)

    def _start_file(self) -> None:
        """Each map costs a descriptor, so the files double. What is not written takes no room."""
        self._file = tempfile.TemporaryFile(dir=cache.root())  # noqa: SIM115
        weakref.finalize(self, _close, self._file)
        self._file.truncate(self._seen)
        self._mapped, self._room = _map(self._file), self._seen


@contextmanager
def folding(graph: Graph | None = None) -> Iterator[None]:
    """Spills what is `folded` of a large graph, since a rewrite holds every result to its end.

    With no graph yet, it starts once there has been enough.
    """
    is_large = graph is not None and bool(_large_constants(graph))
    token = _folds.set(Spiller(_LARGE_MODEL * is_large) if is_large or graph is None else None)
    try:
        yield
    finally:
        _folds.reset(token)


def folded(x: Array) -> Array:
    spiller = _folds.get()
    return spiller(x) if spiller and _takes_memory(x) and x.flags.c_contiguous else x


def release() -> None:
    """Gives back the memory of what has been read of the files, and of arrays that were freed."""
    arrays.release()
    if arrays.SPILL_FILES and _TRIM:
        _TRIM(0)


def _large_constants(graph: Graph) -> list[Constant]:
    """A small model has none."""
    ops = {id(x.op): x.op for part in graph.nested() for x in part.nodes}.values()
    found = [op for op in ops if isinstance(op, Constant) and op.value.nbytes >= LARGE_CONSTANT]
    return found if sum(op.value.nbytes for op in found) >= _LARGE_MODEL else []


def _map(file: IO[bytes]) -> mmap.mmap:
    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    arrays.SPILL_FILES[id(mapped)] = mapped
    return mapped


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # A write that failed has been reported, and fails again here.
        file.close()


def _takes_memory(x: Array) -> bool:
    return x.nbytes >= LARGE_CONSTANT and not arrays.is_spilled(x)


def _write(values: Sequence[Array], file: IO[bytes]) -> Iterator[int]:
    """Writes the memory of arrays that are sorted by address, and gives where each starts."""
    end = 0
    for x in values:
        low, high = byte_bounds(x)
        if low >= end:
            file.write(bytes((low - file.tell()) % _ALIGNMENT))
            end = low
        if high > end:
            file.write((ctypes.c_char * (high - end)).from_address(end))
            end = high
        yield file.tell() - (end - x.ctypes.data)
