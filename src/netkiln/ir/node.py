"""Operators and nodes. A node is one tensor: an operator applied to other nodes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, ClassVar, Self

from netkiln.ir import dims
from netkiln.ir.conditions import Condition
from netkiln.ir.dims import Dim, Expr, Shape
from netkiln.ir.errors import ModelError
from netkiln.ir.types import Array, DType, Range, TensorType

_MAX_ELEMENTS = 1 << 56


@dataclass(frozen=True)
class Op:
    """An operator: a frozen dataclass of attributes, with a type rule and a NumPy meaning."""

    #: True if the result only re-indexes the first input.
    is_view: ClassVar[bool] = False

    def infer(self, *inputs: Node) -> TensorType:
        """The result's type. Raises `ModelError` if the inputs cannot fit."""
        raise NotImplementedError

    def requires(self, *inputs: Node) -> Iterable[Condition]:
        """What the inputs' dimensions must satisfy."""
        return ()

    def evaluate(self, *inputs: Array) -> Array:
        """The result, for an operator whose open sizes are bound."""
        raise NotImplementedError

    def bind(self, sizes: Mapping[str, Dim]) -> Self:
        """This operator with open sizes replaced in all its attributes."""
        return _bind(self, sizes) if sizes and self.is_open else self

    @property
    def is_open(self) -> bool:
        """Whether an attribute depends on an open size."""
        return bool(self.size_names)

    @cached_property
    def size_names(self) -> frozenset[str]:
        """The sizes that it mentions."""
        return size_names(self)

    def __call__(self, *inputs: Node) -> Node:
        result = self.infer(*inputs)
        if prod(n for n in result.shape if isinstance(n, int) and n > 0) > _MAX_ELEMENTS:
            raise ModelError(f"a tensor of {result} is over the limit of any memory, 2^56 elements")
        conditions = tuple(c for c in self.requires(*inputs) if not c.proven)
        for condition in conditions:
            if condition.refuted:
                given = ", ".join(str(node.type) for node in inputs)
                raise ModelError(f"{condition} (given {given})")
        return Node(self, inputs, result, conditions)


def size_names(value: Any) -> frozenset[str]:
    """The open sizes in a dimension, or anywhere in a tuple or a dataclass."""
    if isinstance(value, Expr):
        return frozenset(symbol.name for symbol in value.symbols)
    if is_dataclass(value):
        value = tuple(getattr(value, f.name) for f in fields(value))
    return frozenset().union(*map(size_names, value if isinstance(value, tuple) else ()))


def _bind(value: Any, sizes: Mapping[str, Dim]) -> Any:
    if isinstance(value, Expr):
        return dims.substitute(value, sizes)
    if isinstance(value, tuple):
        items = tuple(_bind(item, sizes) for item in value)
        return value if all(a is b for a, b in zip(items, value, strict=True)) else items
    if is_dataclass(value) and not isinstance(value, type):
        bound = {f.name: _bind(getattr(value, f.name), sizes) for f in fields(value)}
        unchanged = all(item is getattr(value, name) for name, item in bound.items())
        return value if unchanged else replace(value, **bound)
    return value


@dataclass(frozen=True)
class Source:
    """A node of the user's model, with the module path that its exporter recorded, if any."""

    name: str
    kind: str
    module: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.kind}{f' in {self.module}' if self.module else ''})"


@dataclass(frozen=True, eq=False, slots=True, match_args=False)
class Node:
    """Built by calling an operator, and matched as `Node(op, inputs)`. Equal only to itself.

    `name` is the model's own name for this tensor, if it has one; `sources` are the model's nodes
    whose work this node does.
    """

    __match_args__ = ("op", "inputs")

    op: Op
    inputs: tuple[Node, ...]
    type: TensorType
    conditions: tuple[Condition, ...] = ()
    name: str = ""
    sources: tuple[Source, ...] = ()

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def range(self) -> Range:
        assert self.type.range is not None, f"{self} is not an integer tensor"
        return self.type.range

    @property
    def label(self) -> str:
        """How messages refer to this node."""
        return str(self.sources[0]) if self.sources else self.name or type(self.op).__name__

    def with_inputs(self, inputs: Iterable[Node], op: Op | None = None) -> Node:
        """The same tensor, with its name and sources, computed from other inputs."""
        inputs, op = tuple(inputs), op or self.op
        if op is self.op and inputs == self.inputs:
            return self
        return replace(op(*inputs), name=self.name, sources=self.sources)

    def __repr__(self) -> str:
        return f"<{self.label}: {self.type}>"


@dataclass(frozen=True)
class Measure:
    """The size `name` is the value of `node`, an int64 scalar from 0 to `bound`."""

    name: str
    node: Node
    bound: Dim | None = None

    @property
    def size(self) -> Expr:
        most = dims.LARGEST_SIZE if self.bound is None else dims.bounds(self.bound)[1]
        return dims.of(dims.Symbol(self.name, 0, min(most, dims.LARGEST_SIZE)))


def base_of(view: Node) -> Node:
    """The tensor under any views."""
    while view.op.is_view:
        view = view.inputs[0]
    return view
