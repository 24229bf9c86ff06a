"""Working on arrays that are too large to copy whole."""

import ml_dtypes
import numpy as np

from netkiln.ir.dims import ceil_div
from netkiln.ir.types import FLOAT32, Array, DType

BFLOAT16, FLOAT16 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)
#: The elements of a piece.
PIECE = 1 << 18


def rows_in_pieces(x: Array) -> list[Array]:
    """Views that make up `x` in C order."""
    x = np.atleast_1d(x)
    while x.ndim > 1 and len(x) == 1:
        x = x[0]
    return np.array_split(x, max(min(ceil_div(x.size, PIECE), len(x)), 1))


def pieces(x: Array) -> list[Array]:
    """Views that make up `x`, in the order that is quickest to read."""
    return rows_in_pieces(x.transpose(np.argsort(np.abs(x.strides))[::-1]))


def exact_type(x: Array, *kinds: DType) -> DType:
    """The first of `kinds` that holds every value exactly, or else float32."""

    def holds(kind: DType, piece: Array) -> bool:
        with np.errstate(all="ignore"):
            return np.array_equal(piece.astype(kind).astype(FLOAT32), piece.astype(FLOAT32))

    return next((kind for kind in kinds if all(holds(kind, y) for y in pieces(x))), FLOAT32)
