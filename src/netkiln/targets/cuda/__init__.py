"""The cuda target: fused kernels, replayed as one CUDA graph."""

from netkiln.codegen import c
from netkiln.ir import Graph, Node, dims
from netkiln.runtime.build import Build
from netkiln.targets.cuda import export
from netkiln.targets.cuda.lowering import lower
from netkiln.targets.cuda.narrow import MAX_ELEMENTS
from netkiln.targets.cuda.options import Options
from netkiln.targets.cuda.runner import CudaRunner as open

__all__ = ["Options", "compile", "lower", "open", "supports"]


def supports(node: Node) -> str | None:
    if dims.bounds(node.type.size)[0] > MAX_ELEMENTS:
        return f"{node.type} has more than {MAX_ELEMENTS:,} elements"
    return c.lacks(x.dtype for x in (node, *node.inputs))


def compile(graph: Graph, options: Options) -> Build:
    return export.build(lower(graph, options), options)
