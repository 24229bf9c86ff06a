"""Operators whose results have sizes that the data decides."""

from netkiln.frontends.context import Context
from netkiln.frontends.layers import data_dependent
from netkiln.frontends.layers.rearranging import stack, take, with_size
from netkiln.frontends.onnx.registry import operator
from netkiln.ir import Node, dims
from netkiln.ir.types import INT64
from netkiln.ops import Gather, build
from netkiln.ops.build import add, apply, mul, reshape, sub
from netkiln.ops.shapes import expect


@operator("NonZero")
def non_zero(x: Node, *, context: Context) -> Node:
    found = stack(
        data_dependent.coordinates(data_dependent.true_positions(x, context.measure), x.shape), 0
    )
    return found if x.rank else build.narrow(found, 0, 0, 0)


def _flat_unless(x: Node, axis: int | None) -> tuple[Node, int]:
    return (reshape(x, (x.type.size,)), 0) if axis is None else (x, build.axis_of(x, axis))


@operator("Compress")
def compress(x: Node, condition: Node, *, axis: int | None = None, context: Context) -> Node:
    x, axis = _flat_unless(x, axis)
    expect(condition.rank == 1, "the condition must be a vector", condition)
    condition = build.narrow(condition, 0, 0, dims.minimum(condition.shape[0], x.shape[axis]))
    return Gather(axis)(x, data_dependent.true_positions(condition, context.measure))


@operator("Unique")
def unique(x: Node, *, axis: int | None = None, sorted: int = 1, context: Context) -> list[Node]:
    x, axis = _flat_unless(x, axis)
    rows = build.move_axis(x, axis, 0)
    rows = reshape(rows, (rows.shape[0], dims.product(rows.shape[1:])))
    found = data_dependent.distinct_rows(rows, bool(sorted), context.measure)
    return [Gather(axis)(x, found.firsts), *found]


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Node,
    scores: Node,
    most: Node | None = None,
    overlap: Node | None = None,
    least_score: Node | None = None,
    *,
    center_point_box: int = 0,
    context: Context,
) -> Node:
    fits = boxes.rank == scores.rank == 3
    expect(fits, "it takes [batch, boxes, 4] and [batch, classes, boxes]", boxes, scores)
    boxes = with_size(boxes, 2, 4)
    parts = [reshape(take(boxes, 2, i), (scores.shape[0], 1, scores.shape[2])) for i in range(4)]
    pairs = list(zip(parts[:2], parts[2:], strict=True))
    if center_point_box:
        corners = [side(middle, mul(span, 0.5)) for side in (sub, add) for middle, span in pairs]
    else:
        corners = [pick(*pair) for pick in (build.minimum, build.maximum) for pair in pairs]
    live = (
        apply("lt", reshape(least_score, ()), scores)
        if least_score
        else apply("eq", scores, scores)
    )
    most, overlap = (
        reshape(most or build.constant(0, INT64), ()),
        reshape(overlap or build.like(0, boxes), ()),
    )
    return data_dependent.suppress_overlaps(corners, scores, live, most, overlap, context.measure)
