"""The numerical contract: how far each element of a result may lie from the reference."""

import math
from typing import NamedTuple

import numpy as np

from netkiln.ir import Array
from netkiln.ir.types import is_float


class Distance(NamedTuple):
    """`error` is the worst element's, as a share of its own size plus the tensor's typical size.

    `detail` describes the element that is furthest past its allowance.
    """

    error: float
    ok: bool
    detail: str = ""


def typical_size(x: Array) -> float:
    """The median of the finite magnitudes that are not zero."""
    magnitudes = np.abs(x.astype(np.float64))
    counted = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
    return float(np.median(counted)) if counted.size else 0.0


def sizes(x: Array) -> Array:
    """What a tolerance is a share of: each element's own size plus the tensor's typical size."""
    return np.asarray(np.nan_to_num(np.abs(x.astype(np.float64)), posinf=0) + typical_size(x))


def compare(
    actual: Array, expected: Array, tolerance: float, margin: Array | float = 0.0
) -> Distance:
    """Judge each element by itself. A float may be off by `tolerance` of its `sizes`.

    Integers must be equal, and so must the places of NaN and of each infinity. `margin` is a
    further absolute allowance, for each element, where the model is ill-conditioned.
    """
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        found, wanted = (f"{x.dtype.name}{list(x.shape)}" for x in (actual, expected))
        return Distance(math.inf, False, f"is {found}, but should be {wanted}")
    got, want = actual.astype(np.float64), expected.astype(np.float64)
    unequal = (actual != expected) & ~(np.isnan(got) & np.isnan(want))
    if not unequal.any():
        return Distance(0.0, True)
    scale = sizes(expected)
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(abs(got - want), nan=np.inf, posinf=np.inf)
        if is_float(expected.dtype):
            allowed = np.maximum(tolerance * scale, margin)
        else:  # Large integers may be equal as floats.
            gaps, allowed = np.maximum(gaps, 1), np.asarray(margin)
        errors = np.where(unequal, gaps / scale, 0)
    wrong = unequal & (gaps > allowed)
    worst = np.where(wrong if wrong.any() else unequal, errors, -1).argmax()
    at = np.unravel_index(worst, expected.shape)
    detail = f"is {actual[at]!s} at {[int(i) for i in at]}, but should be {expected[at]!s}"
    return Distance(float(errors.max()), not wrong.any(), detail)
