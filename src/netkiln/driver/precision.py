"""The relative error that the numerical contract allows a build, by its precision."""

from collections.abc import Iterable
from typing import Any

from netkiln.ir import DType
from netkiln.ir.types import is_float

FULL_PRECISION = 1e-4
HALF_PRECISION = 2e-2


def tolerance(dtypes: Iterable[DType], precision: Any) -> float:
    """What a model that computes in `dtypes` is allowed, at a target's `precision` option."""
    narrow = any(is_float(dtype) and dtype.itemsize < 4 for dtype in dtypes)
    return HALF_PRECISION if narrow or precision not in (None, "f32") else FULL_PRECISION
