"""Every size that a graph's dimensions may name, and how large those found at run time can be.

The caller gives the open sizes. A *measured* size is the value of a scalar that the graph computes,
and a loop's *counter* is the number of its trip. Memory is planned for the largest of each.
"""

from __future__ import annotations

from collections.abc import Mapping

from netkiln.ir import dims
from netkiln.ir.dims import Atom, Dim, Symbol
from netkiln.ir.graph import Graph, Nested

#: The caller's limit on the measured sizes that nothing else bounds. No model can name a size so.
CAPACITY = Symbol("#capacity", 0)


class SizeTable:
    """`names` lists the sizes that the caller gives, which are `given`, and then those `found`."""

    def __init__(self, graph: Graph) -> None:
        #: The largest value of each size found at run time, in terms of the given ones.
        self.found: dict[str, Dim] = {}
        self._note(graph)
        limited = CAPACITY in dims.symbols(*self.found.values())
        self.given = (*graph.sizes, *[CAPACITY.name] * limited)
        self.names = (*self.given, *self.found)

    def _note(self, graph: Graph) -> None:
        for measure in graph.measures:
            bound = dims.of(CAPACITY) if measure.bound is None else measure.bound
            self.found[measure.name] = self.largest(bound)
        for op in (node.op for node in graph.nodes if isinstance(node.op, Nested)):
            for name, trips in op.counters.items():
                self.found[name] = dims.maximum(self.found.get(name, 0), self.largest(trips - 1))
            for body in op.bodies:
                self._note(body)

    def is_given(self, *some: Dim) -> bool:
        return not any(symbol.name in self.found for symbol in dims.symbols(*some))

    def largest(self, dim: Dim) -> Dim:
        return largest(dim, self.found)


def largest(dim: Dim, limits: Mapping[str, Dim]) -> Dim:
    """An upper bound of `dim` without the sizes in `limits`, each of which is 0 to its limit."""
    return _extreme(dim, limits, True)


def _extreme(dim: Dim, limits: Mapping[str, Dim], high: bool) -> Dim:
    if not any(symbol.name in limits for symbol in dims.symbols(dim)):
        return dim

    def atom(x: Atom, up: bool) -> Dim:
        if isinstance(x, Symbol):
            return dims.of(x) if x.name not in limits else limits[x.name] if up else 0
        left, right = _extreme(x.left, limits, up), _extreme(x.right, limits, up)
        if x.function != "floordiv":
            return (dims.minimum if x.function == "min" else dims.maximum)(left, right)
        if right == x.right and dims.at_most(1, right):
            return left // right
        return magnitude(x.left) * (1 if up else -1)

    def magnitude(d: Dim) -> Dim:
        return dims.maximum(_extreme(d, limits, True), -_extreme(d, limits, False))

    def term(monomial: dims.Monomial, factor: int) -> Dim:
        up = high == (factor > 0)
        if len(monomial) == 1 or all(dims.at_most(0, dims.of(x)) for x in monomial):
            floors = (atom(x, up) for x in monomial)
            kept = (d if len(monomial) == 1 else dims.maximum(d, 0) for d in floors)
            return factor * dims.product(kept)
        return factor * (1 if up else -1) * dims.product(magnitude(dims.of(x)) for x in monomial)

    return dims.total(term(*pair) for pair in dims.terms(dim))
