"""Float16 and bfloat16 are storage types: all arithmetic between stored tensors is float32.

A result is rounded to its own type only for a reader that needs it so: an output, a loop or a
branch, a quantiser, or a cast. This is part of a model's meaning, so it happens as it is read.
"""

from dataclasses import replace

from netkiln.ir import Graph, Node, dims
from netkiln.ir.types import FLOAT32, is_float, is_half
from netkiln.ops import (
    Bits,
    BlockDequantize,
    Cast,
    Concat,
    Constant,
    Gather,
    MatMul,
    Pad,
    Quantize,
    Scatter,
    Threshold,
    build,
)
from netkiln.ops.control import Control, within_bodies
from netkiln.ops.elementwise import Demote
from netkiln.ops.quantized import LARGE_MATRIX, unscaled


def compute_in_float32(graph: Graph) -> Graph:
    has_halves = any(is_half(node.dtype) for part in graph.nested() for node in part.nodes)
    return within_bodies(graph, _promoted) if has_halves else graph


def _promoted(graph: Graph) -> Graph:
    stored: dict[Node, Node] = {}
    unrounded: dict[Node, Node] = {}

    def operand(x: Node) -> Node:
        return unrounded.get(x) or (
            build.cast(stored[x], FLOAT32) if is_half(x.dtype) else stored[x]
        )

    for node in graph.nodes:
        if isinstance(node.op, Demote):
            result = node.with_inputs(map(operand, node.inputs), Cast(FLOAT32))
        elif isinstance(node.op, MatMul) and _is_large_matrix(w := stored[node.inputs[1]]):
            result = node.with_inputs([operand(node.inputs[0]), unscaled(w)])
        elif _takes_float32(node, any(x in unrounded for x in node.inputs)):
            result = node.with_inputs(map(operand, node.inputs))
        else:
            result = node.with_inputs(stored[x] for x in node.inputs)
        stored[node] = result
        if result.dtype != node.dtype:
            unrounded[node] = result
            stored[node] = replace(build.cast(result, node.dtype), sources=node.sources)
    return graph if all(new is old for old, new in stored.items()) else graph.mapped(stored)


def _is_large_matrix(w: Node) -> bool:
    is_stored = isinstance(w.op, Constant) and is_half(w.dtype)
    return is_stored and w.rank == 2 and dims.at_most(LARGE_MATRIX, w.type.size)


def _takes_float32(node: Node, has_unrounded: bool) -> bool:
    """What only moves elements leaves a stored tensor, such as a table of embeddings, as it is."""
    match node.op:
        case Bits() | BlockDequantize() | Control() | Quantize() | Threshold():
            return False
        case Cast(dtype):
            return has_unrounded and is_float(dtype) and dtype.itemsize >= FLOAT32.itemsize
        case Concat() | Gather() | Pad() | Scatter(_, "set"):
            return has_unrounded
    return has_unrounded or not node.op.is_view
