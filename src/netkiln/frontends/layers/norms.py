"""Normalisation layers."""

from collections.abc import Iterable

import numpy as np

from netkiln.frontends.layers.arithmetic import narrowed, power, widened
from netkiln.ir import Node, dims
from netkiln.ops import Normalize, Pool, Window, build
from netkiln.ops.build import add, apply, cast, div, mul, reshape, sub
from netkiln.ops.composites import deviation, mean_square
from netkiln.ops.shapes import expect


def per_channel(x: Node, values: Node) -> Node:
    """`values`, whose first axis is the channels, ready to broadcast against `x`."""
    expect(values.rank < x.rank, "the input needs a batch axis before its channels", x, values)
    return reshape(cast(values, x.dtype), values.shape + (1,) * (x.rank - 1 - values.rank))


def affine(x: Node, scale: Node, shift: Node) -> Node:
    return add(mul(x, per_channel(x, scale)), per_channel(x, shift))


def batch_norm(x: Node, gain: Node, bias: Node, mean: Node, variance: Node, epsilon: float) -> Node:
    """The mean comes off first, since it may cancel a large offset."""
    wide = widened(x)
    scale = div(cast(gain, wide.dtype), deviation(cast(variance, np.float64), epsilon, wide.dtype))
    return narrowed(affine(sub(wide, per_channel(wide, mean)), scale, bias), x.dtype)


def normalize(x: Node, axes: Iterable[int], epsilon: float) -> Node:
    return Normalize(tuple(sorted(build.axis_of(x, axis) for axis in axes)), epsilon)(x)


def group_normalize(x: Node, groups: int, epsilon: float) -> Node:
    expect(x.rank >= 2 and groups > 0, f"the channels cannot form {groups} groups", x)
    batch, channels, *space = x.shape
    grouped = reshape(x, (batch, groups, channels // groups * dims.product(space)))
    return reshape(normalize(grouped, [2], epsilon), x.shape)


def rms_normalize(x: Node, axes: Iterable[int], epsilon: float) -> Node:
    wide = widened(x)
    return narrowed(div(wide, deviation(mean_square(wide, axes), epsilon, wide.dtype)), x.dtype)


def local_response(x: Node, size: int, alpha: float, beta: float, bias: float, below: int) -> Node:
    """`x / (bias + alpha * mean of the squares in `size` neighbouring channels) ** beta`, of
    which `below` come before an element's own."""
    expect(x.rank >= 2 and size > 0, f"cannot normalise over {size} channels", x)
    rows = reshape(widened(x), (*x.shape[:2], dims.product(x.shape[2:])))
    window = Window((size,), (1,), (1,), (below,), (size - 1 - below,))
    squares = reshape(Pool("add", window)(mul(rows, rows)), x.shape)
    level = add(mul(squares, alpha / size), bias)
    root = apply("sqrt", level)
    divisor = mul(root, apply("sqrt", root)) if beta == 0.75 else power(level, beta)
    return narrowed(div(widened(x), divisor), x.dtype)
