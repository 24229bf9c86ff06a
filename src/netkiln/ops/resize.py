"""Resampling, one axis at a time. Positions and weights are nodes, so sizes may be open."""

import math
from dataclasses import dataclass
from functools import reduce

from netkiln.ir import Dim, Node, TensorType, dims
from netkiln.ir.errors import ModelError
from netkiln.ir.types import FLOAT32, INT64
from netkiln.ops import build
from netkiln.ops.build import add, along, apply, cast, clip, div, mul, sub, where
from netkiln.ops.composites import RoundedOnce
from netkiln.ops.indexing import Gather
from netkiln.ops.sources import Iota

#: A position this near to a half is one that float32 has rounded, as ONNX Runtime also takes it.
_TIE = 1e-6


@dataclass(frozen=True)
class ResizedAxis:
    """What becomes of one axis. `scale` is by default the ratio of the sizes."""

    axis: int
    count: Dim
    scale: float | None = None
    region: tuple[float, float] = (0, 1)

    def whole_factor(self, n: Dim) -> Dim | None:
        """The integer by which an axis of size `n` grows, if all of it is scaled by one."""
        factor = self.count // n if n != 0 else 1
        fits = factor * n == self.count and self.scale in (None, factor) and self.region == (0, 1)
        return factor if fits else None


@dataclass(frozen=True)
class Resize(RoundedOnce):
    """Of floats, with the attributes of ONNX's Resize. Antialiasing needs each axis's `scale`."""

    axes: tuple[ResizedAxis, ...]
    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    cubic_slope: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    outside: float = 0

    def infer(self, *inputs: Node) -> TensorType:
        (x,), counts = inputs, {target.axis: target.count for target in self.axes}
        return x.type.with_shape(tuple(counts.get(i, n) for i, n in enumerate(x.shape)))

    def expand(self, *inputs: Node) -> Node:
        y = x = inputs[0]
        repeats: list[Dim] = [1] * x.rank
        beyond = []
        for target in sorted(self.axes, key=lambda target: _turn(target, x)):
            n = x.shape[target.axis]
            if (factor := target.whole_factor(n)) is not None and (factor == 1 or self._repeats):
                repeats[target.axis] = factor
                continue
            at = _positions(n, target, self.coordinates)
            if self.mode == "nearest":
                y = _picked(y, target.axis, _rounded(at, self.rounding))
            else:
                y = self._interpolated(y, target, at)
            if self.coordinates == "tf_crop_and_resize":
                outside = apply("or", apply("lt", at, 0), apply("lt", n - 1, at))
                beyond.append(along(x, target.axis, outside))
        for outside in beyond:
            y = where(outside, self.outside, y)
        return build.repeat(y, tuple(repeats), each=True)

    @property
    def _repeats(self) -> bool:
        """Whether scaling by an integer just repeats each element."""
        if self.coordinates in ("asymmetric", "tf_half_pixel_for_nn"):
            return self.mode == "nearest" and self.rounding == "floor"
        centred = "half_pixel" in self.coordinates
        return self.mode == "nearest" and centred and self.rounding.startswith("round")

    def _interpolated(self, x: Node, target: ResizedAxis, at: Node) -> Node:
        axis, n = target.axis, x.shape[target.axis]
        stretch = min(target.scale or 1, 1) if self.antialias else 1
        taps, weights = zip(*neighbours(at, self.mode, self.cubic_slope, stretch), strict=True)
        if self.exclude_outside:
            inside = (apply("eq", tap, clip(tap, 0, n - 1)) for tap in taps)
            weights = tuple(where(counts, w, 0) for counts, w in zip(inside, weights, strict=True))
        if self.exclude_outside or self.antialias:
            total = reduce(add, weights)
            weights = tuple(div(w, total) for w in weights)
        terms = (
            weighted(_picked(x, axis, tap), along(x, axis, cast(w, x.dtype)))
            for tap, w in zip(taps, weights, strict=True)
        )
        return reduce(add, terms)


def _turn(target: ResizedAxis, x: Node) -> int:
    """The last axis goes an element at a time, so it takes its turn when the others are least."""
    if target.axis == x.rank - 1:
        return 1
    return 2 if dims.estimate(target.count) > dims.estimate(x.shape[target.axis]) else 0


def _positions(n: Dim, target: ResizedAxis, coordinates: str) -> Node:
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


def neighbours(
    at: Node, mode: str, cubic_slope: float = -0.75, stretch: float = 1
) -> list[tuple[Node, Node]]:
    """The whole positions around `at`, each with its weight by the triangle or by Keys's cubic."""
    if mode not in ("linear", "cubic"):
        raise ModelError(f"there is no resize mode {mode!r}")

    def weight(distance: Node) -> Node:
        if mode == "linear":
            return build.maximum(sub(1, distance), 0)
        a, d = cubic_slope, build.minimum(distance, 2)
        near = add(mul(mul(sub(mul(d, a + 2), a + 3), d), d), 1)
        far = mul(mul(sub(d, 1), a), mul(sub(d, 2), sub(d, 2)))
        return where(apply("le", d, 1), near, far)

    reach = math.ceil((1 if mode == "linear" else 2) / stretch)
    places = (add(apply("floor", at), offset) for offset in range(1 - reach, reach + 1))
    return [(place, weight(mul(apply("abs", sub(place, at)), stretch))) for place in places]


def weighted(x: Node, weight: Node) -> Node:
    """A term of an interpolation. With no weight it takes no part, even if it is not finite."""
    return mul(where(apply("eq", weight, 0), 0, x), weight)
