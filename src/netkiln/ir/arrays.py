"""Working on arrays that are too large to copy whole."""

import mmap
import weakref
from typing import Any

import ml_dtypes
import numpy as np

from netkiln.ir.dims import ceil_div
from netkiln.ir.types import FLOAT32, Array, DType

BFLOAT16, FLOAT16 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)
#: The elements of a piece.
PIECE = 1 << 18
#: The read-only maps of the files that large models' constants are spilled to, by their `id`.
SPILL_FILES = weakref.WeakValueDictionary[int, mmap.mmap]()


def is_spilled(x: Array) -> bool:
    owner: Any = x
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return id(owner) in SPILL_FILES


def release(*next_read: Array) -> None:
    """Gives back the memory of what has been read of those files, until it is read again.

    It does nothing if the array that is read next lies elsewhere.
    """
    for reference in SPILL_FILES.valuerefs() if all(map(is_spilled, next_read)) else ():
        if (mapped := reference()) is not None:
            mapped.madvise(mmap.MADV_DONTNEED)


def memory_order(x: Array) -> list[int]:
    """The axes of `x`, from the longest stride to the shortest, and then those of size 1."""
    return sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]) * (x.shape[axis] > 1))


def slices(x: Array, axis: int, least: int = 1) -> list[tuple[slice, ...]]:
    """The indices of pieces of `x`, each of which has at least `least` places along `axis`."""
    if x.ndim == 0:
        return [()]
    whole, count = (slice(None),) * x.ndim, x.shape[axis]
    step = max(PIECE * count // max(x.size, 1), least)
    parts = (slice(start, start + step) for start in range(0, max(count, 1), step))
    return [(*whole[:axis], part, *whole[axis:][1:]) for part in parts]


def rows_in_pieces(x: Array) -> list[Array]:
    """Views that make up `x` in C order."""
    x = np.atleast_1d(x)
    while x.ndim > 1 and len(x) == 1:
        x = x[0]
    return np.array_split(x, max(min(ceil_div(x.size, PIECE), len(x)), 1))


def pieces(x: Array) -> list[Array]:
    """Views that make up `x`, in the order that is quickest to read."""
    return rows_in_pieces(x.transpose(memory_order(x)))


def exact_type(x: Array, *kinds: DType) -> DType:
    """The first of `kinds` that holds every value exactly, or else float32."""

    def holds(kind: DType, piece: Array) -> bool:
        with np.errstate(all="ignore"):
            return np.array_equal(piece.astype(kind).astype(FLOAT32), piece.astype(FLOAT32))

    return next((kind for kind in kinds if all(holds(kind, y) for y in pieces(x))), FLOAT32)
