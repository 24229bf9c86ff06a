"""Denormal weights, by which many processors multiply a hundred times slower.

A kernel gets a further operand: such weights times a power of two, which makes them normal and
changes no digit. It scales its sums back. If one overflowed, it starts again on the real weights.
"""

from collections.abc import Callable, Sequence

import numpy as np

from netkiln.ir import Array, Node, Shared
from netkiln.ir.types import FLOAT32
from netkiln.ops import Constant, Conv, Map, MatMul, build
from netkiln.targets.cpu.writer import KernelWriter

#: It lifts the least denormal far enough for its products to be normal too.
SCALE = 2.0**48
#: Weights that are larger would overflow, once scaled and added up.
_LARGEST = 2.0**16


def need_scaling(w: Array) -> bool:
    if w.dtype != FLOAT32:
        return False
    tiny = np.abs(w) < np.finfo(FLOAT32).smallest_normal
    return bool(w[tiny].any() and np.abs(w).max() < _LARGEST)


def scaled_operand(node: Node) -> int | None:
    """The number of the operand that is a constant with denormals, if there is one."""
    constants = ((i, x.op) for i, x in enumerate(node.inputs) if isinstance(x.op, Constant))
    return next((i for i, op in constants if need_scaling(op.value)), None)


def with_scaled(operands: Sequence[Node], number: int | None) -> Sequence[Node]:
    return operands if number is None else [*operands, build.mul(operands[number], SCALE)]


def multiply(
    out: KernelWriter,
    operands: Sequence[Node],
    number: int | None,
    write: Callable[[Sequence[Node]], None],
    count: str | int,
) -> None:
    """Has `write` fill the `count` floats of `sums`, given what `with_scaled` gave."""
    if number is None:
        return write(operands)
    *exact, scaled = operands
    write([*exact[:number], scaled, *exact[number + 1 :]])
    with out.block(f"if (!nk_unscale(sums, {count}, {(1 / SCALE).hex()}))"):
        return write(exact)


def in_float64(node: Node, shared: Shared) -> Node | None:
    """What no kernel took multiplies in float64, where these weights are normal."""
    multiplies = isinstance(node.op, Conv | MatMul) or node.op == Map("mul")
    if not multiplies or scaled_operand(node) is None:
        return None
    return build.cast(node.op(*(build.cast(x, np.float64) for x in node.inputs)), FLOAT32)
