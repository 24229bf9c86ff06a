"""Questions that several rules ask of a node."""

import numpy as np

from netkiln.ir import Array, Node, Shape
from netkiln.ops import Constant

#: An offset that is this many times smaller than the one before it is taken for a guard.
_GUARD_RATIO = 2.0**8


def value_of(node: Node) -> Array | None:
    return node.op.value if isinstance(node.op, Constant) else None


def is_all(node: Node, number: float | Array) -> bool:
    """Whether `node` is a constant whose every element is `number`."""
    value = value_of(node)
    if value is None or value.size == 0:
        return False
    return bool(value.flat[0] == number and (value == number).all())


def is_guard(offset: Array, before: Array) -> bool:
    """Whether `offset` is like the 1e-8 in `log((1 - x) + 1e-8)`, which `1 + 1e-8` would lose."""
    return bool(0 < np.abs(offset).max() * _GUARD_RATIO < np.abs(before).max())


def without_units(order: tuple[int, ...], shape: Shape) -> tuple[int, ...]:
    """`order` less the axes of size 1. Orders that agree in this lay out memory alike."""
    return tuple(axis for axis in order if shape[axis] != 1)
