"""Arithmetic that takes more than one primitive."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce

import numpy as np

from netkiln.ir import Dim, DType, Node, dims
from netkiln.ir.types import FLOAT32, INT64, is_float, is_half
from netkiln.ops import Constant, Gather, MatMul, Mean, build
from netkiln.ops.build import apply, cast, div, mul
from netkiln.ops.elementwise import Demote
from netkiln.ops.shapes import expect


def widened(x: Node) -> Node:
    """Narrow floats as float32, for steps whose intermediate values would overflow them."""
    return cast(x, FLOAT32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def narrowed(y: Node, dtype: DType) -> Node:
    """The result of such steps, in the type of its operator."""
    return (
        Demote(dtype)(y)
        if is_half(dtype) and is_float(y.dtype) and y.dtype != dtype
        else cast(y, dtype)
    )


def floating(x: Node) -> Node:
    return widened(x) if is_float(x.dtype) else cast(x, np.float64)


def broadcastable(*operands: Node) -> list[Node]:
    """An open size that is at most 1, like that of `x[:, 1:2]`, is 1 where it meets another.

    It may be 0 too, if the other then is: `x[:1]` meets `x` even if that is empty.
    """

    def stretched(x: Node, axis: int) -> Node:
        met = {y.shape[axis] for y in operands if y.rank >= -axis} - {1, x.shape[axis]}
        if len(met) == 1 and x.shape[axis] == dims.minimum(next(iter(met)), 1) != 1:
            return Gather(x.rank + axis)(x, build.broadcast(build.constant(0, INT64), met))
        return x

    def settled(dim: Dim, axis: int) -> Dim:
        if isinstance(dim, int) or not dims.at_most(dim, 1):
            return dim
        return dim if all(x.shape[axis] in (1, dim) for x in operands if x.rank >= -axis) else 1

    operands = tuple(reduce(stretched, range(-x.rank, 0), x) for x in operands)
    return [build.reshape(x, map(settled, x.shape, range(-x.rank, 0))) for x in operands]


def scaled(x: Node, factor: float) -> Node:
    if factor == 1:
        return x
    return mul(x, factor) if is_float(x.dtype) else cast(mul(floating(x), factor), x.dtype)


def power(x: Node, exponent: Node | float) -> Node:
    """In the element type of `x`. Small constant exponents need no `pow`."""
    if not isinstance(exponent, Node):
        exponent = build.constant(exponent, np.float64)
    op = exponent.op
    if isinstance(op, Constant) and op.value.size == 1 and exponent.rank <= x.rank:
        n = float(op.value.item())
        if n in (1, 2, 3, 4):
            square = mul(x, x)
            return (x, square, mul(square, x), mul(square, square))[int(n) - 1]
        if is_float(x.dtype) and n in (-1, -2):
            return power(div(1, x), -n)
    base = floating(x) if is_float(exponent.dtype) else x
    return narrowed(apply("pow", base, cast(exponent, base.dtype)), x.dtype)


def mean(x: Node, axes: Iterable[int]) -> Node:
    axes = tuple(sorted(build.axis_of(x, axis) for axis in axes))
    return Mean(axes)(x) if axes and is_float(x.dtype) else build.mean(x, axes)


def root_of_powers(x: Node, p: float, total: Callable[[Node], Node]) -> Node:
    """`total(|x| ** p) ** (1 / p)`. In float64, the powers neither overflow nor underflow."""
    expect(p > 0, "a norm's order must be positive", x)
    wide = cast(x, np.float64)
    summed = total(power(wide if p % 2 == 0 else apply("abs", wide), p))
    return narrowed(apply("sqrt", summed) if p == 2 else power(summed, 1 / p), x.dtype)


def lp_norm(x: Node, axes: Sequence[int], p: float) -> Node:
    return root_of_powers(x, p, lambda powers: build.reduce("add", powers, axes))


def log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    wide = floating(x)
    top = build.reduce("max", wide, axes)
    top = build.where(apply("lt", apply("abs", top), np.inf), top, 0)
    total = build.reduce("add", apply("exp", build.sub(wide, top)), axes)
    return narrowed(build.add(apply("log", total), top), x.dtype)


def matmul(a: Node, b: Node) -> Node:
    """NumPy's rule: a vector is a row on the left and a column on the right."""
    expect(a.rank > 0 and b.rank > 0, "a matrix product cannot take a scalar", a, b)
    rows = build.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    columns = build.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    y = MatMul()(rows, columns)
    *batch, m, n = y.shape
    return build.reshape(y, batch + [m] * (a.rank > 1) + [n] * (b.rank > 1))
