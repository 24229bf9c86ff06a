"""Scaled dot-product attention, over `[..., heads, tokens, features]`."""

from collections.abc import Iterable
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
    it is true. `scale` is by default 1 / sqrt(features). With `zero_if_masked`, a query that the
    last mask leaves no key gives zeros, and not NaN.
    """

    scale: float | None = None
    softcap: float = 0
    zero_if_masked: bool = False

    def requires(self, *inputs: Node) -> Iterable[Condition]:
        steps = walk([self.expand(*inputs)], inputs.__contains__)
        return (condition for step in steps for condition in step.conditions)

    def expand(self, *inputs: Node) -> Node:
        queries, keys, values, *masks = inputs
        return _grouped_product(self.probabilities(queries, keys, *masks), values)

    def scores(self, queries: Node, keys: Node, *masks: Node) -> Node:
        usual = div(1, apply("sqrt", build.like(queries.shape[-1], queries)))
        sums = _grouped_product(queries, build.move_axis(keys, -1, -2))
        y = mul(sums, usual if self.scale is None else self.scale)
        y = mul(apply("tanh", div(y, self.softcap)), self.softcap) if self.softcap else y
        for mask in masks:
            is_bias = mask.dtype != BOOL
            y = build.add(y, build.cast(mask, y.dtype)) if is_bias else where(mask, y, -np.inf)
        return y

    def probabilities(self, queries: Node, keys: Node, *masks: Node) -> Node:
        scores = self.scores(queries, keys, *masks)
        y = Softmax(scores.rank - 1)(scores)
        if self.zero_if_masked and masks:
            return where(apply("eq", build.reduce("max", masks[-1], [-1]), -np.inf), 0, y)
        return y


def _grouped_product(a: Node, b: Node) -> Node:
    if not a.rank == b.rank == 4 or a.shape[1] in (1, b.shape[1]):
        return MatMul()(a, b)
    batch, heads, rows, depth = a.shape
    y = MatMul()(reshape(a, (batch, b.shape[1], heads // b.shape[1] * rows, depth)), b)
    return reshape(y, (y.shape[0], heads, rows, b.shape[3]))
