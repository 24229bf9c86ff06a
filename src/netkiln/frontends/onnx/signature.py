"""A model's inputs and outputs as tensors of known rank, which is all that a graph has.

The pins tell what the model leaves to each call: a rank, a sequence's length, whether an optional
is empty, and whether an input replaces its initialiser.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, TypeProto, ValueInfoProto

from netkiln.frontends.onnx import packing, structure, text
from netkiln.frontends.onnx.files import element_type
from netkiln.frontends.onnx.values import Nothing, Pieces, Rows, Tensors, Value
from netkiln.frontends.pins import EVERY_INPUT, Pins, check_shapes, pinned_values
from netkiln.frontends.static import ValueNeededError
from netkiln.ir import Node, TensorType, dims
from netkiln.ir.errors import Error, InputError, SizeError, UnsupportedError
from netkiln.ir.features import Container
from netkiln.ir.feeds import as_array
from netkiln.ir.types import ValueType
from netkiln.runtime.containers import item_name
from netkiln.runtime.features import codes

#: Before this version of the format every initialiser had to be listed as an input.
FIRST_WITH_OVERRIDES = 4


class Inputs:
    """`free` are a graph's inputs, and `fixed` the constants that pinned inputs become."""

    def __init__(self, model: ModelProto, pins: Pins) -> None:
        self._pins, self._values = pins, dict(pins.values)
        for name, words in text.input_vocabularies(model).items():
            if name in self._values:
                self._values[name] = codes(name, as_array(name, self._values[name]), words)
        self._tensors: list[ValueInfoProto] = []
        #: The names of each sequence's items. An empty optional has None.
        self._members: dict[str, list[str] | None] = {}
        self._undecided: dict[str, ValueType] = {}
        self._order: list[str] = []
        shapes = pins.shapes if isinstance(pins.shapes, Mapping) else {}
        self._shapes = check_shapes([*shapes, EVERY_INPUT], pins.shapes)

        stored = structure.initialisers(model.graph)
        can_override = model.ir_version >= FIRST_WITH_OVERRIDES
        overridable = []
        for info in model.graph.input:
            try:
                if info.name not in stored or (can_override and self._rank(info.name) is not None):
                    self._add(info)
                elif can_override:
                    overridable.append(info.name)
            except Error as error:
                raise type(error)(f"input {info.name!r}: {error}") from None
        self.overridable = tuple(overridable)
        try:
            self.free, self.fixed = self._pinned(model, pins.untied)
        except SizeError as error:
            try:
                self.free, self.fixed = self._pinned(model, untied=True)
            except SizeError:
                raise error from None

    def _pinned(self, model: ModelProto, untied: bool) -> tuple[dict[str, Node], dict[str, Node]]:
        types = structure.read_inputs(model.graph, self._tensors, untied)
        pins = replace(self._pins, values=self._values)
        return pinned_values(types | structure.seed_input(model), pins)

    def _rank(self, name: str) -> int | None:
        if name in self._values:
            return as_array(name, self._values[name]).ndim
        return len(self._shapes[name]) if name in self._shapes else dict(self._pins.ranks).get(name)

    def _add(self, info: ValueInfoProto) -> None:
        name, (containers, tensor) = info.name, _unwrapped(info.type)
        if tensor is None or "sequence" in containers[:-1]:
            raise UnsupportedError(
                "only tensors, sequences of them and optionals are supported; "
                "export the model with a tensor in its place"
            )
        if containers:
            element_type(tensor.elem_type)  # Only a plain tensor can stand for strings.
        declared = declared_type(info)
        self._order.append(name)
        if "optional" in containers and self._values.get(name, ()) is None:
            self._members[name] = self._values.pop(name)
        elif "sequence" in containers:
            is_known = self._spread(name)
            names = (item_name(name, i) for i in count())
            items = list(takewhile(lambda item: self._rank(item) is not None, names))
            if items or is_known:
                self._members[name] = items
                self._order += items
                self._tensors += (_item(item, tensor, self._rank(item) or 0) for item in items)
                return
        else:
            rank = self._rank(name)
            if rank is None and EVERY_INPUT in self._shapes:
                rank = len(self._shapes[EVERY_INPUT])
            if rank is not None or not isinstance(declared, ValueType):
                self._tensors.append(_ranked(name, tensor, rank or 0))
                return
        if isinstance(declared, ValueType) and name not in self._members:
            self._undecided[name] = declared

    def _spread(self, name: str) -> bool:
        """If a sequence is given a value, give each of its items one."""
        if name in self._shapes:
            first = item_name(name, 0)
            raise InputError(f"it is a sequence, so give a shape for {first!r} and each other item")
        if name not in self._values:
            return False
        if not isinstance(items := self._values.pop(name), list | tuple):
            raise InputError(f"it is a sequence, so it takes a list, not {type(items).__name__}")
        self._values |= {item_name(name, i): x for i, x in enumerate(items)}
        return True

    @property
    def types(self) -> dict[str, TensorType]:
        """What a call must give."""
        known = {name: x.type for name, x in self.free.items()} | self._undecided
        return {name: known[name] for name in self._order if name in known} | known

    def expect_decided(self, model: str) -> None:
        if self._undecided:
            lines = (
                f"  input {name!r} {_question(name, x)}" for name, x in self._undecided.items()
            )
            raise ValueNeededError("\n".join([f"{model} leaves its inputs to each call:", *lines]))

    def containers(self, tensors: Mapping[str, Node]) -> dict[str, Value]:
        """The sequences and the empty optionals, made of `tensors`."""
        return {
            name: Nothing() if items is None else Tensors(tuple(tensors[x] for x in items))
            for name, items in self._members.items()
        }


def _question(name: str, declared: ValueType) -> str:
    empty = f"; if it is empty, give it the value None (--value {name}=null)"
    if "sequence" in declared.containers:
        first, second = item_name(name, 0), item_name(name, 1)
        question = f"is a sequence; give a shape for each item: {first!r}, {second!r} and so on"
    else:
        question = "is optional" if declared.containers else "has no declared shape"
    return question + empty * ("optional" in declared.containers)


def _unwrapped(declared: TypeProto) -> tuple[tuple[str, ...], Any]:
    """The containers around a type, and the tensor type within them if there is one."""
    containers: tuple[str, ...] = ()
    while (kind := declared.WhichOneof("value")) in ("optional_type", "sequence_type"):
        containers += (kind.removesuffix("_type"),)
        declared = getattr(declared, kind).elem_type
    return containers, declared.tensor_type if kind == "tensor_type" else None


def _ranked(name: str, tensor: Any, rank: int) -> ValueInfoProto:
    """An input of the type `tensor`, which has `rank` open axes if it declares no shape."""
    info = ValueInfoProto(name=name, type=TypeProto(tensor_type=tensor))
    for _ in range(0 if tensor.HasField("shape") else rank):
        info.type.tensor_type.shape.dim.add()
    return info


def _item(name: str, tensor: Any, rank: int) -> ValueInfoProto:
    """A sequence's items may differ, whatever it declares, so all their sizes are their own."""
    return _ranked(name, TypeProto.Tensor(elem_type=tensor.elem_type), rank)


def declared_type(info: ValueInfoProto) -> TensorType:
    """What the model says of a value, as far as it says anything."""
    containers, tensor = _unwrapped(info.type)
    tensor = tensor or TypeProto.Tensor()
    dtype = structure.stored_type(tensor.elem_type or TensorProto.FLOAT)
    sizes = (
        d.dim_value if d.dim_value > 0 else dims.size(d.dim_param or "?") for d in tensor.shape.dim
    )
    shape = tuple(sizes) if tensor.HasField("shape") else None
    if containers or shape is None:
        return ValueType(dtype, shape, containers)
    return TensorType(dtype, shape)


def output_tensors(values: Mapping[str, Value]) -> tuple[dict[str, Node], dict[str, Container]]:
    """The tensors that hold the model's outputs, and how they hold those that are not tensors."""
    outputs: dict[str, Node] = {}
    containers: dict[str, Container] = {}
    for name, value in values.items():
        own = {name: packing.empty(np.dtype(np.float32), (0,))}
        match value:
            case Node():
                own = {name: value}
            case Tensors(items) if items:
                own = {item_name(name, i): x for i, x in enumerate(items)}
                containers[name] = Container("items", tuple(own))
            case Pieces(data, counts, axis):
                own = {name: data, f"{name}.counts": counts}
                containers[name] = Container("pieces", tuple(own), axis)
            case Nothing():
                containers[name] = Container("nothing", (name,))
            case _:
                own = {name: value.data} if isinstance(value, Rows) else own
                containers[name] = Container("rows", (name,))
        for taken in own.keys() & values.keys() - {name}:
            raise UnsupportedError(
                f"output {name!r} needs the name of output {taken!r}; rename one"
            )
        outputs |= own
    return outputs, containers
