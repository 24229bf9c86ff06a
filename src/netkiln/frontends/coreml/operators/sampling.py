"""Reading `[batch, channels, height, width]` at positions that are data."""

from functools import reduce

from netkiln.frontends.coreml.operators.registry import operator
from netkiln.frontends.layers import sampling
from netkiln.frontends.layers.rearranging import take, unsqueeze
from netkiln.frontends.layers.windows import channels_first, channels_last
from netkiln.ir import Dim, Node, dims
from netkiln.ir.errors import ModelError, UnsupportedError
from netkiln.ir.types import INT64
from netkiln.ops import build
from netkiln.ops.build import add, apply, cast, clip, div, mul, positions, reshape, sub, where
from netkiln.ops.shapes import expect

_PADDINGS = ("constant", "border", "reflection", "symmetric")
_COORDINATES = ("unnormalized", "normalized_minus_one_to_one", "normalized_zero_to_one")


@operator
def resample(
    x: Node,
    coordinates: Node,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Node:
    """`coordinates` is `[batch, rows, columns, 2]`, and gives each place's column first."""
    fits = x.rank == coordinates.rank == 4 and coordinates.shape[-1] == 2
    expect(fits, "it takes images and a grid of pairs", x, coordinates)
    expect(sampling_mode in ("bilinear", "nearest"), f"there is no mode {sampling_mode!r}", x)
    expect(padding_mode in _PADDINGS, f"cannot pad by {padding_mode!r}", x)
    expect(coordinates_mode in _COORDINATES, f"there are no {coordinates_mode!r} coordinates", x)
    mode, padding = sampling_mode.removeprefix("bi"), padding_mode.replace("constant", "zeros")
    axes = []
    for column, count in zip((1, 0), x.shape[2:], strict=True):
        at = cast(take(coordinates, -1, column), x.dtype)
        if coordinates_mode == "normalized_minus_one_to_one":
            at = mul(add(at, 1), 0.5)
        if coordinates_mode != "unnormalized":
            at = mul(at, count - 1) if align_corners else sub(mul(at, count), 0.5)
        axes.append(sampling.taps(at, count, mode, padding))
    y = channels_first(sampling.sample(channels_last(x), axes))
    if padding_mode != "constant" or not padding_value:
        return y
    covered = mul(*(reduce(add, (tap.weight for tap in taps)) for taps in axes))
    return add(y, unsqueeze(mul(sub(1, covered), padding_value), [1]))


@operator
def affine(
    x: Node,
    transform_matrix: Node,
    output_height: int,
    output_width: int,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Node:
    shape = (x.shape[0], output_height, output_width)
    matrix = reshape(transform_matrix, (transform_matrix.shape[0], 1, 1, 2, 3))
    grid = take(matrix, -1, 2)
    for column, axis in enumerate((2, 1)):
        gaps = shape[axis] - 1 if align_corners else shape[axis]
        twice = sub(mul(cast(positions(shape, axis), x.dtype), 2), shape[axis] - 1)
        grid = add(
            grid, mul(take(matrix, -1, column), unsqueeze(div(twice, dims.maximum(gaps, 1)), [-1]))
        )
    grid = build.broadcast(grid, (*shape, 2))
    return resample(
        x, grid, sampling_mode, padding_mode, padding_value, coordinates_mode, align_corners
    )


@operator
def crop_resize(
    x: Node,
    roi: Node | None = None,
    boxes: Node | None = None,
    box_indices: Node | None = None,
    target_height: Dim = 1,
    target_width: Dim = 1,
    normalized_coordinates: bool = False,
    spatial_scale: float = 1,
    box_coordinate_mode: str = "CORNERS_HEIGHT_FIRST",
    sampling_mode: str = "DEFAULT",
    pad_value: float = 0,
) -> Node:
    """Before iOS 17, `roi` holds the boxes. One of five numbers starts with its image's index, and
    one of four is cut from every image."""
    if (regions := roi or boxes) is None or x.rank != 4:
        raise ModelError("it takes a batch of images and their boxes")
    count = regions.shape[0]
    rows = reshape(regions, (count, 1, 1, 1, dims.product(regions.shape[1:])))
    expect(rows.shape[-1] in (4, 5), "a box has four numbers, after its image's index", regions)
    if rows.shape[-1] == 5:
        images = cast(take(rows, -1, 0), INT64)
    elif roi:
        images = positions((1, x.shape[0], 1, 1), 1)
    else:
        images = reshape(box_indices or positions((count,), 0), (count, 1, 1, 1))
    numbers = [mul(cast(take(rows, -1, i), x.dtype), spatial_scale) for i in range(-4, 0)]
    sides = [numbers[::2], numbers[1::2]][:: -1 if "WIDTH_FIRST" in box_coordinate_mode else 1]
    shape, axes, within = (1, 1, target_height, target_width), [], []
    for axis, (start, end) in enumerate(sides, 2):
        last = x.shape[axis] - 1
        if box_coordinate_mode.startswith("CENTER_SIZE"):
            start, end = sub(start, mul(end, 0.5)), add(start, mul(end, 0.5))
        if normalized_coordinates:
            start, end = mul(start, last), mul(end, last)
        steps = cast(positions(shape, axis), x.dtype)
        at = _spread(start, end, steps, shape[axis], sampling_mode)
        axes.append(sampling.taps(at, x.shape[axis], "linear", "border"))
        within.append(apply("eq", at, clip(at, 0, last)))
    y = reduce(add, sampling.terms(channels_last(x), images, axes))
    y = build.move_axis(where(unsqueeze(apply("and", *within), [-1]), y, pad_value), -1, 2)
    return y if roi else take(y, 1, 0)


def _spread(start: Node, end: Node, steps: Node, count: Dim, mode: str) -> Node:
    """`count` places from `start` to `end`, as resizing spreads them over a whole axis."""
    length = apply("abs", sub(end, start))
    match mode:
        case "STRICT_ALIGN_CORNERS" | "ALIGN_CORNERS":
            steps = add(steps, 0.5) if mode == "ALIGN_CORNERS" and count == 1 else steps
            offset = div(mul(steps, length), dims.maximum(count - 1, 1))
        case "DEFAULT":
            offset = div(mul(steps, add(length, 1)), count)
        case "OFFSET_CORNERS":
            offset = div(mul(add(steps, 0.5), build.maximum(length, 1)), count)
        case _:
            raise UnsupportedError(f"boxes cannot be sampled in the mode {mode!r}")
    at = add(start, mul(offset, apply("sign", sub(end, start))))
    return build.minimum(build.maximum(at, build.minimum(start, end)), build.maximum(start, end))
