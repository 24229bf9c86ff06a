"""Exact integer convolutions with half the multiplies, by Winograd's F(4, 3) along the last axis.

Six products of int16 give four neighbouring results. That pays where bytes must be widened to int16
anyway, as on x86 without VNNI. `nk_add_points` turns the six sums back into results.
"""

from dataclasses import replace
from functools import reduce

import numpy as np

from netkiln.ir import Array, Dim, Node, Range, dims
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
#: Times 24, which makes them whole.
_WEIGHTS = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))
_OUTPUTS = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))
#: Operands that still fit int16 once transformed, and sums that survive the factor of 24.
_OPERANDS, _SUMS = Range(-1024, 1024), Range(-1 << 27, 1 << 27)
#: With fewer channels or filters the transforms cost more than they save. With fewer pixels the
#: weights, which are twice as many, take longer to arrive than to use.
_LEAST_CHANNELS, _LEAST_PIXELS = 16, 48


def suits(node: Node) -> bool:
    op, (x, w) = node.op, node.inputs
    if not isinstance(op, Conv) or op.groups > 1 or not isinstance(width := node.shape[-2], int):
        return False
    channels, filters = dims.static(w.shape[-2:])
    return (
        (op.window.size[-1], op.window.strides[-1], op.window.dilations[-1]) == (_TAPS, 1, 1)
        and min(channels, filters) >= _LEAST_CHANNELS
        and channels % 2 == 0
        and 3 * surplus(node) <= width
        and dims.estimate(*node.shape[:-1]) >= _LEAST_PIXELS
        and x.range.within(_OPERANDS)
        and w.range.within(_OPERANDS)
        and node.range.within(_SUMS)
    )


def surplus(node: Node) -> int:
    """How many results are computed past the end of each line."""
    return -dims.estimate(node.shape[-2]) % RESULTS


def problem_of(node: Node) -> Problem:
    """A row is still a pixel. The first of each four finds the points of all four."""
    direct = Problem.of(node)
    assert direct.window is not None
    *lead, width = direct.rows
    return replace(
        direct,
        rows=(*lead, width + surplus(node)),
        depth=direct.depth // _TAPS * POINTS,
        window=replace(direct.window, size=(*direct.window.size[:-1], 1)),
    )


def input_points(x: Node) -> Node:
    """The padded input as six points for each four pixels, which share their room evenly."""
    *lead, width, channels = x.shape
    count: Dim = width // RESULTS
    pixels = [build.cast(build.narrow(x, -2, i, count, RESULTS), np.int16) for i in range(POINTS)]
    points = [
        reduce(build.add, (build.mul(x, n) for x, n in zip(pixels, row, strict=True) if n))
        for row in _INPUTS
    ]
    shape = (*lead, count * RESULTS, channels * POINTS // RESULTS)
    return build.reshape(build.concat(points, -1), shape)


def lengthened(x: Node) -> Node:
    """A tensor of the results' shape, with room for the surplus."""
    return build.pad(x, (0,) * x.rank, (*[0] * (x.rank - 2), surplus(x), 0))


def weight_points(w: Node) -> Node:
    """The weights in the order of their use: by point, then by the window's other axes."""
    assert isinstance(w.op, Constant)
    *_, channels, filters = w.op.value.shape
    taps = w.op.value.reshape(-1, _TAPS, channels, filters).astype(np.int16)
    points = np.einsum("pt,ltcf->plcf", np.array(_WEIGHTS, np.int16), taps)
    return build.constant(points.reshape(len(taps), POINTS * channels, filters))


def results(sums: Array) -> Array:
    """`[point, four rows, column]` as `[row, column]`."""
    return np.asarray(np.einsum("op,prc->roc", _OUTPUTS, sums).reshape(-1, sums.shape[-1]) // 24)
