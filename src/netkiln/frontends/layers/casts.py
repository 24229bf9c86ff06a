"""Conversions to the element types of 8 bits and fewer."""

import ml_dtypes
import numpy as np

from netkiln.frontends.layers.arithmetic import widened
from netkiln.ir import DType, Node, Range
from netkiln.ir.errors import ModelError
from netkiln.ir.types import FLOAT32, INT32, is_float, is_integer
from netkiln.ops import Bits, build
from netkiln.ops.build import apply, cast, clip, where

_POWER_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)
#: What to add to a float32's bits before its fraction is dropped.
_CARRIES = {"down": 0, "nearest": 1 << 22, "up": (1 << 23) - 1}


def convert(x: Node, dtype: DType, saturate: bool = True, rounding: str = "up") -> Node:
    """With `saturate`, a narrow float stops at its largest value. A narrow integer wraps other
    integers; for a float that it cannot hold, see `_floats_wrap`.

    `rounding` is for the type that holds only powers of two.
    """
    if dtype == x.dtype or dtype.itemsize > 1 or dtype.name in ("bool", "int8", "uint8"):
        return cast(x, dtype)
    if is_integer(dtype):
        whole, limits = cast(x, INT32), Range.of_type(dtype)
        fits = apply("eq", whole, clip(whole, limits.low, limits.high))
        wraps = not is_float(x.dtype) or _floats_wrap()
        return cast(whole if wraps else where(fits, whole, 0), dtype)
    x = widened(x) if is_float(x.dtype) else cast(x, FLOAT32)
    if dtype == _POWER_OF_TWO:
        return _power_of_two(cast(x, FLOAT32), saturate, rounding)
    largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
    return cast(clip(x, -largest, largest) if saturate else x, dtype)


def _floats_wrap() -> bool:
    """ONNX leaves this case undefined, and onnx's own results are those of the ml_dtypes in use,
    which wraps before 0.7 and gives 0 since."""
    with np.errstate(invalid="ignore"):
        return bool(np.array([17], FLOAT32).astype(ml_dtypes.uint4)[0])


def _power_of_two(x: Node, saturate: bool, rounding: str) -> Node:
    if rounding not in _CARRIES:
        raise ModelError(f"there is no rounding mode {rounding!r}")
    size, least, nan = apply("abs", x), 2.0**-127, 255
    code = apply("shr", build.add(Bits(INT32)(size), _CARRIES[rounding]), 23)
    code = where(apply("lt", size, least * (1.5 if rounding == "nearest" else 1)), 0, code)
    code = where(apply("eq", size, least), 0, code)
    code = build.minimum(code, nan - 1) if saturate else where(apply("lt", size, least), nan, code)
    return Bits(_POWER_OF_TWO)(cast(where(apply("eq", x, x), code, nan), np.uint8))
