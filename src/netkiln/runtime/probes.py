"""Probes: further outputs of a build, which only its checks read.

Most faults leave the best class as it was, so each ranking's scores are a probe. Callers never see
one, and its name tells it from the model's own outputs.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from netkiln.ir import Array, Graph, Node, base_of, dims
from netkiln.ir.sizes import SizeTable
from netkiln.ops import ArgReduce, TopK
from netkiln.runtime.build import Runner

_PREFIX = "netkiln: the scores of "
#: A probe must be stored, which would slow a large ranking. Its many results check it well enough.
_MAX_ELEMENTS = 1 << 20

T = TypeVar("T")


def is_probe(name: str) -> bool:
    return name.startswith(_PREFIX)


def among(outputs: Mapping[str, T]) -> dict[str, T]:
    return {name: y for name, y in outputs.items() if is_probe(name)}


def without(outputs: Mapping[str, T]) -> dict[str, T]:
    return {name: y for name, y in outputs.items() if not is_probe(name)}


def name_of(ranking: Node) -> str:
    """It is the same in a whole model and in a segment of it."""
    return _PREFIX + ranking.label


def added(graph: Graph, is_segment: bool = False) -> Graph:
    """`graph` with its probes. A whole model needs none for scores that its caller has anyway."""
    own = without(graph.outputs)
    ends = () if is_segment else (*graph.inputs.values(), *own.values())
    table, visible, found = SizeTable(graph), set(map(base_of, ends)), {}
    for ranking in (node for node in graph.nodes if isinstance(node.op, TopK | ArgReduce)):
        (x,) = ranking.inputs
        is_small = table.is_given(*x.shape) and dims.estimate(*x.shape) <= _MAX_ELEMENTS
        if is_small and base_of(x) not in visible:
            found[name_of(ranking)] = x
    return graph.with_outputs(own | found) if found or own != graph.outputs else graph


@dataclass(frozen=True)
class WithoutProbes:
    """A runner that gives only the model's own outputs."""

    probed: Runner

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        return without(self.probed.run(feed))

    def run_many(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        return without(self.probed.run_many(feed))

    def profile(self, feed: Mapping[str, Any]) -> list[float]:
        return self.probed.profile(feed)
