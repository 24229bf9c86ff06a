"""Writing new tokens into a cache of keys or values, `[batch, heads, tokens, features]`."""

from collections.abc import Iterable
from dataclasses import dataclass

from netkiln.ir import Dim, Node, walk
from netkiln.ir.conditions import Condition
from netkiln.ops import build
from netkiln.ops.build import positions
from netkiln.ops.composites import Composite
from netkiln.ops.indexing import Scatter
from netkiln.ops.shapes import expect, replaced

TOKEN_AXIS = 2


@dataclass(frozen=True)
class UpdateCache(Composite):
    """`(past, new, starts)`: each sequence's past up to its start, then its new tokens, and then
    zeros up to `length`."""

    length: Dim

    def requires(self, *inputs: Node) -> Iterable[Condition]:
        steps = walk([self.expand(*inputs)], inputs.__contains__)
        return (condition for step in steps for condition in step.conditions)

    def expand(self, *inputs: Node) -> Node:
        past, new, starts = inputs
        expect((past.rank, new.rank, starts.rank) == (4, 4, 1), "a cache has four axes", *inputs)
        is_kept = build.apply("lt", positions(past.shape, TOKEN_AXIS), build.along(past, 0, starts))
        added = replaced(new.shape, TOKEN_AXIS, self.length - past.shape[TOKEN_AXIS])
        pieces = [build.where(is_kept, past, 0), build.broadcast(build.like(0, new), added)]
        sequence, head, token = (positions(new.shape[:3], axis) for axis in range(3))
        token = build.add(token, build.along(token, 0, starts))
        return Scatter(0)(build.concat(pieces, TOKEN_AXIS), new, sequence, head, token)
