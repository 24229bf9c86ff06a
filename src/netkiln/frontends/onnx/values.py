"""What an ONNX value may be besides a tensor. They all end in the importer."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from netkiln.ir import Array, Node, TensorType
from netkiln.ir.errors import UnsupportedError
from netkiln.ir.types import INT64
from netkiln.ops import build


@dataclass(frozen=True)
class Tensors:
    """A sequence whose length is known."""

    items: tuple[Node, ...] = ()


@dataclass(frozen=True)
class Rows:
    """A sequence whose length is a size. Item `i` is `data[i]`."""

    data: Node


@dataclass(frozen=True)
class Pieces:
    """A sequence whose items lie side by side on one axis of `data`, `counts[i]` wide each."""

    data: Node
    counts: Node
    axis: int


@dataclass(frozen=True)
class Nothing:
    """An empty optional. A full one is simply its contents."""


@dataclass(frozen=True)
class Text:
    """A tensor of strings, as positions in `words`. If it `has_others`, those are -1."""

    codes: Node
    words: tuple[str, ...]
    has_others: bool = False


AnySequence: TypeAlias = Tensors | Rows | Pieces
Value: TypeAlias = Node | AnySequence | Nothing | Text


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute. Each call imports it anew; `reads` are the outer values that it names.

    `declared` gives the types that it declares for its results.
    """

    call: Callable[[Sequence[Value]], list[Value]]
    reads: tuple[Value, ...]
    declared: Callable[[], list[TensorType]]


def constant(array: Array) -> Node | Text:
    if array.dtype != object:
        return build.constant(array)
    places = {word: i for i, word in enumerate(dict.fromkeys(array.flat))}
    codes = np.reshape([places[word] for word in array.flat], array.shape)
    return Text(build.constant(codes, INT64), tuple(places))


def tensors(values: Sequence[Value]) -> list[Node]:
    nodes = [x for x in values if isinstance(x, Node)]
    if len(nodes) < len(values):
        raise UnsupportedError("a sequence or an optional stands where only a tensor can")
    return nodes


def mapped(value: Value, change: Callable[[Node], Node]) -> Value:
    """`value`, with each of the tensors that hold it changed."""
    match value:
        case Node():
            return change(value)
        case Tensors(items):
            return Tensors(tuple(map(change, items)))
        case Rows(data):
            return Rows(change(data))
        case Pieces(data, counts):
            return replace(value, data=change(data), counts=change(counts))
        case Text(codes):
            return replace(value, codes=change(codes))
    return value


def parts(values: Iterable[Value]) -> list[Node]:
    """The tensors that hold `values`."""
    found: list[Node] = []

    def note(x: Node) -> Node:
        found.append(x)
        return x

    for value in values:
        mapped(value, note)
    return found


def rebuilt(values: Iterable[Value], new_parts: Iterable[Node]) -> list[Value]:
    """Values of the same kinds, held by other tensors."""
    supply = iter(new_parts)
    return [mapped(value, lambda _: next(supply)) for value in values]
