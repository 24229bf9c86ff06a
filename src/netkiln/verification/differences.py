"""Holding one run of a model to another, and saying where they part."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from netkiln.ir import Array, Graph, Node
from netkiln.ir.types import is_float
from netkiln.ops import ArgReduce, TopK
from netkiln.verification import ties, tolerances

Tensors = Mapping[str, Array]


@dataclass(frozen=True)
class Difference:
    """A tensor that breaks the contract. `node` is the model's node that computes it."""

    stage: str
    tensor: str
    node: str
    error: float
    detail: str

    def __str__(self) -> str:
        origin = f", from {self.node}," if self.node else ""
        return f"at stage {self.stage}, {self.tensor!r}{origin} {self.detail}"


@dataclass(frozen=True)
class Ties:
    """What came of values that lay on a rounding step, and fell the other way than the model's.

    Of `samples`, the outputs of `affected` differ, and `top1_changed` have another best class.
    """

    values: int
    samples: int
    affected: int
    top1_changed: int

    def __str__(self) -> str:
        share = f"{self.affected} of {self.samples} samples ({self.affected / self.samples:.1%})"
        return f"rounding ties change {share}, and the top-1 class of {self.top1_changed}"


@dataclass(frozen=True)
class Row:
    """One stage. `error` is that of its worst element, as `tolerances.compare` measures it.

    It may exceed the tolerance in a good row, if `ties` account for all of the excess.
    """

    stage: str
    error: float
    difference: Difference | None
    ties: Ties | None = None

    @property
    def ok(self) -> bool:
        return self.difference is None


def compared(stage: str, actual: Tensors, expected: Tensors, allowed: float) -> Row:
    """Compare the tensors that both have, in the order of `expected`."""
    found = {
        k: tolerances.compare(actual[k], y, allowed) for k, y in expected.items() if k in actual
    }
    wrong = (Difference(stage, k, "", d.error, d.detail) for k, d in found.items() if not d.ok)
    return Row(stage, max((d.error for d in found.values()), default=0.0), next(wrong, None))


@dataclass(frozen=True)
class Judge:
    """A graph with its outputs for some feeds, which others are held to."""

    graph: Graph
    feeds: Sequence[Tensors]
    outputs: Sequence[Tensors]
    allowed: float

    def row(
        self, stage: str, actual: Sequence[Tensors], inside: Callable[[Tensors], Tensors]
    ) -> Row:
        """`inside` gives the other side's named tensors and decisions, for a feed."""
        rows = [
            compared(stage, a, b, self.allowed) for a, b in zip(actual, self.outputs, strict=True)
        ]
        error, count = max(row.error for row in rows), 0
        for row, feed, outputs in zip(rows, self.feeds, actual, strict=True):
            if not row.ok:
                wrong, found = self.explain(stage, feed, outputs, {**inside(feed), **outputs})
                if wrong:
                    return Row(stage, error, wrong)
                count += found
        return Row(stage, error, None, self.effect(count, actual))

    def explain(
        self, stage: str, feed: Tensors, required: Tensors, theirs: Tensors
    ) -> tuple[Difference | None, int]:
        """The first of `theirs` that is wrong, unless ties account for `required`; and the ties."""
        replay = ties.replay(self.graph, feed, theirs)
        if not replay.wrong and compared(stage, required, replay.tensors, self.allowed).ok:
            return None, replay.ties
        alike = {k: like(theirs[k], y) for k, y in replay.tensors.items() if k in theirs}
        if first := compared(stage, alike, replay.tensors, self.allowed).difference:
            return replace(first, node=_origin(self.graph.tensors[first.tensor])), replay.ties
        assert replay.wrong is not None
        node, detail = replay.wrong
        return Difference(stage, self._name(node), _origin(node), np.inf, detail), replay.ties

    def _name(self, node: Node) -> str:
        """A quantiser's levels go by the name of the tensor that they are scaled to."""
        while not node.name and self.graph.users[node]:
            node = self.graph.users[node][0]
        return node.name

    def effect(self, count: int, actual: Sequence[Tensors]) -> Ties | None:
        """A first output of rank two or more holds a sample in each row."""
        if not count:
            return None
        total = affected = changed = 0
        for got, want in zip(actual, self.outputs, strict=True):
            first = next(iter(want))
            batch = len(want[first]) if want[first].ndim > 1 else 1
            differs = np.zeros(batch, bool)
            for name, y in want.items():
                gap = abs(got[name].astype(np.float64) - y)
                far = gap > self.allowed * abs(y).max(initial=0) * is_float(y.dtype)
                differs |= far.reshape(batch, -1).any(1) if far.shape[:1] == (batch,) else far.any()
            ranked = isinstance(self.graph.outputs[first].op, TopK | ArgReduce)
            rows = (side[first].reshape(batch, -1) for side in (got, want))
            ours, theirs = (scores[:, 0] if ranked else scores.argmax(1) for scores in rows)
            total, affected = total + batch, affected + int(differs.sum())
            changed += int((differs & (ours != theirs)).sum())
        return Ties(count, total, affected, changed)


def like(given: Array, own: Array) -> Array:
    """An array in the model's type and shape, where only those are in the way."""
    if np.squeeze(given).shape == np.squeeze(own).shape or given.shape == (own.size,):
        given = given.reshape(own.shape)
    with np.errstate(all="ignore"):
        converted = given.astype(own.dtype)
    return converted if is_float(own.dtype) or (converted == given).all() else given


def _origin(node: Node) -> str:
    return str(node.sources[0]) if node.sources else ""
