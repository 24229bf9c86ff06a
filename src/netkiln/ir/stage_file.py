"""Stage files: a graph as an ONNX file in the domain "netkiln", which Netron opens.

A node's attributes are its operator's dataclass fields, so a new operator needs no code here.
Arrays and graphs are attributes of their own kind, and everything else is JSON. Constants are
initialisers, which move to a second file where one could not hold them.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache
from os import PathLike
from typing import Any, Protocol, TypeAlias, TypeVar, get_args, get_type_hints, runtime_checkable

import ml_dtypes
import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, TensorProto, helper, numpy_helper

from netkiln.ir.conditions import Condition
from netkiln.ir.dims import Expr
from netkiln.ir.errors import ModelError
from netkiln.ir.features import Features
from netkiln.ir.files import as_path, atomic_write
from netkiln.ir.node import Measure, Node, Op, Source
from netkiln.ir.sources import Constant, Input
from netkiln.ir.types import Array

DOMAIN = "netkiln"
FORMAT_VERSION = 1

#: A protobuf message ends at 2 GB.
MAX_EMBEDDED_BYTES = 1 << 30

_Store: TypeAlias = Callable[[Array, TensorProto], None]
_Load: TypeAlias = Callable[[TensorProto], Array]


@runtime_checkable
class Stored(Protocol):
    """What a file holds of a `Graph`, which saves itself through this module."""

    inputs: dict[str, Node]
    outputs: dict[str, Node]
    conditions: tuple[Condition, ...]
    name: str
    features: Features
    measures: tuple[Measure, ...]
    nodes: tuple[Node, ...]


_G = TypeVar("_G", bound=Stored)


def write(graph: Stored, path: str | PathLike[str]) -> None:
    path = as_path(path, "file")
    opsets = [helper.make_opsetid(DOMAIN, FORMAT_VERSION)]
    model = ModelProto(ir_version=10, producer_name="netkiln", opset_import=opsets)
    embedded, external, outside = 0, 0, []

    def store(array: Array, tensor: TensorProto) -> None:
        nonlocal embedded, external
        packed = numpy_helper.from_array(array, tensor.name)
        if embedded + array.nbytes <= MAX_EMBEDDED_BYTES or array.nbytes < 1024:
            embedded += array.nbytes
        else:
            outside.append(packed.raw_data)
            place = {"location": f"{path.name}.data", "offset": external}
            for key, value in (place | {"length": len(outside[-1])}).items():
                packed.external_data.add(key=key, value=str(value))
            external += len(outside[-1])
            packed.ClearField("raw_data")
            packed.data_location = TensorProto.EXTERNAL
        tensor.CopyFrom(packed)

    _write_graph(graph, model.graph, store)
    with atomic_write(path) as scratch:
        if outside:
            with scratch.with_name(f"{path.name}.data").open("wb") as file:
                file.writelines(outside)
        scratch.write_bytes(model.SerializeToString())


def recognises(model: ModelProto) -> bool:
    return any(entry.domain == DOMAIN for entry in model.opset_import)


def read(model: ModelProto, load: _Load, make: Callable[..., _G]) -> _G:
    """`load` gives a tensor's data, and `make` is `Graph`. The operators must be imported."""
    version = next(entry.version for entry in model.opset_import if entry.domain == DOMAIN)
    if version != FORMAT_VERSION:
        raise ModelError(f"the stage file has format {version}; this is format {FORMAT_VERSION}")
    try:
        return _read_graph(model.graph, load, make)
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        raise ModelError(f"the stage file is damaged: {error!r}") from error


def _write_graph(graph: Stored, proto: GraphProto, store: _Store) -> None:
    # The model's names need not be unique, so they only decorate the tensors' numbers.
    key = {node: f"%{i} {node.name}".strip() for i, node in enumerate(graph.nodes)}
    inputs, outputs = set(graph.inputs.values()), set(graph.outputs.values())
    proto.name, operators = graph.name, _operators()
    for kind in {type(node.op) for node in graph.nodes}:
        assert operators[kind.__name__] is kind, f"two operators are called {kind.__name__}"
    for node in graph.nodes:
        part = proto.input if node in inputs else proto.output if node in outputs else None
        shape = [dim if isinstance(dim, int) else str(dim) for dim in node.shape]
        code = helper.np_dtype_to_tensor_dtype(node.dtype)
        info = helper.make_tensor_value_info(key[node], code, shape, str(node.type))
        (proto.value_info if part is None else part).append(info)
        entry: Any
        if isinstance(node.op, Constant):
            entry = proto.initializer.add(name=key[node])
            store(node.op.value, entry)
        elif isinstance(node.op, Input):
            entry = (proto.value_info if part is None else part)[-1]
            entry.metadata_props.add(key="op", value=_dumps(node.op))
        else:
            entry = proto.node.add(domain=DOMAIN, name=node.label, doc_string=str(node.op))
            entry.input.extend(key[x] for x in node.inputs)
            entry.output.append(key[node])
            _write_op(node.op, entry, store)
        entry.metadata_props.add(key="name", value=node.name)
        entry.metadata_props.add(key="sources", value=_dumps(node.sources))
    for name, ends in (("inputs", graph.inputs), ("outputs", graph.outputs)):
        proto.metadata_props.add(key=name, value=json.dumps({k: key[x] for k, x in ends.items()}))
    proto.metadata_props.add(key="conditions", value=_dumps(graph.conditions))
    measures = [(measure.name, key[measure.node], measure.bound) for measure in graph.measures]
    proto.metadata_props.add(key="measures", value=_dumps(measures))
    if graph.features:
        proto.metadata_props.add(key="features", value=json.dumps(graph.features.encode()))


def _write_op(op: Op, proto: Any, store: _Store) -> None:
    proto.op_type = type(op).__name__
    for field in fields(op):
        value, attribute = getattr(op, field.name), proto.attribute.add(name=field.name)
        if isinstance(value, np.ndarray):
            attribute.type = AttributeProto.TENSOR
            store(value, attribute.t)
        elif isinstance(value, Stored):
            attribute.type = AttributeProto.GRAPH
            _write_graph(value, attribute.g, store)
        else:
            attribute.type, attribute.s = AttributeProto.STRING, _dumps(value).encode()


def _read_graph(proto: GraphProto, load: _Load, make: Callable[..., _G]) -> _G:
    nodes: dict[str, Node] = {}
    operators = _operators()

    def keep(key: str, node: Node, entry: Any) -> None:
        notes = _notes(entry)
        nodes[key] = replace(node, name=notes["name"], sources=_loads(notes["sources"], Source))

    def attribute(stored: AttributeProto, kind: type) -> Any:
        if stored.type == AttributeProto.TENSOR:
            return load(stored.t)
        if stored.type == AttributeProto.GRAPH:
            return _read_graph(stored.g, load, make)
        return _loads(stored.s.decode(), kind)

    for info in proto.input:
        keep(info.name, _loads(_notes(info)["op"], Input)(), info)
    for tensor in proto.initializer:
        keep(tensor.name, Constant(load(tensor))(), tensor)
    for entry in proto.node:
        if (kind := operators.get(entry.op_type)) is None:
            raise ModelError(f"the stage file uses the unknown operator {entry.op_type!r}")
        op = kind(**{a.name: attribute(a, kind) for a in entry.attribute})
        keep(entry.output[0], op(*(nodes[key] for key in entry.input)), entry)
    notes = _notes(proto)
    inputs, outputs = (
        {name: nodes[key] for name, key in json.loads(notes[part]).items()}
        for part in ("inputs", "outputs")
    )
    features = Features.decode(json.loads(notes.get("features", "{}")))
    conditions, measured = _loads(notes["conditions"], Condition), notes.get("measures", "[]")
    measures = (Measure(name, nodes[key], bound) for name, key, bound in _loads(measured, Expr))
    return make(inputs, outputs, conditions, proto.name, features, measures)


def _notes(entry: Any) -> dict[str, str]:
    return {note.key: note.value for note in entry.metadata_props}


def _operators() -> dict[str, type[Op]]:
    kinds: list[type[Op]] = [Op]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return {kind.__name__: kind for kind in reversed(kinds)}


def _dumps(value: Any) -> str:
    """JSON, with a dataclass or an element type as `{"its kind": its contents}`."""

    def encode(item: Any) -> Any:
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, np.dtype):
            return {"dtype": item.name}
        return {type(item).__name__: {f.name: getattr(item, f.name) for f in fields(item)}}

    return json.dumps(value, default=encode)


def _loads(text: str, root: type) -> Any:
    """The inverse of `_dumps`. It builds only the classes that the fields of `root` declare."""

    def decode(item: Any) -> Any:
        if isinstance(item, list):
            return tuple(map(decode, item))
        if not isinstance(item, dict):
            return item
        ((kind, contents),) = item.items()
        if kind == "dtype":
            return np.dtype(getattr(ml_dtypes, contents, contents))
        return _declared(root)[kind](**{name: decode(part) for name, part in contents.items()})

    return decode(json.loads(text))


@cache
def _declared(root: type) -> Mapping[str, Any]:
    found: dict[str, Any] = {}
    hints: list[Any] = [root]
    while hints:
        hint = hints.pop()
        if not (isinstance(hint, type) and is_dataclass(hint)):
            hints += get_args(hint)
        elif hint.__name__ not in found:
            found[hint.__name__] = hint
            hints += get_type_hints(hint).values()
            hints += hint.__subclasses__()
    return found
