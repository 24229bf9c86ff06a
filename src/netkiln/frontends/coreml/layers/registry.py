"""The table of NeuralNetwork layers, and what each is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import TypeAlias, TypeVar

import numpy as np

from netkiln.frontends import static
from netkiln.frontends.coreml.context import Context
from netkiln.frontends.coreml.files import Message, enum_name, unpack
from netkiln.ir import Array, Node, Shape, dims
from netkiln.ir.errors import ModelError
from netkiln.ir.types import FLOAT32
from netkiln.ops import build
from netkiln.ops.shapes import expect
from netkiln.runtime import spill


@dataclass(frozen=True)
class Layer:
    """One layer: its parameters, its inputs and the number of its outputs."""

    params: Message
    inputs: Sequence[Node]
    outputs: int
    context: Context

    @property
    def x(self) -> Node:
        return self.input(0)

    def input(self, position: int) -> Node:
        if position >= len(self.inputs):
            raise ModelError(f"it needs at least {position + 1} inputs")
        return self.inputs[position]

    def sizes(self, position: int, otherwise: Sequence[float] = ()) -> Shape:
        """Sizes that an optional input gives in place of a parameter."""
        return static.sizes(
            self.inputs[position] if position < len(self.inputs) else list(otherwise)
        )

    def mode(self, field: str = "mode") -> str:
        return enum_name(self.params, field)

    def weights(self, stored: Message, *shape: int, axes: tuple[int, ...] = (0,)) -> Node:
        """A `WeightParams`, which may have a scale for each place on `axes`. A size may be -1."""
        if stored.float16Value:
            values = np.frombuffer(stored.float16Value, "<f2").astype(FLOAT32)
        elif stored.rawValue or stored.int8RawValue:
            values = _dequantized(stored, shape, axes)
        else:
            values = np.asarray(stored.floatValue, FLOAT32)
        self.context.rounded |= not stored.floatValue
        if values.size != prod(shape) and (-1 not in shape or not values.size):
            raise ModelError(f"it has {values.size} weights where its sizes call for {list(shape)}")
        return build.constant(spill.folded(values.reshape(shape)))

    def bias(self, count: int) -> Node | None:
        return self.weights(self.params.bias, count) if self.params.hasBias else None


def _dequantized(stored: Message, shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
    how = stored.quantization
    if stored.int8RawValue:
        codes = np.frombuffer(stored.int8RawValue, np.int8)
    else:
        count = len(stored.rawValue) * 8 // how.numberOfBits if -1 in shape else prod(shape)
        codes = unpack(np.frombuffer(stored.rawValue, np.uint8), how.numberOfBits, count, "big")
    if how.HasField("lookupTableQuantization"):
        return np.asarray(how.lookupTableQuantization.floatValue, FLOAT32)[codes]
    linear, along = how.linearQuantization, [n if i in axes else 1 for i, n in enumerate(shape)]
    scale, bias = (
        np.asarray(x, FLOAT32).reshape(along if len(x) > 1 else ())
        for x in (linear.scale, linear.bias or [0])
    )
    return np.asarray(codes.reshape(shape) * scale + bias)


def with_rank(x: Node, rank: int) -> Node:
    """`x`, with leading axes of size 1 if it has fewer than `rank`."""
    return build.reshape(x, (1,) * (rank - x.rank) + x.shape)


def per_image(x: Node, function: Callable[[Node], Node]) -> Node:
    """`function` of `[batch, channels, height, width]`, with all leading axes as the batch."""
    expect(x.rank >= 3, "the input needs channels, a height and a width", x)
    y = function(build.reshape(x, (dims.product(x.shape[:-3]), *x.shape[-3:])))
    return build.reshape(y, x.shape[:-3] + y.shape[1:])


def borders(amounts: Message) -> tuple[int, ...]:
    """Top, bottom, left and right."""
    edges = tuple(
        n for edge in amounts.borderAmounts for n in (edge.startEdgeSize, edge.endEdgeSize)
    )
    if len(edges) not in (0, 4):
        raise ModelError("its borders must be given for the height and the width")
    return edges or (0, 0, 0, 0)


Lowering: TypeAlias = Callable[[Layer], Node | Sequence[Node]]
_L = TypeVar("_L", bound=Lowering)

LAYERS: dict[str, Lowering] = {}


def layer_type(*names: str) -> Callable[[_L], _L]:
    def register(lower: _L) -> _L:
        LAYERS.update(dict.fromkeys(names, lower))
        return lower

    return register
