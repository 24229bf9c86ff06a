"""Finding the ties behind a user's outputs, which do not show their framework's levels.

The values that lie nearest to a step are sent the other way, one by one, and those that bring the
model nearer to the user's outputs are kept. Only full agreement counts as an explanation.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netkiln import reference
from netkiln.ir import Array, Graph, Node
from netkiln.passes.streamline import is_quantizer
from netkiln.verification import ties, tolerances

#: Only values this near to a step are tried, as a share of their sizes: a few of the last places.
_NEAREST = 2e-6
#: A search ends after this many runs, or once its runs have computed this many elements.
_MAX_RUNS = 1000
_MAX_ELEMENTS = 1 << 27


class _Flip(NamedTuple):
    quantizer: Node
    place: int
    level: int


@dataclass(frozen=True)
class _Run:
    """`values` are every node's, with `flips` applied."""

    flips: tuple[_Flip, ...]
    values: Mapping[Node, Array]
    error: float
    agrees: bool

    def candidates(self, operands: Mapping[Node, Node]) -> Iterator[_Flip]:
        for quantizer, operand in operands.items():
            x = self.values[operand]
            for other in ties.around(quantizer, x, _NEAREST * tolerances.sizes(x)):
                places = np.flatnonzero(other != self.values[quantizer]).tolist()
                yield from (_Flip(quantizer, i, int(other.flat[i])) for i in places)


def count_ties(
    graph: Graph, feed: Mapping[str, Array], wanted: Mapping[str, Array], tolerance: float
) -> int:
    """How many ties must fall the other way for `graph` to give `wanted`, or else 0."""
    operands = {node: ties.operand(node) for node in graph.nodes if is_quantizer(node)}
    if not operands:
        return 0
    extra = {f"{i}{ties.OPERAND}": x for i, x in enumerate(operands.values())}
    graph = graph.with_outputs(graph.outputs | extra)

    def run(flips: tuple[_Flip, ...]) -> _Run:
        values = {}
        for node, value in reference.trace(graph, feed):
            values[node] = value
            for flip in flips:
                if flip.quantizer is node:
                    value.flat[flip.place] = flip.level  # The trace goes on from this very array.
        pairs = [(values[graph.tensors[name]], y) for name, y in wanted.items()]
        gaps = (abs(a.astype(np.float64) - b).sum() for a, b in pairs if a.shape == b.shape)
        agrees = all(tolerances.compare(a, b, tolerance).ok for a, b in pairs)
        return _Run(flips, values, float(sum(gaps)), agrees)

    best = run(())
    size = sum(value.size for value in best.values.values())
    runs = min(_MAX_RUNS, _MAX_ELEMENTS // max(size, 1))
    while True:
        helpful = {}
        for flip in best.candidates(operands):
            if (runs := runs - 1) < 0:
                return 0
            if (tried := run((*best.flips, flip))).agrees:
                return len(tried.flips)
            if tried.error < best.error:
                helpful[flip] = tried.error
        if not helpful:
            return 0
        for flip in sorted(helpful, key=helpful.__getitem__):
            best = min(best, run((*best.flips, flip)), key=lambda found: found.error)
        if best.agrees:
            return len(best.flips)
