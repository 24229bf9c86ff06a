"""From a portable graph to one whose heavy nodes are the tuned kernels' own operators."""

from netkiln.ir import Graph, Node, Shared, rewrite
from netkiln.ir.types import is_float, is_half
from netkiln.ops.control import within_bodies
from netkiln.passes import fold
from netkiln.passes.expand import expand
from netkiln.targets.cuda.kernels import product, rows
from netkiln.targets.cuda.options import Options


def lower(graph: Graph, options: Options) -> Graph:
    """Weights are packed by ordinary nodes, which fold here if they are constant."""
    precision = (
        "tf32" if options.precision == "f32" and _is_half_model(graph) else options.precision
    )

    def rule(node: Node, shared: Shared) -> Node | None:
        return (
            fold.fold_constants(node, shared) or rows.lower(node) or product.lower(node, precision)
        )

    return within_bodies(graph, lambda part: rewrite(expand(part, rows.claims), [rule]))


def _is_half_model(graph: Graph) -> bool:
    """Such a model loses nothing on the tensor cores: tf32 has its digits, and float32's range."""
    ends = [x.dtype for x in (*graph.inputs.values(), *graph.outputs.values()) if is_float(x.dtype)]
    return bool(ends) and all(map(is_half, ends))
