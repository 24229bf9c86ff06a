"""Resampling the last axes."""

from netkiln.frontends import static
from netkiln.frontends.coreml.operators.registry import operator
from netkiln.frontends.layers import sampling
from netkiln.ir import Dim, Node, Shape
from netkiln.ir.errors import ModelError
from netkiln.ops import build
from netkiln.ops.resize import Resize, ResizedAxis
from netkiln.ops.shapes import expect

_COORDINATES = {
    "DEFAULT": "asymmetric",
    "STRICT_ALIGN_CORNERS": "align_corners",
    "ALIGN_CORNERS": "tf_crop_and_resize",
    "OFFSET_CORNERS": "tf_half_pixel_for_nn",
    "UNALIGN_CORNERS": "half_pixel",
}


def resized(x: Node, counts: Shape, mode: str, grid: str) -> Node:
    """`mode` is "nearest" or "linear", and `grid` one of Apple's sampling modes."""
    if grid not in _COORDINATES:
        raise ModelError(f"there is no sampling mode {grid!r}")
    expect(len(counts) <= x.rank, f"cannot resize {len(counts)} axes", x)
    targets = []
    for axis, count in enumerate(counts, x.rank - len(counts)):
        n, scale = x.shape[axis], None
        if grid == "OFFSET_CORNERS":
            if not (isinstance(n, int) and isinstance(count, int)):
                raise static.needs(build.sizes([n, count]), "this sampling mode needs fixed sizes")
            scale = count / max(n - 1, 1)
        targets.append(ResizedAxis(axis, count, scale))
    rounding = "floor" if grid == "DEFAULT" else "round_prefer_ceil"
    return sampling.resize(x, Resize(tuple(targets), mode, _COORDINATES[grid], rounding))


def scaled(x: Node, *scales: float) -> Shape:
    """The sizes of the last axes, each times its scale and rounded down."""
    fits = len(scales) <= x.rank and all(0 < scale < 1 << 16 for scale in scales)
    expect(fits, f"cannot scale by {scales}", x)
    counts: list[Dim] = []
    for n, scale in zip(x.shape[-len(scales) :], scales, strict=True):
        if (count := sampling.scaled_size(n, scale)) is None:
            raise static.needs(build.sizes([n]), f"a size scaled by {scale:g} must be fixed")
        counts.append(count)
    return tuple(counts)


@operator
def upsample_nearest_neighbor(
    x: Node, scale_factor_height: float = 1, scale_factor_width: float = 1
) -> Node:
    return resized(x, scaled(x, scale_factor_height, scale_factor_width), "nearest", "DEFAULT")


@operator
def upsample_bilinear(
    x: Node,
    scale_factor_height: float = 1,
    scale_factor_width: float = 1,
    align_corners: bool = True,
    half_pixel_centers: bool = True,
) -> Node:
    unaligned = "UNALIGN_CORNERS" if half_pixel_centers else "DEFAULT"
    grid = "STRICT_ALIGN_CORNERS" if align_corners else unaligned
    return resized(x, scaled(x, scale_factor_height, scale_factor_width), "linear", grid)


@operator
def resize_nearest_neighbor(x: Node, target_size_height: Dim, target_size_width: Dim) -> Node:
    return resized(x, (target_size_height, target_size_width), "nearest", "UNALIGN_CORNERS")


@operator
def resize_bilinear(
    x: Node, target_size_height: Dim = 1, target_size_width: Dim = 1, sampling_mode: str = "DEFAULT"
) -> Node:
    return resized(x, (target_size_height, target_size_width), "linear", sampling_mode)


@operator
def resize(
    x: Node,
    shape: Shape,
    resized_dims: int,
    interpolation_mode: str = "LINEAR",
    sampling_mode: str = "DEFAULT",
) -> Node:
    counts = tuple(x.shape[i] if shape[i] == 0 else shape[i] for i in range(-resized_dims, 0))
    if interpolation_mode == "LINEAR":
        return resized(x, counts, "linear", sampling_mode)
    # By default it picks as `resize_nearest_neighbor` does.
    return resized(x, counts, "nearest", sampling_mode.replace("DEFAULT", "UNALIGN_CORNERS"))
