"""The numerical contract: how far each element of a result may lie from the reference."""

import math
from typing import NamedTuple

import numpy as np

from netkiln.ir import Array
from netkiln.ir.types import is_float


class Distance(NamedTuple):
    """`error` is the worst element's, as a share of its own size plus the tensor's typical size.

    `detail` describes the worst element that fails.
    """

    error: float
    ok: bool
    detail: str = ""


def typical_size(x: Array) -> float:
    """The median of the finite magnitudes that are not zero."""
    counted = np.abs(x.astype(np.float64, copy=False))
    counted = counted[np.isfinite(counted) & (counted > 0)]
    return float(np.median(counted, overwrite_input=True)) if counted.size else 0.0


def sizes(x: Array) -> Array:
    """What a tolerance is a share of: each element's own size plus the tensor's typical size."""
    return np.asarray(np.nan_to_num(np.abs(x.astype(np.float64)), posinf=0) + typical_size(x))


def allowance(x: Array, tolerance: float) -> Array:
    """How far each element of a well-conditioned result may be from `x`."""
    return tolerance * is_float(x.dtype) * sizes(x)


def gaps(actual: Array, expected: Array) -> Array:
    """How far apart the elements are. It is infinite where only one is NaN or an infinity."""
    with np.errstate(all="ignore"):
        got, want = actual.astype(np.float64), expected.astype(np.float64)
        apart = np.nan_to_num(abs(got - want), nan=np.inf, posinf=np.inf)
        equal = (actual == expected) | (np.isnan(got) & np.isnan(want))
    # Integers that differ may be too large to differ as floats.
    return np.where(equal, 0, apart if is_float(expected.dtype) else np.maximum(apart, 1))


def compare(
    actual: Array, expected: Array, tolerance: float, margin: Array | float = 0.0
) -> Distance:
    """Judge each element by itself. A float may be off by `tolerance` of its `sizes`.

    Integers must be equal, and so must the places of NaN and of each infinity. Where a model is
    ill-conditioned, an element may instead be off by its `margin`.
    """
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        found, wanted = (f"{x.dtype.name}{list(x.shape)}" for x in (actual, expected))
        return Distance(math.inf, False, f"is {found}, but should be {wanted}")
    if not (apart := gaps(actual, expected)).any():
        return Distance(0.0, True)
    scale = sizes(expected)
    wrong = apart > np.maximum(tolerance * is_float(expected.dtype) * scale, margin)
    with np.errstate(all="ignore"):
        errors = np.where(apart > 0, apart / scale, 0)
    at = np.unravel_index(np.where(wrong | ~wrong.any(), errors, -1).argmax(), apart.shape)
    detail = f"is {actual[at]!s} at {[int(i) for i in at]}, but should be {expected[at]!s}"
    return Distance(float(errors.max()), not wrong.any(), detail)
