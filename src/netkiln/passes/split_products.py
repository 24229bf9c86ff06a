"""Unpacking packed weights a part at a time, where the reference would unpack them whole."""

from dataclasses import dataclass

from netkiln.ir import Graph, Node, Shared, TensorType, dims, rewrite
from netkiln.ir.types import FLOAT32
from netkiln.ops import BlockDequantize, Cast, Gather, MatMul, Transpose, build
from netkiln.ops.shapes import replaced

#: The weights of a part. As floats they take 4 MB.
_PART = 1 << 20


def split_products(graph: Graph) -> Graph:
    """Products go by columns, and a look-up in a table picks its rows before it unpacks them."""
    has_packed = any(isinstance(x.op, BlockDequantize) for x in graph.nodes)
    return rewrite(graph, [_by_columns, _picked_first]) if has_packed else graph


@dataclass(frozen=True)
class _DequantizeRows(BlockDequantize):
    """For rows of `length` weights that were picked at run time."""

    length: int = 0

    def infer(self, *inputs: Node) -> TensorType:
        return TensorType(FLOAT32, (inputs[0].shape[0], self.length))


def _large_matrix(w: Node, axis: int) -> tuple[BlockDequantize, tuple[Node, ...], int] | None:
    """The operator and operands under `w`, and their axis that is its `axis`, if each place along
    that can be unpacked alone."""
    while w.op in (Cast(FLOAT32), Transpose((1, 0))):
        w, axis = w.inputs[0], axis ^ isinstance(w.op, Transpose)
    op = w.op
    if type(op) is not BlockDequantize or w.rank != 2 or dims.estimate(w.type.size) <= _PART:
        return None
    if op.fields and op.fields.axis == axis:
        return None
    are_apart = all(x.shape[axis] in (1, w.shape[axis]) for x in w.inputs if x.rank)
    return (op, w.inputs, axis) if are_apart else None


def _varies(operand: Node, axis: int) -> bool:
    return operand.rank > 0 and operand.shape[axis] != 1


def _by_columns(node: Node, shared: Shared) -> Node | None:
    if node.op != MatMul() or not (found := _large_matrix(node.inputs[1], 1)):
        return None
    (x, w), (op, stored, axis), parts = node.inputs, found, []
    depth, columns = dims.static(w.shape)
    if (step := max(_PART // depth, 1)) >= columns:
        return None
    for start in range(0, columns, step):
        cut = (*[slice(None)] * axis, slice(start, start + step))
        own = op(*(build.constant(y.op.evaluate()[cut]) if _varies(y, axis) else y for y in stored))
        parts.append(MatMul()(x, own if axis else Transpose((1, 0))(own)))
    return build.concat(parts, node.rank - 1)


def _picked_first(node: Node, shared: Shared) -> Node | None:
    if node.op != Gather(0) or len(node.inputs) != 2:
        return None
    table, picks = node.inputs
    if not (found := _large_matrix(table, 0)) or found[2] != 0:
        return None
    op, stored, _ = found
    # Some block must hold every picked row, unless each has its own.
    block = op.block if _varies(stored[1], 0) else replaced(op.block, 0, dims.LARGEST_SIZE)
    unpack = _DequantizeRows(dims.static(block), op.fields, length=dims.estimate(table.shape[1]))
    picks = build.reshape(picks, (picks.type.size,))
    rows = unpack(*(Gather(0)(x, picks) if _varies(x, 0) else x for x in stored))
    return build.reshape(rows, node.shape)
