"""Resampling, one axis at a time. Positions and weights are nodes, so sizes may be open."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from netkiln.frontends import known
from netkiln.frontends.layers.activations import clip
from netkiln.frontends.layers.arithmetic import floating, narrowed, weighted
from netkiln.frontends.layers.rearranging import along, repeat
from netkiln.ir import Dim, Node, dims
from netkiln.ir.errors import ModelError
from netkiln.ir.types import FLOAT32, INT64
from netkiln.ops import Gather, Iota, build
from netkiln.ops.build import add, apply, cast, div, mul, sub, where

#: A position this near to a half is one that float32 has rounded, as ONNX Runtime also takes it.
_TIE = 1e-6


@dataclass(frozen=True)
class Target:
    """What becomes of one axis. `scale` is by default the ratio of the sizes."""

    axis: int
    count: Dim
    scale: float | None = None
    region: tuple[float, float] = (0, 1)


@dataclass(frozen=True)
class Sampling:
    """How to resample, in the terms of ONNX's Resize."""

    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    cubic_slope: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    outside: float = 0

    @property
    def repeats(self) -> bool:
        """Whether scaling by an integer just repeats each element."""
        if self.coordinates in ("asymmetric", "tf_half_pixel_for_nn"):
            return self.mode == "nearest" and self.rounding == "floor"
        centred = "half_pixel" in self.coordinates
        return self.mode == "nearest" and centred and self.rounding.startswith("round")


def resize(x: Node, targets: Sequence[Target], how: Sampling) -> Node:
    if how.mode not in ("nearest", "linear", "cubic"):
        raise ModelError(f"there is no resize mode {how.mode!r}")
    y = x if how.mode == "nearest" else floating(x)
    repeats: list[Dim] = [1] * x.rank
    beyond = []
    for target in targets:
        n = x.shape[target.axis]
        factor = target.count // n if n != 0 else 1
        whole = factor * n == target.count and target.scale in (None, factor)
        if whole and target.region == (0, 1) and (factor == 1 or how.repeats):
            repeats[target.axis] = factor
            continue
        at = _positions(n, target, how.coordinates)
        if how.mode == "nearest":
            y = _picked(y, target.axis, _rounded(at, how.rounding))
        else:
            y = _interpolated(y, target, at, how)
        if how.coordinates == "tf_crop_and_resize":
            outside = apply("or", apply("lt", at, 0), apply("lt", n - 1, at))
            beyond.append(along(x, target.axis, outside))
    for outside in beyond:
        y = where(outside, how.outside, y)
    return repeat(narrowed(y, x.dtype), tuple(repeats), each=True)


def _positions(n: Dim, target: Target, coordinates: str) -> Node:
    """Where each output element lies in the input."""
    i = cast(Iota(target.count)(), FLOAT32)
    old, new = build.like(n, i), build.like(target.count, i)
    scale = div(new, old) if target.scale is None else build.like(target.scale, i)
    centred = sub(div(add(i, 0.5), scale), 0.5)
    gaps, single = dims.maximum(target.count - 1, 1), apply("eq", new, 1)
    match coordinates:
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return add(centred, mul(div(old, 2), sub(1, div(new, mul(old, scale)))))
        case "pytorch_half_pixel":
            return where(single, 0, centred)
        case "asymmetric":
            return div(i, scale)
        case "tf_half_pixel_for_nn":
            return div(add(i, 0.5), scale)
        case "align_corners":
            return div(mul(i, n - 1), gaps)
        case "tf_crop_and_resize":
            start, end = (build.like(limit, i) for limit in target.region)
            spread = add(mul(start, n - 1), div(mul(mul(i, sub(end, start)), n - 1), gaps))
            return where(single, mul(mul(add(start, end), 0.5), n - 1), spread)
    raise ModelError(f"there is no coordinate transformation {coordinates!r}")


def _rounded(at: Node, rounding: str) -> Node:
    match rounding:
        case "floor" | "ceil":
            return apply(rounding, at)
        case "round_prefer_floor" | "round_prefer_ceil":
            below = apply("floor", at)
            past = sub(sub(at, below), 0.5)
            up = apply("lt", _TIE, past) if "floor" in rounding else apply("le", -_TIE, past)
            return add(below, cast(up, at.dtype))
    raise ModelError(f"there is no rounding mode {rounding!r}")


def _picked(x: Node, axis: int, at: Node) -> Node:
    return Gather(axis)(x, clip(cast(at, INT64), 0, x.shape[axis] - 1))


def _interpolated(x: Node, target: Target, at: Node, how: Sampling) -> Node:
    axis, n = target.axis, x.shape[target.axis]
    stretch = min(_fixed_scale(n, target), 1) if how.antialias else 1
    reach = math.ceil((1 if how.mode == "linear" else 2) / stretch)
    taps = [add(apply("floor", at), offset) for offset in range(1 - reach, reach + 1)]
    weights = [filter_weight(mul(apply("abs", sub(tap, at)), stretch), how) for tap in taps]
    if how.exclude_outside:
        inside = (apply("eq", tap, clip(tap, 0, n - 1)) for tap in taps)
        weights = [where(counts, w, 0) for counts, w in zip(inside, weights, strict=True)]
    if how.exclude_outside or how.antialias:
        total = reduce(add, weights)
        weights = [div(w, total) for w in weights]
    terms = (
        weighted(_picked(x, axis, tap), along(x, axis, cast(w, x.dtype)))
        for tap, w in zip(taps, weights, strict=True)
    )
    return reduce(add, terms)


def _fixed_scale(n: Dim, target: Target) -> float:
    if target.scale is not None:
        return target.scale
    if isinstance(n, int) and isinstance(target.count, int):
        return target.count / n
    raise known.needs(build.sizes([n, target.count]), "the scale of antialiasing must be fixed")


def filter_weight(distance: Node, how: Sampling) -> Node:
    """The triangle, or Keys's cubic."""
    if how.mode == "linear":
        return build.maximum(sub(1, distance), 0)
    a, d = how.cubic_slope, build.minimum(distance, 2)
    near = add(mul(mul(sub(mul(d, a + 2), a + 3), d), d), 1)
    far = mul(mul(sub(d, 1), a), mul(sub(d, 2), sub(d, 2)))
    return where(apply("le", d, 1), near, far)
