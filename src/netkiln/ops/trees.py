"""Ensembles of decision trees, over integers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from netkiln.ir import Array, Node, Range, TensorType
from netkiln.ir.dims import bounds
from netkiln.ir.types import INT32, INT64, is_float
from netkiln.ops import build
from netkiln.ops.composites import Composite
from netkiln.ops.elementwise import FUNCTIONS, as_double
from netkiln.ops.indexing import Gather
from netkiln.ops.reductions import Combine
from netkiln.ops.shapes import expect


@dataclass(frozen=True)
class TreeEnsemble(Composite):
    """Each row of `x` goes down each tree, and the leaves that it reaches are combined in float64.

    Inputs: `x[rows, columns]`, `roots[groups, trees]`, `columns[splits]`, `thresholds[splits]`,
    `children[splits, 2]` and `leaves[leaves, width]`. The result is `[rows, groups, width]`.
    Nodes are numbered splits first, then leaves. A split leads to its second child if its column
    is over its threshold. No path has more than `depth` splits.
    """

    combine: Combine
    depth: int

    def infer(self, *inputs: Node) -> TensorType:
        x, roots, columns, thresholds, children, leaves = inputs
        fits = [y.rank for y in inputs] == [2, 2, 1, 1, 2, 2] and is_float(leaves.dtype)
        fits = fits and x.dtype in (INT32, INT64) and thresholds.dtype == x.dtype
        fits = fits and (thresholds.shape, children.shape) == (columns.shape, (*columns.shape, 2))
        expect(fits, "these are not the tables of trees", *inputs)
        nodes = columns.shape[0] + leaves.shape[0]
        for table, count in ((roots, nodes), (children, nodes), (columns, x.shape[1])):
            inside = table.dtype == INT32 and table.range.within(Range(0, bounds(count)[0] - 1))
            expect(inside, "a tree points outside its tables", table)
        return TensorType(leaves.dtype, (x.shape[0], roots.shape[0], leaves.shape[1]))

    def expand(self, *inputs: Node) -> Node:
        x, roots, columns, thresholds, children, leaves = inputs
        splits, shape = columns.shape[0], (x.shape[0], *roots.shape)
        node = build.broadcast(roots, shape)
        for _ in range(self.depth):
            at = build.minimum(node, splits - 1)
            value = Gather(0)(x, build.positions(shape, 0), Gather(0)(columns, at))
            side = build.cast(build.apply("lt", Gather(0)(thresholds, at), value), INT32)
            node = build.where(build.apply("eq", at, node), Gather(0)(children, at, side), node)
        reached = Gather(0)(leaves, build.maximum(build.sub(node, splits), 0))
        total = build.reduce(self.combine, build.cast(reached, np.float64), [2])
        return build.cast(build.reshape(total, (*shape[:2], leaves.shape[1])), leaves.dtype)

    def evaluate(self, *inputs: Array) -> Array:
        x, roots, columns, thresholds, children, leaves = inputs
        node = np.tile(roots.ravel(), len(x))
        moving = np.flatnonzero(node < len(columns))
        for _ in range(self.depth):
            at = node[moving]
            side = x[moving // roots.size, columns[at]] > thresholds[at]
            node[moving] = at = children[at, side.astype(INT32)]
            moving = moving[at < len(columns)]
        reached = np.maximum(node - len(columns), 0).reshape(len(x), *roots.shape)
        return combined(self.combine, leaves, reached)


def combined(combine: Combine, leaves: Array, reached: Array) -> Array:
    """The rows of `leaves` that the last axis of `reached` picks, combined."""
    function: Any = FUNCTIONS[combine].numpy
    columns = [function.reduce(column[reached], -1) for column in as_double(leaves).T]
    return np.stack(columns, -1).astype(leaves.dtype)


def heights(children: Array, limit: int) -> Array | None:
    """For each split, the splits on the longest path from it; or None if one is over `limit`, as
    in a cycle. One more entry, of 0, stands for every leaf."""
    below = np.minimum(children, len(children))
    found = np.append(np.full(len(children), -1, INT32), 0)
    waiting = np.arange(len(children))
    for height in range(1, limit + 1):
        is_ready = (found[below[waiting, 0]] >= 0) & (found[below[waiting, 1]] >= 0)
        if not is_ready.any():
            break
        found[waiting[is_ready]], waiting = height, waiting[~is_ready]
    return None if waiting.size else found
