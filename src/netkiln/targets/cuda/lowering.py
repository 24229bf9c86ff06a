"""From a portable graph to one whose heavy nodes are the tuned kernels' own operators."""

from netkiln.ir import Graph, Node, Shared, rewrite
from netkiln.ops.control import within_bodies
from netkiln.passes import fold
from netkiln.passes.expand import expand
from netkiln.targets.cuda.kernels import product, rows
from netkiln.targets.cuda.options import Options


def lower(graph: Graph, options: Options) -> Graph:
    """Weights are packed by ordinary nodes, which fold here if they are constant."""

    def rule(node: Node, shared: Shared) -> Node | None:
        folded = fold.fold_constants(node, shared)
        return folded or rows.lower(node) or product.lower(node, options.precision)

    return within_bodies(graph, lambda part: rewrite(expand(part, rows.claims), [rule]))
