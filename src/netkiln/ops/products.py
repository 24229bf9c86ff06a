"""Matrix products, convolutions and pools.

Images are channels-last, `[batch, *space, channels]`, and convolution weights are
`[*window, channels in a group, filters]`. Importers transpose around these operators, and the
layout rewrites cancel the transposes. Products of integers of up to 16 bits give int32.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Literal

import numpy as np

from netkiln.ir import Array, Dim, DType, Node, Op, Range, Shape, TensorType, conditions, dims
from netkiln.ir.arrays import slices
from netkiln.ir.conditions import Condition
from netkiln.ir.sources import Constant
from netkiln.ir.types import INT32, INT64, is_float, is_integer
from netkiln.ops.elementwise import FUNCTIONS, as_double
from netkiln.ops.movement import Pad
from netkiln.ops.reductions import combined_range, identity
from netkiln.ops.shapes import broadcast_shapes, broadcasts, expect

#: A large matrix is widened a piece at a time. BLAS is slow on a narrower piece than this.
_LEAST_COLUMNS = 128


@dataclass(frozen=True)
class Window:
    """How a window slides over the spatial axes. `before` and `after` are padding."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((n - 1) * d + 1 for n, d in zip(self.size, self.dilations, strict=True))

    @property
    def is_padded(self) -> bool:
        return any(pad != 0 for pad in self.before + self.after)

    @property
    def padding(self) -> Pad:
        return Pad((0, *self.before, 0), (0, *self.after, 0))

    def padded(self, space: Shape) -> Shape:
        return tuple(map(dims.total, zip(self.before, space, self.after, strict=True)))

    def positions(self, space: Shape) -> Shape:
        """The output's spatial shape, for an input whose spatial shape is `space`."""
        axes = zip(self.padded(space), self.spans, self.strides, strict=True)
        return tuple((n - span) // stride + 1 for n, span, stride in axes)

    def check(self, x: Node) -> None:
        parts = (self.size, self.strides, self.dilations, self.before, self.after)
        complete = all(len(part) == x.rank - 2 for part in parts)
        expect(complete, "the window, strides, dilations and pads must match the input's rank", x)
        positive = all(n > 0 for n in self.size + self.strides + self.dilations)
        expect(positive, "the window, strides and dilations must be positive", x)

    def requires(self, x: Node) -> Iterator[Condition]:
        for pad in self.before + self.after:
            yield conditions.at_most(0, pad, "padding cannot be negative")
        for span, count in zip(self.spans, self.padded(x.shape[1:-1]), strict=True):
            yield conditions.at_most(span, count, "the window must fit in the padded input")

    def taps(self, x: Array, fill: Array) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Each place in the window, with what it sees from every position."""
        counts = dims.static(self.positions(x.shape[1:-1]))
        padded = self.padding.evaluate(x, fill) if self.is_padded else x
        for tap in itertools.product(*map(range, self.size)):
            axes = zip(tap, self.dilations, self.strides, counts, strict=True)
            cuts = (slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes)
            yield tap, padded[(slice(None), *cuts)]


def product_dtype(a: DType, b: DType) -> DType:
    if is_float(a):
        return a
    widest = max(a.itemsize, b.itemsize)
    return INT32 if widest <= 2 else a if a == b else INT32 if widest == 4 else INT64


def _product_type(x: Node, w: Node, shape: Shape, terms: Dim, padded: bool) -> TensorType:
    """The type of sums of `terms` products, each with the weights of one column of `w`."""
    integers = is_integer(x.dtype) and is_integer(w.dtype)
    alike = is_float(x.dtype) and x.dtype == w.dtype
    expect(integers or alike, "the element types must match", x, w)
    if not integers:
        return TensorType(x.dtype, shape)
    values = x.range | Range(0, 0) if padded else x.range
    if isinstance(w.op, Constant) and w.dtype.itemsize <= 4 and w.op.value.size:
        columns = w.op.evaluate().reshape(-1, *dims.static((terms, w.shape[-1])))
        ups = np.maximum(columns, 0).sum(1, dtype=INT64).astype(object)
        downs = np.minimum(columns, 0).sum(1, dtype=INT64).astype(object)
        low = (ups * values.low + downs * values.high).min()
        high = (ups * values.high + downs * values.low).max()
    else:
        corners = [a * b for a in (values.low, values.high) for b in (w.range.low, w.range.high)]
        low, high = (dims.bounds(terms)[1] * pick(0, *corners) for pick in (min, max))
    return TensorType(product_dtype(x.dtype, w.dtype), shape, Range(low, high))


def _summable(a: Array, b: Array) -> tuple[Array, Array]:
    """The operands in a type that BLAS multiplies, where that loses nothing."""
    if is_float(a.dtype):
        return as_double(a), as_double(b)
    exact = np.float64 if a.itemsize + b.itemsize <= 4 else INT64
    return a.astype(exact), b.astype(exact)


def _narrowed(sums: Array, a: Array, b: Array) -> Array:
    return (sums if is_float(a.dtype) else sums.astype(INT64)).astype(
        product_dtype(a.dtype, b.dtype)
    )


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`. NumPy would read a lone matrix `b` again for each matrix of `a`."""
    if b.ndim > 2:
        return np.asarray(a @ b)
    rows = a.reshape(prod(a.shape[:-1]), a.shape[-1])
    return np.reshape(rows @ b, (*a.shape[:-1], b.shape[-1]))


@dataclass(frozen=True)
class MatMul(Op):
    """`[..., m, k] x [..., k, n]`, with the leading axes broadcast."""

    def infer(self, *inputs: Node) -> TensorType:
        a, b = inputs
        expect(a.rank >= 2 and b.rank >= 2, "a matrix product takes matrices", a, b)
        shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        return _product_type(a, b, shape, b.shape[-2], padded=False)

    def requires(self, *inputs: Node) -> Iterable[Condition]:
        a, b = inputs
        yield conditions.equal(a.shape[-1], b.shape[-2], "the matrices' inner sizes must agree")
        yield from broadcasts(a.shape[:-2], b.shape[:-2])

    def evaluate(self, *inputs: Array) -> Array:
        a, b = inputs
        rows, like = _summable(a, b[..., :0])
        columns = (b[piece].astype(like.dtype) for piece in slices(b, -1, _LEAST_COLUMNS))
        return np.concatenate([_narrowed(matmul(rows, piece), a, b) for piece in columns], -1)


@dataclass(frozen=True)
class Conv(Op):
    """Cross-correlation over zero padding. Each group's filters see that group's channels."""

    window: Window
    groups: int = 1

    def infer(self, *inputs: Node) -> TensorType:
        x, w = inputs
        self.window.check(x)
        fits = w.rank == x.rank and w.shape[:-2] == self.window.size
        expect(fits, f"the weights must cover a window of {list(self.window.size)}", x, w)
        divides = self.groups > 0 and w.shape[-1] % self.groups == 0
        expect(divides, f"the filters do not divide into {self.groups} groups", x, w)
        shape = (x.shape[0], *self.window.positions(x.shape[1:-1]), w.shape[-1])
        return _product_type(x, w, shape, dims.product(w.shape[:-1]), self.window.is_padded)

    def requires(self, *inputs: Node) -> Iterable[Condition]:
        x, w = inputs
        reason = "the input must have the channels that the weights expect"
        yield conditions.equal(x.shape[-1], w.shape[-2] * self.groups, reason)
        yield from self.window.requires(x)

    def evaluate(self, *inputs: Array) -> Array:
        (x, _), w = _summable(inputs[0], inputs[1][..., :0]), inputs[1]
        shape = (len(x), *dims.static(self.window.positions(x.shape[1:-1])), w.shape[-1])
        pixels, (channels, filters) = prod(shape[:-1]), w.shape[-2:]
        sums = np.zeros((self.groups, pixels, filters // self.groups), x.dtype)
        for tap, seen in self.window.taps(x, np.zeros((), x.dtype)):
            rows = seen.reshape(pixels, self.groups, channels).swapaxes(0, 1)
            weights = w[tap].reshape(channels, self.groups, filters // self.groups).swapaxes(0, 1)
            for piece in slices(weights, -1, _LEAST_COLUMNS):
                own = weights[piece].astype(x.dtype, order="C")
                sums[piece] += rows * own if channels == 1 else rows @ own
        return _narrowed(sums.swapaxes(0, 1).reshape(shape), *inputs)


@dataclass(frozen=True)
class Pool(Op):
    """Combines each channel over a window. Padding takes no part."""

    combine: Literal["add", "min", "max"]
    window: Window

    def infer(self, *inputs: Node) -> TensorType:
        (x,) = inputs
        self.window.check(x)
        shape = (x.shape[0], *self.window.positions(x.shape[1:-1]), x.shape[-1])
        pads = zip(self.window.before + self.window.after, self.window.size * 2, strict=True)
        never_empty = not self.window.is_padded or (
            set(self.window.dilations) == {1} and all(dims.at_most(p + 1, n) for p, n in pads)
        )
        values = combined_range(self.combine, x, prod(self.window.size))
        return TensorType(x.dtype, shape, values if never_empty or self.combine == "add" else None)

    def requires(self, *inputs: Node) -> Iterable[Condition]:
        return self.window.requires(inputs[0])

    def evaluate(self, *inputs: Array) -> Array:
        x = as_double(inputs[0])
        result = start = identity(self.combine, x.dtype)
        for _, seen in self.window.taps(x, start):
            result = FUNCTIONS[self.combine].numpy(result, seen)
        return result.astype(inputs[0].dtype)
