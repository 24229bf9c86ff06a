"""Resize, and the deprecated Upsample."""

import math
from operator import truediv

import numpy as np

from netkiln.frontends import static
from netkiln.frontends.context import Context
from netkiln.frontends.layers.sampling import resize, scaled_size
from netkiln.frontends.onnx.registry import operator
from netkiln.frontends.static import Static
from netkiln.ir import Dim, Node, dims
from netkiln.ir.types import FLOAT32
from netkiln.ops import build
from netkiln.ops.resize import Resize, ResizedAxis
from netkiln.ops.shapes import expect


def _scaled(x: Node, axis: int, scale: float, context: Context) -> Dim:
    expect(0 < scale < np.inf, f"cannot scale by {scale}", x)
    if (size := scaled_size(n := x.shape[axis], scale)) is not None:
        return size
    count = build.mul(build.cast(build.sizes([n], ()), FLOAT32), scale)
    return context.measure(count, dims.ceil_div(n * math.ceil(scale * 1024 + 1), 1024))


def _ratio(new: Dim, old: Dim) -> float:
    return 1 if new == old else truediv(*static.integers([new, old]))


@operator("Upsample")
def upsample(x: Node, scales: Static, *, mode: str = "nearest", context: Context) -> Node:
    factors = static.floats(scales)
    expect(len(factors) == x.rank, "each axis needs one scale", x)
    for axis, scale in enumerate(factors):
        rounding = "floor" if scale >= 1 else "ceil"
        target = ResizedAxis(axis, _scaled(x, axis, scale, context), scale)
        x = resize(x, Resize((target,), mode.replace("bilinear", "linear"), "asymmetric", rounding))
    return x


@operator("Resize")
def resize_(
    x: Node,
    roi: Static = (),
    scales: Static = (),
    sizes: Static = (),
    *,
    antialias: int = 0,
    axes: tuple[int, ...] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
    context: Context,
) -> Node:
    if opset < 11:
        return upsample(x, scales=roi, mode=mode, context=context)
    chosen = [build.axis_of(x, axis) for axis in axes or range(x.rank)]
    counts = static.sizes(sizes)
    factors: tuple[float | None, ...] = (None,) * len(counts) or static.floats(scales)
    expect(len(factors) == len(chosen), "each axis needs one scale or one size", x)
    if not counts:
        pairs = zip(chosen, static.floats(scales), strict=True)
        counts = tuple(_scaled(x, axis, scale, context) for axis, scale in pairs)
    elif keep_aspect_ratio_policy != "stretch":
        old = static.integers([x.shape[axis] for axis in chosen])
        pick = min if keep_aspect_ratio_policy == "not_larger" else max
        scale = pick(new / n for new, n in zip(static.integers(sizes), old, strict=True))
        counts, factors = tuple(int(scale * n + 0.5) for n in old), (scale,) * len(old)
    elif antialias and mode != "nearest":
        factors = tuple(map(_ratio, counts, (x.shape[axis] for axis in chosen)))
    regions = [(0.0, 1.0)] * len(chosen)
    if coordinate_transformation_mode == "tf_crop_and_resize" and (limits := static.floats(roi)):
        expect(len(limits) == 2 * len(chosen), "each axis needs two limits of its region", x)
        regions = list(zip(limits, limits[len(chosen) :], strict=False))
    op = Resize(
        tuple(map(ResizedAxis, chosen, counts, factors, regions)),
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        cubic_coeff_a,
        bool(exclude_outside),
        bool(antialias),
        extrapolation_value,
    )
    return resize(x, op)
