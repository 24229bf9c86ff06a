"""What a build remembers of its model for the report: how nodes connect, and their weights."""

from collections.abc import Hashable
from typing import Any

import ml_dtypes
import numpy as np

from netkiln import ops
from netkiln.ir import Graph, Node, Source, dims
from netkiln.ir.types import is_float

PATH = "outline.json"


def of(model: Graph, compiled: Graph) -> dict[str, Any]:
    """`model` is the graph as read, and `compiled` the one that the target got."""
    nodes = (node for graph in compiled.nested() for node in graph.nodes)
    products = (node for node in nodes if isinstance(node.op, ops.MatMul | ops.Conv))
    return {"steps": _steps(model), "weights": list(filter(None, map(_weights, products)))}


def _steps(graph: Graph) -> list[dict[str, Any]]:
    """The inputs, the model's nodes that depend on them, and the outputs. `reads` points back."""
    ends = {node: Source(name, "input") for name, node in graph.inputs.items()}
    owners: dict[Node, list[Hashable]] = {node: [node] for node in ends}
    last: dict[Hashable, Node] = {node: node for node in ends}
    reads: dict[Hashable, list[Hashable]] = {}
    with_results = {node.sources[:1] for node in graph.nodes if node.name and node.sources}
    for node in graph.nodes:
        given = list(dict.fromkeys(key for x in node.inputs for key in owners.get(x, ())))
        if given and not node.name and node.sources[:1] in with_results:
            owners[node] = given  # A step that shares another's inner work does not read it.
        elif given:
            key: Hashable = node.sources[0] if node.sources else node
            owners[node] = [key]
            reads.setdefault(key, []).extend(given)
            last.pop(key, None)  # A step stands where its last node does.
            last[key] = node
    number = {key: i for i, key in enumerate(last)}
    steps = []
    for key, node in last.items():
        own = Source(node.label, type(node.op).__name__)
        source = key if isinstance(key, Source) else ends.get(node, own)
        earlier = {number[x] for x in reads.get(key, ()) if number[x] < number[key]}
        steps.append(_step(source, node, sorted(earlier)))
    for name, node in graph.outputs.items():
        steps.append(_step(Source(name, "output"), node, [number[x] for x in owners.get(node, ())]))
    return steps


def _step(source: Source, node: Node, reads: list[int]) -> dict[str, Any]:
    about = {"name": source.name, "kind": source.kind, "label": str(source)}
    return about | {"type": str(node.type), "reads": reads}


def _weights(product: Node) -> dict[str, Any] | None:
    for x, w in (product.inputs, product.inputs[::-1]):
        stored = w
        while stored.op.is_view or isinstance(stored.op, ops.Cast | ops.Dequantize):
            stored = stored.inputs[0]
        is_known = isinstance(stored.op, ops.Constant | ops.BlockDequantize)
        if is_known and (count := dims.estimate(*stored.shape)):
            return {
                "name": product.sources[0].name if product.sources else product.label,
                "shape": [str(dim) for dim in w.shape],
                "count": count,
                "zeros": _zeros(stored),
                "input_bits": _width(x),
                "weight_bits": _width(stored),
                "sum_bits": _width(product),
            }
    return None


def _zeros(w: Node) -> int | None:
    """Packed weights are not unpacked to be counted."""
    return int(np.count_nonzero(w.op.evaluate() == 0)) if isinstance(w.op, ops.Constant) else None


def _width(node: Node) -> str:
    if isinstance(node.op, ops.BlockDequantize):
        return f"{node.op.fields.bits} unsigned" if node.op.fields else _width(node.inputs[0])
    if is_float(node.dtype):
        return f"{ml_dtypes.finfo(node.dtype).bits} float"  # type: ignore[no-untyped-call]
    values = node.type.range
    if values is None or values.bipolar:
        return "1 bipolar" if values else "1"
    return f"{values.bits} {'signed' if values.signed else 'unsigned'}"
