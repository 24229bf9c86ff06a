"""The numerical contract: how far a result may lie from the reference."""

import math
from typing import NamedTuple

import numpy as np

from netkiln.ir import Array
from netkiln.ir.types import is_float


class Distance(NamedTuple):
    """The largest error as a share of the largest reference value, and where it is."""

    error: float
    ok: bool
    detail: str = ""


def compare(actual: Array, expected: Array, allowed: float) -> Distance:
    """Integers must be equal, and so must the places of NaN and of each infinity."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        found, wanted = (f"{x.dtype.name}{list(x.shape)}" for x in (actual, expected))
        return Distance(math.inf, False, f"is {found}, but should be {wanted}")
    got, want = actual.astype(np.float64), expected.astype(np.float64)
    unequal = (actual != expected) & ~(np.isnan(got) & np.isnan(want))
    if not unequal.any():
        return Distance(0.0, True)
    with np.errstate(all="ignore"):
        gaps = np.where(unequal, np.nan_to_num(abs(got - want), nan=np.inf, posinf=np.inf), -1)
        error = float(gaps.max() / np.max(abs(want), where=np.isfinite(want), initial=0))
    at = np.unravel_index(gaps.argmax(), gaps.shape)
    detail = f"is {actual[at]!s} at {[int(i) for i in at]}, but should be {expected[at]!s}"
    return Distance(error, is_float(expected.dtype) and error <= allowed, detail)
