"""Writing new tokens into a cache of keys or values, `[batch, heads, tokens, features]`."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from netkiln.ir import Array, Dim, Node, TensorType, walk
from netkiln.ir.conditions import Condition
from netkiln.ir.sources import Input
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

    def infer(self, *inputs: Node) -> TensorType:
        expect([x.rank for x in inputs] == [4, 4, 1], "a cache has four axes", *inputs)
        return _steps(self, *(x.type for x in inputs))[-1].type

    def requires(self, *inputs: Node) -> Iterable[Condition]:
        steps = _steps(self, *(x.type for x in inputs))
        return (condition for step in steps for condition in step.conditions)

    def evaluate(self, *inputs: Array) -> Array:
        steps = _steps(self, *(TensorType(x.dtype, x.shape) for x in inputs))
        values = dict(zip(steps, inputs, strict=False))
        for node in steps[len(inputs) :]:
            values[node] = node.op.evaluate(*(values[x] for x in node.inputs))
        return values[steps[-1]]

    def expand(self, *inputs: Node) -> Node:
        past, new, starts = inputs
        is_kept = build.apply("lt", positions(past.shape, TOKEN_AXIS), build.along(past, 0, starts))
        added = replaced(new.shape, TOKEN_AXIS, self.length - past.shape[TOKEN_AXIS])
        pieces = [build.where(is_kept, past, 0), build.broadcast(build.like(0, new), added)]
        sequence, head, token = (positions(new.shape[:3], axis) for axis in range(3))
        token = build.add(token, build.along(token, 0, starts))
        return Scatter(0)(build.concat(pieces, TOKEN_AXIS), new, sequence, head, token)


@lru_cache
def _steps(op: UpdateCache, *types: TensorType) -> tuple[Node, ...]:
    """The inputs and then the expansion, which is slow to build and the same in every layer."""
    inputs = [Input(name, x)() for name, x in zip(("past", "new", "starts"), types, strict=True)]
    return (*inputs, *walk([op.expand(*inputs)], inputs.__contains__))
