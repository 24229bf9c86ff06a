"""A copy of a model that holds only the weights which calls with an empty tensor can use.

A weight that is left out keeps its type and shape, and is read back as ones.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from netkiln.frontends.onnx import files as onnx_files
from netkiln.frontends.onnx.large_tensors import set_external
from netkiln.frontends.onnx.scores import ML
from netkiln.frontends.onnx.structure import every_node
from netkiln.ir import Graph, dims
from netkiln.ir.errors import Error

_LEFT_OUT = "netkiln: left out"
_MOST_ALWAYS_KEPT = 256
#: Tensors of these types may hold sizes, positions or masks, which decide shapes, or words.
_NOT_WEIGHTS = (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL, TensorProto.STRING)
_COMPARISONS = ("Max", "Min", "Clip", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")


def files(
    given: Any, graph: Graph | None, emptied: Callable[[str], Graph], scratch: Path
) -> dict[str, bytes | Path]:
    """The model's file, and then its external data, which it writes to the folder `scratch`.

    Without its `graph`, every weight stays. `emptied` reads the model again with an open size at 0.
    """
    path = None if isinstance(given, ModelProto) else Path(given)
    model = onnx_files.load(path) if path else ModelProto()
    if path is None:
        model.CopyFrom(given)
    tensors = _tensors(model)
    kept = set(map(id, _used_if_empty(model, graph, emptied) if graph else tensors))
    # These are tables, such as a tree's, which make no sense as ones.
    kept.update(map(id, _attribute_tensors(n for n in model.graph.node if n.domain in ML)))
    with (weights := scratch / "model.pruned-weights").open("wb") as file:
        for x in tensors:
            is_large = prod(x.dims) > _MOST_ALWAYS_KEPT
            if is_large and id(x) not in kept and x.data_type not in _NOT_WEIGHTS:
                x.CopyFrom(TensorProto(name=x.name, dims=x.dims, data_type=x.data_type))
                x.doc_string = _LEFT_OUT
            elif 0 in x.dims:  # To onnx 1.19, a length of 0 means the rest of the file.
                x.CopyFrom(TensorProto(name=x.name, dims=x.dims, data_type=x.data_type))
            elif x.data_location == TensorProto.EXTERNAL or (is_large and x.HasField("raw_data")):
                offset = file.tell()
                read = onnx_files.TensorReader(path).external
                length = file.write(read(x).data if x.data_location else x.raw_data)
                set_external(x, location=weights.name, offset=offset, length=length)
    for node in model.graph.node:  # Exporters record stack traces, with their machine's paths.
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
    return {"model.onnx": model.SerializeToString(), weights.name: weights}


def load(path: Path) -> ModelProto:
    model = onnx.load(path)
    for x in _tensors(model):
        if x.doc_string == _LEFT_OUT:
            ones = np.ones(x.dims, onnx_files.element_type(x.data_type))
            x.CopyFrom(numpy_helper.from_array(ones, x.name))
            x.doc_string = _LEFT_OUT
    return model


def lacks_weights(model: ModelProto, graph: Graph) -> bool:
    """Whether `graph`, which was read from `model`, depends on a weight that was left out."""
    return any(x.doc_string == _LEFT_OUT for x in _used(model, graph, {}))


def _used_if_empty(
    model: ModelProto, graph: Graph, emptied: Callable[[str], Graph]
) -> Iterator[TensorProto]:
    """`graph` takes each size to be at least 1, so it is no guide where it has folded a comparison
    of sizes: it has `n` for `max(n, 1)`."""
    nodes = (node for node in every_node(model) if node.op_type in _COMPARISONS)
    results = (graph.tensors.get(y) for node in nodes for y in node.output)
    compares_sizes = any(y is None or not y.inputs or y.type.range for y in results)
    for name in graph.sizes:
        yield from _used(model, graph, {name: 0})
        if compares_sizes:
            with suppress(Error):  # Then the model takes no such call, or not by sizes alone.
                yield from _used(model, emptied(name), {})


def _used(model: ModelProto, graph: Graph, sizes: Mapping[str, int]) -> list[TensorProto]:
    """The weights that reach an output at these sizes. Nothing passes through an empty tensor."""
    producers = {name: node for node in model.graph.node for name in node.output}
    pending, reached = [y.name for y in model.graph.output], set()
    while pending:
        name = pending.pop()
        shape = graph.tensors[name].shape if name in graph.tensors else ()
        if name not in reached and not any(
            dims.at_most(dims.substitute(n, sizes), 0) for n in shape
        ):
            reached.add(name)
            pending += _reads(producers[name]) if name in producers else ()
    inside = _attribute_tensors(producers[name] for name in reached & producers.keys())
    stored = reached - graph.inputs.keys()
    return [*(x for x in model.graph.initializer if x.name in stored), *inside]


def _reads(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for body in (attribute.g for attribute in node.attribute):
        yield from (y.name for y in body.output)
        yield from (name for inner in body.node for name in _reads(inner))


def _tensors(model: ModelProto) -> list[TensorProto]:
    return [*model.graph.initializer, *_attribute_tensors(model.graph.node)]


def _attribute_tensors(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        yield from attribute.g.initializer
        yield from _attribute_tensors(attribute.g.node)
