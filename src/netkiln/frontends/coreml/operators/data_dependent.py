"""Operations in which the data decides what is kept."""

import numpy as np

from netkiln.frontends.context import Context
from netkiln.frontends.coreml.operators.elementwise import cast
from netkiln.frontends.coreml.operators.registry import operator
from netkiln.frontends.layers import data_dependent
from netkiln.frontends.layers.rearranging import extend, stack, take, unsqueeze
from netkiln.ir import Dim, Node, dims
from netkiln.ir.types import INT64
from netkiln.ops import ArgReduce, Gather, Scatter, TopK, build
from netkiln.ops.build import add, apply, mul, positions, reshape, sub, where
from netkiln.ops.shapes import expect


@operator
def non_zero(x: Node, context: Context) -> Node:
    found = data_dependent.true_positions(cast(x, "bool"), context.measure)
    return stack(data_dependent.coordinates(found, x.shape), 1)


@operator
def non_maximum_suppression(
    boxes: Node,
    scores: Node,
    iou_threshold: Node,
    max_boxes: Dim,
    context: Context,
    score_threshold: Node | None = None,
    per_class_suppression: bool = False,
) -> list[Node]:
    """The best boxes, their scores, their indices and their number. Zeros, and the index -1, fill
    the rest. From iOS 17 there is no `score_threshold`, and the boxes lie along the last axis."""
    expect(
        boxes.rank == scores.rank == 3, "the boxes and the scores need three axes", boxes, scores
    )
    order = (0, 1, 2) if score_threshold else (0, 2, 1)
    boxes, scores = build.transpose(boxes, order), build.transpose(scores, order)
    batch, count, classes = scores.shape
    best = build.move_axis(build.reduce("max", scores, [2]), 2, 1)
    live = apply("le", reshape(score_threshold, ()) if score_threshold else -np.inf, best)
    if per_class_suppression:
        own = build.move_axis(ArgReduce("max", 2)(scores), 2, 1)
        live = apply("and", live, apply("eq", own, positions((1, classes, 1), 1)))
    x, y, width, height = (unsqueeze(take(boxes, 2, i), [1]) for i in range(4))
    pairs = (x, width), (y, height)
    corners = [side(middle, mul(span, 0.5)) for side in (sub, add) for middle, span in pairs]
    kept = data_dependent.suppress_overlaps(
        corners,
        build.broadcast(best, live.shape),
        live,
        build.sizes([max_boxes], ()),
        reshape(iou_threshold, ()),
        context.measure,
    )
    places = take(kept, 1, 0), take(kept, 1, 2)
    nothing = build.broadcast(build.like(-np.inf, best), (batch, count))
    survivors = Scatter(0)(nothing, Gather(0)(take(best, 1, 0), *places), *places)
    indices = extend(TopK(dims.minimum(max_boxes, count), 1)(survivors), 1, max_boxes)
    total = build.reduce("add", build.cast(apply("lt", -np.inf, survivors), INT64), [1])
    used = apply("lt", positions(indices.shape, 1), total)
    rows = (Gather(0)(each, positions(indices.shape, 0), indices) for each in (boxes, scores))
    return [
        *(build.transpose(where(unsqueeze(used, [2]), each, 0), order) for each in rows),
        where(used, indices, -1),
        build.minimum(take(total, 1, 0), max_boxes),
    ]
