"""Cutting up products with packed weights, which the reference would otherwise unpack whole."""

from netkiln.ir import Graph, Node, Shared, dims, rewrite
from netkiln.ops import BlockDequantize, MatMul, build

#: The weights of a part. As floats they take 8 MB.
_PART = 1 << 21


def split_products(graph: Graph) -> Graph:
    return rewrite(graph, [_by_columns]) if any(map(_columns_a_part, graph.nodes)) else graph


def _columns_a_part(node: Node) -> int:
    """It is 0 unless `node` is a product with several parts, whose columns are packed apart."""
    match node:
        case Node(op=MatMul(), inputs=(_, Node(op=BlockDequantize((_, 1), fields)) as w)):
            depth, columns = dims.static(w.shape)
            are_apart = len(w.inputs) == 3 and not (fields and fields.axis == 1)
            step = dims.ceil_div(_PART, max(depth, 1))
            return step if are_apart and step < columns else 0
    return 0


def _by_columns(node: Node, shared: Shared) -> Node | None:
    if not (step := _columns_a_part(node)):
        return None
    (x, w), parts = node.inputs, []
    stored = [operand.op.evaluate() for operand in w.inputs]
    for start in range(0, stored[0].shape[1], step):
        own = (y[:, start : start + step] if y.ndim else y for y in stored)
        parts.append(MatMul()(x, w.op(*map(build.constant, own))))
    return build.concat(parts, node.rank - 1)
