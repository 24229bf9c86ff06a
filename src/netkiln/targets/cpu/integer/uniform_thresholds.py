"""Thresholds that are evenly spaced, as after a batch norm and a ReLU, as one requantise.

Comparing with 15 thresholds takes 30 instructions, and a requantise takes four. It is used only
if it steps at exactly the same inputs in every channel.
"""

import numpy as np

from netkiln.ir import Array, Node
from netkiln.ir.types import INT64, is_integer
from netkiln.ops import Constant, Requantize, Threshold, build
from netkiln.targets.cpu.integer.scaling import is_safe

#: With sums below 2**29, these keep to the bits that a requantise has.
_MULTIPLIER_BITS = 22
_MAX_SHIFT = 32
_UNBOUNDED = 1 << 61


def as_requantize(node: Node) -> Node | None:
    op, (x, *constants) = node.op, node.inputs
    assert isinstance(op, Threshold)
    if op.levels.bipolar or not is_integer(x.dtype) or not is_safe(x.range):
        return None
    table, falling = (part.op.value for part in constants if isinstance(part.op, Constant))
    table = np.clip(table.astype(INT64), x.range.low, x.range.high + 1)
    # A falling channel rises with -x. `first` and `last` are the inputs on both sides of a step.
    first = np.where(falling, 1 - table[::-1], table)
    last, low = first - 1, np.where(falling, -x.range.high, x.range.low)
    reached, missed = first <= low + x.range.high - x.range.low, last >= low

    span = last[-1] - first[0]
    steepest = np.where(span > 0, op.steps / np.maximum(span, 1), op.steps + 1)
    shift = np.clip(_MULTIPLIER_BITS - np.frexp(steepest)[1], 0, _MAX_SHIFT).astype(INT64)
    heights = np.arange(1, op.steps + 1)[:, None] << shift

    def least_bias(multiplier: Array) -> Array:
        return np.asarray(np.where(reached, heights - multiplier * first, -_UNBOUNDED).max(0))

    def most_bias(multiplier: Array) -> Array:
        return np.asarray(np.where(missed, heights - multiplier * last - 1, _UNBOUNDED).min(0))

    def room(multiplier: Array) -> Array:
        return most_bias(multiplier) - least_bias(multiplier)

    # The room for a bias is concave in the multiplier, so its peak is found bit by bit.
    multiplier = np.zeros_like(shift)
    for bit in reversed(range(_MULTIPLIER_BITS)):
        trial = multiplier + (1 << bit)
        multiplier = np.where(room(trial) > room(trial - 1), trial, multiplier)
    multiplier *= (reached & missed).any(0)
    if (room(multiplier) < 0).any():
        return None
    bias = np.where(reached.any(0), least_bias(multiplier), most_bias(multiplier))
    signed = np.where(falling, -multiplier, multiplier)[None]
    same = Requantize(op.levels, op.dtype, op.levels.low, "down")
    return same(x, *map(build.constant, (signed, bias, shift)))
