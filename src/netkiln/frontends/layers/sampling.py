"""Resizing, and reading channels-last images at positions that are data."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

import numpy as np

from netkiln.frontends.layers.arithmetic import floating
from netkiln.frontends.layers.rearranging import unsqueeze
from netkiln.ir import Dim, Node
from netkiln.ir.types import INT64, is_float
from netkiln.ops import Gather, build
from netkiln.ops.build import Operand, add, apply, cast, clip, mul, sub, where
from netkiln.ops.resize import Resize, neighbours, weighted


class Tap(NamedTuple):
    """One of the elements on an axis that make up a sample. `place` lies inside the axis."""

    place: Node
    weight: Node


def resize(x: Node, op: Resize) -> Node:
    """Integers have no composite: they are picked as they are, or interpolated as floats."""
    op = replace(op, axes=tuple(a for a in op.axes if a.whole_factor(x.shape[a.axis]) != 1))
    expanded = op.expand(x if op.mode == "nearest" else floating(x))  # It checks the attributes.
    if not op.axes:
        return x
    return op(x) if is_float(x.dtype) else cast(expanded, x.dtype)


def scaled_size(n: Dim, scale: float) -> Dim | None:
    """`n * scale`, rounded down. None if only float32 arithmetic on an open size can tell it."""
    if isinstance(n, int):
        return int(np.float32(n) * np.float32(scale))
    ratio = Fraction(scale)
    return n * ratio.numerator // ratio.denominator if ratio.denominator <= 1024 else None


def inside(at: Node, count: Dim) -> Node:
    return clip(cast(at, INT64), 0, count - 1)


def reflected(at: Node, low: Operand, span: Operand) -> Node:
    """`at`, mirrored at the ends of an interval until it lies inside."""
    span = build.like(span, at)
    phase = apply("mod", apply("abs", sub(at, low)), build.maximum(mul(span, 2), 1))
    return add(build.maximum(build.minimum(phase, sub(mul(span, 2), phase)), 0), low)


def zero_outside(place: Node, weight: Node, count: Dim) -> Tap:
    return Tap(
        inside(place, count), where(apply("eq", place, clip(place, 0, count - 1)), weight, 0)
    )


def taps(at: Node, count: Dim, mode: str, padding: str) -> list[Tap]:
    """Beyond the axis lie "zeros", its "border", or its mirror image: about the centres of its end
    elements for "reflection", and about their outer edges for "symmetric"."""

    def nearest(at: Node) -> list[tuple[Node, Node]]:
        return [(apply("round", at), build.broadcast(build.like(1, at), at.shape))]

    found = nearest(at) if mode == "nearest" else neighbours(at, mode)
    if padding == "zeros":
        return [zero_outside(place, weight, count) for place, weight in found]
    if padding != "border":
        low, span = (0.0, count - 1) if padding == "reflection" else (-0.5, count)
        if mode == "nearest":
            found = nearest(reflected(at, low, span))
        found = [(reflected(place, low, span), weight) for place, weight in found]
    return [Tap(inside(place, count), weight) for place, weight in found]


def terms(image: Node, batch: Node, axes: Sequence[Sequence[Tap]]) -> list[Node]:
    """Each weighted element of the samples, with the channels last. All indices broadcast."""
    result = []
    for taps in itertools.product(*axes):
        weight = unsqueeze(reduce(mul, (tap.weight for tap in taps)), [-1])
        result.append(weighted(Gather(0)(image, batch, *(tap.place for tap in taps)), weight))
    return result


def sample(image: Node, axes: Sequence[Sequence[Tap]]) -> Node:
    """`image` at the taps, whose first axis is its batch."""
    shape = (image.shape[0], *axes[0][0].place.shape[1:])
    return reduce(add, terms(image, build.positions(shape, 0), axes))
