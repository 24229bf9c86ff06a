"""The N-d layers that make, move, index and rank tensors. Shapes and indices travel as floats."""

from functools import partial
from typing import Literal

from netkiln.frontends.coreml.layers.registry import LAYERS, Layer, layer_type
from netkiln.frontends.coreml.operators import data_dependent, indexing, movement, reductions
from netkiln.ir import Node, Shape, dims
from netkiln.ir.types import FLOAT32
from netkiln.ops import build
from netkiln.ops.shapes import broadcast_shapes


def _number(value: float) -> Node:
    return build.constant(value, FLOAT32)


def _filled(layer: Layer, shape: Shape) -> Node:
    return movement.fill(shape, _number(layer.params.value))


def _broadcast(x: Node, shape: Shape) -> Node:
    return build.broadcast(x, broadcast_shapes(x.shape, shape))


def _scatter_mode(layer: Layer) -> str:
    return layer.mode().removeprefix("SCATTER_").lower()


def _arg_reduce(kind: Literal["min", "max"], layer: Layer) -> Node:
    return reductions.reduce_arg(kind, layer.x, layer.params.axis, not layer.params.removeDim)


LAYERS.update(
    copy=lambda c: c.x,
    getShape=lambda c: movement.shape(c.x),
    fillLike=lambda c: _filled(c, c.x.shape),
    fillStatic=lambda c: _filled(c, tuple(c.params.targetShape)),
    fillDynamic=lambda c: _filled(c, c.sizes(0)),
    broadcastToLike=lambda c: _broadcast(c.x, c.input(1).shape),
    broadcastToStatic=lambda c: _broadcast(c.x, tuple(c.params.targetShape)),
    broadcastToDynamic=lambda c: _broadcast(c.x, c.sizes(1)),
    reshapeLike=lambda c: build.reshape(c.x, c.input(1).shape),
    reshapeStatic=lambda c: movement.reshape(c.x, tuple(c.params.targetShape)),
    rankPreservingReshape=lambda c: movement.reshape(c.x, tuple(c.params.targetShape)),
    reshapeDynamic=lambda c: movement.reshape(c.x, c.sizes(1)),
    flattenTo2D=lambda c: movement.flatten2d(c.x, c.params.axis),
    expandDims=lambda c: movement.expand_dims(c.x, tuple(c.params.axes)),
    squeeze=lambda c: movement.squeeze(c.x, None if c.params.squeezeAll else tuple(c.params.axes)),
    transpose=lambda c: movement.transpose(c.x, tuple(c.params.axes)),
    tile=lambda c: movement.tile(c.x, c.sizes(1, c.params.reps)),
    stack=lambda c: movement.stack(c.inputs, c.params.axis),
    concatND=lambda c: movement.concat(c.inputs, c.params.axis, c.params.interleave),
    sliceBySize=lambda c: movement.window_at(c.x, c.params.axis, c.input(1), c.params.size),
    gather=lambda c: indexing.gather(c.x, c.input(1), c.params.axis),
    gatherND=lambda c: indexing.gather_nd(c.x, c.input(1)),
    gatherAlongAxis=lambda c: indexing.gather_along_axis(c.x, c.input(1), c.params.axis),
    scatterND=lambda c: indexing.scatter_nd(c.x, c.input(1), c.input(2), _scatter_mode(c)),
    matrixBandPart=lambda c: indexing.band_part(c.x, c.params.numLower, c.params.numUpper),
    lowerTriangular=lambda c: indexing.between_diagonals(c.x, None, c.params.k),
    upperTriangular=lambda c: indexing.between_diagonals(c.x, c.params.k, None),
    argSort=lambda c: reductions.argsort(c.x, c.params.axis, not c.params.descending),
    whereNonZero=lambda c: data_dependent.non_zero(c.x, c.context),
    argMin=partial(_arg_reduce, "min"),
    argMax=partial(_arg_reduce, "max"),
)


@layer_type("rangeStatic")
def range_static(layer: Layer) -> Node:
    p = layer.params
    return movement.range_1d(*map(_number, (p.endValue, p.startValue, p.stepSizeValue)))


@layer_type("rangeDynamic")
def range_dynamic(layer: Layer) -> Node:
    """The inputs are the end, then the start, then the step."""
    p = layer.params
    given = [layer.x, _number(p.startValue), _number(p.stepSizeValue)]
    given[: len(layer.inputs)] = layer.inputs
    end, start, step = given
    return movement.range_1d(end, start, step)


@layer_type("splitND")
def split_nd(layer: Layer) -> list[Node]:
    """Where the parts cannot be equal, the first ones are longer by one."""
    p, whole = layer.params, layer.x.shape[build.axis_of(layer.x, layer.params.axis)]
    sizes = tuple(p.splitSizes) or tuple(
        (whole + later) // layer.outputs for later in reversed(range(layer.outputs))
    )
    return movement.split(layer.x, p.axis, split_sizes=sizes)


@layer_type("sliceStatic", "sliceDynamic")
def slice_nd(layer: Layer) -> Node:
    """Further inputs replace the parameters, in this order."""
    fields = ("beginIds", "endIds", "strides", "beginMasks", "endMasks", "squeezeMasks")
    begin, end, *rest = (
        layer.sizes(i, getattr(layer.params, f, ())) for i, f in enumerate(fields, 1)
    )
    return movement.slice_by_index(layer.x, begin, end, *map(dims.static, rest))


@layer_type("constantPad")
def constant_pad(layer: Layer) -> Node:
    """In the other mode, an amount is the size that padding on that side must bring the axis to."""
    x, amounts = layer.x, layer.sizes(1, layer.params.padAmounts)
    if layer.params.padToGivenOutputSizeMode:
        amounts = tuple(dims.maximum(n - x.shape[i // 2], 0) for i, n in enumerate(amounts))
    return movement.pad(x, amounts, "constant", layer.params.value)


@layer_type("reverse")
def reverse(layer: Layer) -> Node:
    flags = layer.params.reverseDim
    return movement.reverse(
        layer.x, tuple(i for i, on in enumerate(flags) if on) if flags else None
    )


@layer_type("reverseSeq")
def reverse_sequence(layer: Layer) -> Node:
    p = layer.params
    return indexing.reverse_sequence(layer.x, layer.input(1), p.sequenceAxis, p.batchAxis)


@layer_type("slidingWindows")
def sliding_windows(layer: Layer) -> Node:
    p = layer.params
    return movement.sliding_windows(layer.x, p.axis, p.windowSize, p.step)


@layer_type("scatter")
def scatter(layer: Layer) -> Node:
    return indexing.scatter(
        layer.x, layer.input(1), layer.input(2), layer.params.axis, _scatter_mode(layer)
    )


@layer_type("scatterAlongAxis")
def scatter_along_axis(layer: Layer) -> Node:
    axis, mode = layer.params.axis, _scatter_mode(layer)
    return indexing.scatter_along_axis(layer.x, layer.input(1), layer.input(2), axis, mode)


@layer_type("oneHot")
def one_hot(layer: Layer) -> Node:
    p = layer.params
    (count,) = layer.sizes(1, [p.oneHotVectorSize])
    return indexing.one_hot(layer.x, count, p.axis, _number(p.onValue), _number(p.offValue))


@layer_type("topK")
def top_k(layer: Layer) -> list[Node]:
    p = layer.params
    (count,) = layer.sizes(1, [p.K])
    return reductions.topk(layer.x, count, p.axis, p.useBottomK)


@layer_type("cumSum")
def cumulative_sum(layer: Layer) -> Node:
    p = layer.params
    (axis,) = dims.static(layer.sizes(1, [p.axis]))
    return reductions.cumsum(layer.x, axis, p.excludeFinalSum, p.reverse)


@layer_type("NonMaximumSuppression")
def non_maximum_suppression(layer: Layer) -> list[Node]:
    """Further inputs replace the two thresholds, and then the number of boxes."""
    p, (most,) = layer.params, layer.sizes(4, [layer.params.maxBoxes])
    given = [layer.x, layer.input(1), _number(p.iouThreshold), _number(p.scoreThreshold)]
    given[: len(layer.inputs)] = layer.inputs
    boxes, scores, overlap, least = given[:4]
    return data_dependent.non_maximum_suppression(
        boxes, scores, overlap, most, layer.context, least, p.perClassSuppression
    )
