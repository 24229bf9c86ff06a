"""Expanding the composites that a target does not claim."""

from collections.abc import Callable

from netkiln.ir import Graph, Node, Shared, base_of, rewrite
from netkiln.ops import Attention, BlockDequantize, Composite, Gather, Requantize, Resize
from netkiln.passes import fold, identities, layout


def expand(graph: Graph, keep: Callable[[Node], bool]) -> Graph:
    """The graph with each composite in primitives, unless `keep` holds for it."""

    def unwanted(node: Node) -> bool:
        return isinstance(node.op, Composite) and not keep(node)

    def expansion(node: Node, shared: Shared) -> Node | None:
        if isinstance(node.op, Composite) and not keep(node):
            return node.op.expand(*node.inputs)
        return None

    if not any(map(unwanted, graph.nodes)):
        return graph
    return rewrite(graph, (expansion, *fold.RULES, *identities.RULES))


def expand_layers(graph: Graph, claimed: Callable[[Node], bool] = lambda _: False) -> Graph:
    """Without the composites that hide products, weights or gathers from later rules."""
    hiding = Attention | BlockDequantize | Resize
    return expand(graph, lambda node: not isinstance(node.op, hiding) or claimed(node))


def expand_interpolation(graph: Graph) -> Graph:
    """A quantised linear resize is a requantise with pixels for its channels, which holds them
    last. In primitives it takes any order, so a processor can keep the real channels last."""

    def keep(node: Node) -> bool:
        terms = node.inputs[:-3] if isinstance(node.op, Requantize) else ()
        return len(terms) < 2 or not all(map(_is_picked, terms))

    expanded = expand(graph, keep)
    if expanded is graph:
        return graph
    return rewrite(layout.cancel_transposes(expanded), (*fold.RULES, *identities.RULES))


def _is_picked(x: Node) -> bool:
    x = base_of(x)
    return isinstance(x.op, Gather) and x.inputs[1].rank == 1
