"""Exact integer convolutions with fewer multiplies, by Winograd's F(4, 3).

Along one axis, six products of int16 give four neighbouring results: half the multiplies. Along the
last two, 36 give a patch of 4 x 4: a quarter. That pays where bytes cost about as much as int16, as
on x86 without VNNI. `nk_add_points` turns the sums back into results.
"""

from dataclasses import replace
from functools import reduce
from math import prod

import numpy as np

from netkiln.ir import Array, Node, Range, Shape, dims
from netkiln.ops import Constant, Conv, build
from netkiln.targets.cpu.gemm.problem import Problem

RESULTS, POINTS, _TAPS = 4, 6, 3
_INPUTS = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_WEIGHTS = ((1, 0, 0), (1, 1, 1), (1, -1, 1), (1, 2, 4), (1, -2, 4), (0, 0, 1))
#: Times 24, which makes them whole.
_OUTPUTS = ((6, -4, -4, 1, 1, 0), (0, -4, 4, 2, -2, 0), (0, -4, -4, 4, 4, 0), (0, -4, 4, 8, -8, 24))
#: For each axis: how much inputs and weights grow, and how much the sums do for good. The odd
#: factor of 24 is undone even if they wrap.
_INPUT_GROWTH, _WEIGHT_GROWTH, _SUM_GROWTH = 10, 7, 8
#: With fewer channels or filters the transforms cost more than they save. With fewer patches the
#: weights, which are twice as many for each axis, take longer to arrive than to use.
_LEAST_CHANNELS, _LEAST_PATCHES = 16, 12


def best_axes(node: Node) -> int:
    """How many of the last spatial axes to transform: 2, 1 or 0."""
    return next((axes for axes in (2, 1) if _suits(node, axes)), 0)


def _suits(node: Node, axes: int) -> bool:
    op, (x, w), space = node.op, node.inputs, node.shape[1:-1][-axes:]
    if not isinstance(op, Conv) or op.groups > 1 or len(space) < axes or not dims.is_static(space):
        return False
    channels, filters = dims.static(w.shape[-2:])
    slides = zip(op.window.size, op.window.strides, op.window.dilations, strict=True)
    images = node.shape[0] if isinstance(node.shape[0], int) else 1

    def fits(values: Range, growth: int, bits: int) -> bool:
        return max(-values.low, values.high) * prod([growth] * axes) < 1 << bits - 1

    return (
        set(list(slides)[-axes:]) == {(_TAPS, 1, 1)}
        and min(channels, filters) >= _LEAST_CHANNELS
        and channels % 2**axes == 0
        and all(3 * (-n % RESULTS) <= n for n in dims.static(space))
        and dims.estimate(images, *node.shape[1:-1]) >= _LEAST_PATCHES * RESULTS**axes
        and fits(x.range, _INPUT_GROWTH, 16)
        and fits(w.range, _WEIGHT_GROWTH, 16)
        and fits(node.range, _SUM_GROWTH, 32)
    )


def _surplus(shape: Shape, axes: int) -> Shape:
    """How many results are computed past the end of each axis."""
    ends = (-n % RESULTS for n in dims.static(shape[-1 - axes : -1]))
    return (*[0] * (len(shape) - 1 - axes), *ends, 0)


def lengthened(node: Node, axes: int) -> Node:
    """The convolution with more padding, so that its results are whole patches."""
    assert isinstance(node.op, Conv)
    more = zip(node.op.window.after, _surplus(node.shape, axes)[1:-1], strict=True)
    window = replace(node.op.window, after=tuple(a + b for a, b in more))
    return Conv(window, 1)(*node.inputs)


def problem_of(node: Node, axes: int) -> Problem:
    """A row is still a pixel, patch after patch. A patch's first finds the points of them all."""
    direct = Problem.of(lengthened(node, axes))
    assert direct.window is not None
    return replace(
        direct,
        rows=_by_patch_shape(direct.rows, axes),
        depth=direct.depth // _TAPS**axes * POINTS**axes,
        window=replace(direct.window, size=(*direct.window.size[:-axes], *[1] * axes)),
    )


def _by_patch_shape(pixels: Shape, axes: int) -> Shape:
    return pixels if axes == 1 else (*pixels[:-2], pixels[-2] // RESULTS, pixels[-1] * RESULTS)


def by_patch(x: Node, axes: int) -> Node:
    """A tensor of the results' shape, in the order of the kernel's rows."""
    x = build.pad(x, (0,) * x.rank, _surplus(x.shape, axes))
    if axes == 1:
        return x
    *lead, height, width, channels = x.shape
    split = (*lead, height // RESULTS, RESULTS, width // RESULTS, RESULTS, channels)
    patches = build.move_axis(build.reshape(x, split), -3, -4)
    return build.reshape(patches, (*_by_patch_shape(x.shape[:-1], axes), channels))


def by_line(y: Node, axes: int, shape: Shape) -> Node:
    """The inverse of `by_patch`, for a tensor of `shape`."""
    if axes == 2:
        *lead, down, run, channels = y.shape
        y = build.reshape(y, (*lead, down, run // RESULTS**2, RESULTS, RESULTS, channels))
        y = build.move_axis(y, -3, -4)
        y = build.reshape(y, (*lead, down * RESULTS, run // RESULTS, channels))
    return reduce(lambda y, axis: build.narrow(y, axis, 0, shape[axis]), range(-1 - axes, -1), y)


def input_points(x: Node, axes: int) -> Node:
    """The padded input as the points of each patch, whose pixels share their room evenly."""
    for axis in (-2, -3)[:axes]:
        terms = []
        for i, factors in enumerate(np.array(_INPUTS, np.int16).T):
            pixel = build.narrow(x, axis, i, x.shape[axis] // RESULTS, RESULTS)
            *lead, depth = pixel.shape
            terms.append(build.mul(build.reshape(pixel, (*lead, 1, depth)), factors[:, None]))
        x = build.reshape(reduce(build.add, terms), (*lead, POINTS * depth))
    *lead, patches, depth = x.shape
    return build.reshape(x, (*lead, patches * RESULTS**axes, depth // RESULTS**axes))


def weight_points(w: Node, axes: int) -> Node:
    """The weights in the order of their use: by point, then by the window's other axes."""
    assert isinstance(w.op, Constant)
    *size, _, filters = w.op.value.shape
    lines = prod(size[:-axes])
    taps = w.op.value.reshape(lines, _TAPS**axes, -1).swapaxes(0, 1).reshape(_TAPS**axes, -1)
    points = _along(_WEIGHTS, axes).astype(np.float32) @ taps.astype(np.float32)
    return build.constant(points.astype(np.int16).reshape(lines, -1, filters))


def results(sums: Array, axes: int) -> Array:
    """`[point, patch, column]` as `[row, column]`."""
    scaled = np.einsum("op,prc->roc", _along(_OUTPUTS, axes), sums)
    return np.asarray(scaled.reshape(-1, sums.shape[-1]) // 24**axes)


def _along(matrix: tuple[tuple[int, ...], ...], axes: int) -> Array:
    return reduce(np.kron, [np.array(matrix)] * axes)
