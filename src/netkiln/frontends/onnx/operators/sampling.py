"""Operators that read images at positions that are data."""

from functools import partial, reduce
from math import prod

import numpy as np

from netkiln.frontends import static
from netkiln.frontends.context import Context
from netkiln.frontends.layers import control, sampling
from netkiln.frontends.layers.arithmetic import floating, narrowed
from netkiln.frontends.layers.rearranging import squeeze, take, unsqueeze, with_size
from netkiln.frontends.layers.sampling import Tap
from netkiln.frontends.layers.windows import channels_first, channels_last
from netkiln.frontends.onnx.operators.products import Ints, window_of
from netkiln.frontends.onnx.registry import operator
from netkiln.ir import Dim, Node, dims
from netkiln.ir.types import INT64
from netkiln.ops import Gather, MatMul, build
from netkiln.ops.build import add, apply, cast, clip, div, mul, positions, reshape, sub, where
from netkiln.ops.resize import neighbours
from netkiln.ops.shapes import expect


@operator("GridSample", domains=("", "com.microsoft"))
def grid_sample(
    x: Node,
    grid: Node,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Node:
    mode, rank = mode.removeprefix("bi"), x.rank - 2
    expect(mode in ("nearest", "linear", "cubic"), f"there is no mode {mode!r}", x)
    expect(padding_mode in ("zeros", "border", "reflection"), f"cannot pad by {padding_mode!r}", x)
    expect(grid.rank == x.rank, "the grid must have the input's rank", x, grid)
    image, grid = floating(channels_last(x)), with_size(grid, rank + 1, rank)

    def taps(unit: Node, count: Dim) -> list[Tap]:
        low, span = (0.0, count - 1) if align_corners else (-0.5, count)
        at = add(mul(mul(add(unit, 1), 0.5), span), low)
        symmetric = padding_mode == "reflection" and not align_corners
        return sampling.taps(at, count, mode, "symmetric" if symmetric else padding_mode)

    units = (cast(take(grid, -1, rank - 1 - axis), image.dtype) for axis in range(rank))
    return channels_first(
        narrowed(sampling.sample(image, [*map(taps, units, x.shape[2:])]), x.dtype)
    )


@operator("AffineGrid")
def affine_grid(theta: Node, size: static.Static, *, align_corners: int = 0) -> Node:
    batch, _, *space = static.sizes(size)
    expect(theta.rank == 3 and len(space) in (2, 3), "it takes a matrix for each image", theta)
    matrices, shape = floating(reshape(theta, (batch, len(space), len(space) + 1))), tuple(space)
    units = []
    for axis, count in reversed(list(enumerate(shape))):
        doubled = cast(mul(positions(shape, axis), 2), matrices.dtype)
        unit = (
            div(doubled, dims.maximum(count - 1, 1))
            if align_corners
            else div(add(doubled, 1), count)
        )
        units.append(sub(unit, 1))
    *columns, shift = (
        reshape(take(matrices, 2, i), (batch, *[1] * len(space), len(space)))
        for i in range(len(space) + 1)
    )
    terms = (
        mul(column, unsqueeze(unit, [-1])) for column, unit in zip(columns, units, strict=True)
    )
    return narrowed(reduce(add, terms, shift), theta.dtype)


@operator("DeformConv")
def deform_conv(
    x: Node,
    w: Node,
    offset: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    window = window_of(x, static.integers(w.shape[2:]), strides, dilations, pads, "")
    (batch, channels, *space), taps = x.shape, prod(window.size)
    out, images = window.positions(x.shape[2:]), batch * offset_group
    offset = reshape(offset, (images, taps, len(space), *out))
    axes = []
    for axis, count in enumerate(space):
        shift = take(offset, 2, axis)
        tap = np.indices(window.size)[axis] * window.dilations[axis] - window.before[axis]
        corner = mul(positions(shift.shape, 2 + axis), window.strides[axis])
        at = add(cast(add(corner, tap.reshape(taps, *[1] * len(space))), x.dtype), shift)
        axes.append([sampling.zero_outside(*pair, count) for pair in neighbours(at, "linear")])
    seen = sampling.sample(
        channels_last(reshape(x, (images, channels // offset_group, *space))), axes
    )
    if mask is not None:
        seen = mul(seen, reshape(mask, (images, taps, *out, 1)))
    depth = channels // group * taps
    columns = reshape(channels_first(seen), (batch, group, depth, dims.product(out)))
    y = MatMul()(reshape(w, (group, w.shape[0] // group, depth)), columns)
    y = reshape(y, (batch, w.shape[0], *out))
    return y if bias is None else add(y, reshape(bias, (w.shape[0], *[1] * len(space))))


@operator("RoiAlign")
def roi_align(
    x: Node,
    rois: Node,
    batch_indices: Node,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    opset: int,
    context: Context,
) -> Node:
    expect(x.rank == 4 and rois.rank == 2 and mode in ("avg", "max"), "cannot align these", x, rois)
    centred = coordinate_transformation_mode == "half_pixel" or (
        opset >= 16 and not coordinate_transformation_mode
    )
    image, bins = floating(channels_last(x)), (output_height, output_width)
    corners = sub(mul(cast(rois, image.dtype), spatial_scale), 0.5 * centred)
    aligned = partial(_aligned, image, bins, centred, sampling_ratio, mode, context)
    if sampling_ratio > 0 or rois.shape[0] == 0:
        return channels_first(narrowed(aligned(corners, batch_indices), x.dtype))

    def one_region(number: Dim, states: list[Node]) -> control.Block:
        """Each has its own number of samples."""
        with context.block() as block:
            y = aligned(*(build.narrow(part, 0, number, 1) for part in (corners, batch_indices)))
            block.outputs = [squeeze(y, [0])]
        return block

    return channels_first(narrowed(control.loop(rois.shape[0], [], one_region)[0], x.dtype))


def _aligned(
    image: Node,
    output: tuple[int, int],
    centred: bool,
    sampling_ratio: int,
    mode: str,
    context: Context,
    corners: Node,
    batch_indices: Node,
) -> Node:
    """Each axis has a result's bins and each bin's samples: `[roi, row, column, y, x, channel]`."""
    regions = corners.shape[0]
    axes, counts, live = [], [], []
    for axis, bins in enumerate(output):
        start, end = (reshape(take(corners, 1, i - axis), (regions, 1, 1, 1, 1)) for i in (1, 3))
        step = div(sub(end, start) if centred else build.maximum(sub(end, start), 1), bins)
        count = build.like(sampling_ratio, step)
        most: Dim = sampling_ratio
        if sampling_ratio <= 0:
            count = build.maximum(apply("ceil", step), 0)
            most = context.measure(build.maximum(build.reduce("max", count, [0]), 1))
        shape, size = (regions, bins, bins, most, most), image.shape[1 + axis]
        place, number = (cast(positions(shape, first + axis), image.dtype) for first in (1, 3))
        at = add(add(start, mul(place, step)), div(mul(add(number, 0.5), step), count))
        live.append(apply("lt", number, count))
        counts.append(count)
        near = apply("and", live[-1], apply("eq", at, clip(at, -1, size)))
        found = neighbours(clip(at, 0, size - 1), "linear")
        axes.append([Tap(sampling.inside(i, size), where(near, w, 0)) for i, w in found])
    terms = sampling.terms(image, reshape(batch_indices, (regions, 1, 1, 1, 1)), axes)
    total = unsqueeze(mul(*counts), [-1])
    if mode == "avg":
        y = div(build.reduce("add", reduce(add, terms), [3, 4]), build.maximum(total, 1))
    else:
        best = where(unsqueeze(apply("and", *live), [-1]), reduce(build.maximum, terms), -np.inf)
        y = where(apply("eq", total, 0), 0, build.reduce("max", best, [3, 4]))
    return squeeze(y, [3, 4])


@operator("MaxRoiPool")
def max_roi_pool(
    x: Node, rois: Node, *, pooled_shape: Ints, spatial_scale: float = 1, context: Context
) -> Node:
    """Each bin is read as if it were the largest, by repeating its last pixel."""
    expect(x.rank == 4 and rois.rank == len(pooled_shape) == 2, "cannot pool these", x, rois)
    scaled = mul(floating(rois), spatial_scale)
    corners = mul(apply("sign", scaled), apply("floor", add(apply("abs", scaled), 0.5)))
    places, filled = [], []
    for axis, bins in enumerate(pooled_shape):
        start, end = (unsqueeze(take(corners, 1, i - axis), [1, 2, 3, 4]) for i in (2, 4))
        step = div(build.maximum(add(sub(end, start), 1), 1), bins)
        place, size = cast(positions((bins,) * 5, 1 + axis), start.dtype), x.shape[2 + axis]
        first, last = (
            build.clip(cast(add(edge, start), INT64), 0, size)
            for edge in (apply("floor", mul(place, step)), apply("ceil", mul(add(place, 1), step)))
        )
        longest = build.maximum(build.reduce("max", sub(last, first), range(5)), 1)
        pixels = add(first, positions((context.measure(longest, size),) * 5, 3 + axis))
        places.append(build.clip(build.minimum(pixels, sub(last, 1)), 0, size - 1))
        filled.append(squeeze(apply("lt", first, last), [3]))
    images = unsqueeze(cast(take(rois, 1, 0), INT64), [1, 2, 3, 4])
    y = squeeze(build.reduce("max", Gather(0)(channels_last(x), images, *places), [3, 4]), [3, 4])
    y = where(apply("and", *filled), y, 0)
    return channels_first(where(apply("eq", y, -np.inf), 0, y))
