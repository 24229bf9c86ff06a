"""Small constants that broadcast against a tensor, such as a scale for each channel."""

import numpy as np

from netkiln.ir import Array, Op, Shape, dims
from netkiln.ops import Reshape, Slice, Transpose
from netkiln.passes.orders import axis_groups


def aligned(value: Array, rank: int) -> Array:
    return np.reshape(value, (1,) * (rank - np.ndim(value)) + np.shape(value))


def compact(value: Array) -> Array:
    """`value` with size 1 on every axis along which it does not vary."""
    value = np.asarray(value)
    for axis, count in enumerate(value.shape):
        if count > 1 and (value == (first := value.take([0], axis))).all():
            value = first
    return value


def varying(rank: int, *values: Array) -> tuple[int, ...]:
    """The axes, of a tensor of `rank`, along which any of `values` varies."""
    shapes = [aligned(compact(value), rank).shape for value in values]
    return tuple(axis for axis in range(rank) if any(shape[axis] > 1 for shape in shapes))


def viewed(value: Array, shape: Shape, view: Op) -> Array | None:
    """What broadcasts against `view(x)` as `value` does against an `x` of `shape`.

    There is nothing if it would depend on an open size.
    """
    if value.size == 1:
        return value.reshape(())
    value = aligned(value, len(shape))
    match view:
        case Transpose(order):
            return value.transpose(order)
        case Reshape(result):
            return _reshaped(value, shape, result)
        case Slice(starts, steps, counts):
            for axis in varying(len(shape), value):
                if not dims.is_static(cut := (starts[axis], counts[axis])):
                    return None
                start, count = dims.static(cut)
                value = value.take(start + steps[axis] * np.arange(count), axis)
            return compact(value)
    return value


def _reshaped(value: Array, old: Shape, new: Shape) -> Array | None:
    before, after = list(value.shape), [1] * len(new)
    for sources, results in axis_groups(old, new):
        if any(value.shape[axis] > 1 for axis in sources):
            for axes, whole, sizes in ((sources, old, before), (results, new, after)):
                for axis in axes:
                    if not isinstance(count := whole[axis], int):
                        return None
                    sizes[axis] = count
    return compact(np.broadcast_to(value, before).reshape(after))
