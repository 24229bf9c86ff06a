"""The relative error that the numerical contract allows a build, by its precision."""

from netkiln.ir import Graph
from netkiln.ir.types import is_float
from netkiln.ops import Attention, Conv, MatMul

FULL_PRECISION = 1e-4
HALF_PRECISION = 2e-2


def tolerance(graph: Graph, precision: str = "f32") -> float:
    """What `graph` is allowed, when a build has really computed its products in `precision`."""
    nodes = [node for part in graph.nested() for node in part.nodes]
    floats = [node for node in nodes if node.inputs and is_float(node.dtype)]
    narrow = any(node.dtype.itemsize < 4 for node in floats)
    lowered = precision != "f32" and any(
        isinstance(x.op, Attention | Conv | MatMul) for x in floats
    )
    return HALF_PRECISION if narrow or lowered else FULL_PRECISION
