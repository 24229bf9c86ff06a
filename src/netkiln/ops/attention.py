"""Scaled dot-product attention, over `[..., heads, tokens, features]`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from netkiln.ir import Node, walk
from netkiln.ir.conditions import Condition
from netkiln.ir.types import BOOL
from netkiln.ops import build
from netkiln.ops.build import apply, div, mul, reshape, where
from netkiln.ops.composites import RoundedOnce, Softmax
from netkiln.ops.products import MatMul


@dataclass(frozen=True)
class Attention(RoundedOnce):
    """`(queries, keys, values, *masks)`. Neighbouring heads may share their keys and values.

    The masks apply in turn: one of floats is added to the scores, and one of bools keeps them where
    it is true, and else puts `fill`. `scale` is by default 1 / sqrt(features). Probabilities that
    would be NaN are zeros with `zero_if_nan`, or with `zero_if_masked` if the last mask, of floats,
    leaves their query no key. With `has_sinks`, a last operand `[heads, 1, 1]` is one more score
    for each query, which has no value.
    """

    scale: float | None = None
    softcap: float = 0
    zero_if_masked: bool = False
    zero_if_nan: bool = False
    fill: float = -np.inf
    has_sinks: bool = False

    def requires(self, *inputs: Node) -> Iterable[Condition]:
        steps = walk([self.expand(*inputs)], inputs.__contains__)
        return (condition for step in steps for condition in step.conditions)

    def expand(self, *inputs: Node) -> Node:
        queries, keys, values, *rest = inputs
        return _grouped_product(self.probabilities(queries, keys, *rest), values)

    def masks(self, rest: Sequence[Node]) -> Sequence[Node]:
        """Of the operands after the values."""
        return rest[: len(rest) - self.has_sinks]

    def may_be_zero(self, *masks: Node) -> Node:
        """For which queries probabilities that would be NaN are zeros."""
        if self.zero_if_masked and masks and not self.zero_if_nan:
            return apply("eq", build.reduce("max", masks[-1], [-1]), -np.inf)
        return build.constant(self.zero_if_nan)

    def scores(self, queries: Node, keys: Node, *masks: Node) -> Node:
        usual = div(1, apply("sqrt", build.like(queries.shape[-1], queries)))
        sums = _grouped_product(queries, build.move_axis(keys, -1, -2))
        y = mul(sums, usual if self.scale is None else self.scale)
        y = mul(apply("tanh", div(y, self.softcap)), self.softcap) if self.softcap else y
        for mask in masks:
            is_bias = mask.dtype != BOOL
            y = build.add(y, build.cast(mask, y.dtype)) if is_bias else where(mask, y, self.fill)
        return y

    def probabilities(self, queries: Node, keys: Node, *rest: Node) -> Node:
        masks = self.masks(rest)
        scores = self.scores(queries, keys, *masks)
        sinks = (build.cast(x, scores.dtype) for x in rest[len(masks) :])
        columns = [scores, *(build.broadcast(x, (*scores.shape[:-1], 1)) for x in sinks)]
        y = Softmax(scores.rank - 1)(build.concat(columns, -1))
        y = build.narrow(y, -1, 0, scores.shape[-1])
        if self.zero_if_nan:
            return where(apply("eq", y, y), y, 0)
        return where(self.may_be_zero(*masks), 0, y) if self.zero_if_masked and masks else y


def _grouped_product(a: Node, b: Node) -> Node:
    if not a.rank == b.rank == 4 or a.shape[1] in (1, b.shape[1]):
        return MatMul()(a, b)
    batch, heads, rows, depth = a.shape
    y = MatMul()(reshape(a, (batch, b.shape[1], heads // b.shape[1] * rows, depth)), b)
    return reshape(y, (y.shape[0], heads, rows, b.shape[3]))
