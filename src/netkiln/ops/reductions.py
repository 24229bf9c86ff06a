"""Operators that combine the elements along axes. Reduced axes stay, with size 1."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from netkiln.ir import Array, Dim, DType, Node, Op, Range, TensorType, conditions, dims
from netkiln.ir.conditions import Condition
from netkiln.ir.types import BOOL, INT64, is_float
from netkiln.ops.elementwise import FUNCTIONS, as_double
from netkiln.ops.shapes import expect, expect_axis, replaced

Combine: TypeAlias = Literal["add", "mul", "min", "max"]


def identity(combine: Combine, dtype: DType) -> Array:
    """The result of combining no elements."""
    if combine in ("add", "mul"):
        return np.array(combine == "mul", dtype)
    if dtype == BOOL:
        return np.array(combine == "min")
    if is_float(dtype):
        return np.array(np.inf if combine == "min" else -np.inf, dtype)
    limits = Range.of_type(dtype)
    return np.array(limits.high if combine == "min" else limits.low, dtype)


def combined_range(combine: Combine, x: Node, count: Dim) -> Range | None:
    """The range of up to `count` elements of `x`, combined."""
    expect(x.dtype != BOOL or combine in ("min", "max"), f"cannot {combine} bool", x)
    values, (least, most) = x.type.range, dims.bounds(count)
    if values is None or combine == "mul":
        return None
    if combine == "add":
        return Range(min(values.low, 0) * most, max(values.high, 0) * most)
    return values if least > 0 else None


@dataclass(frozen=True)
class Reduce(Op):
    combine: Combine
    axes: tuple[int, ...]

    def infer(self, *inputs: Node) -> TensorType:
        (x,) = inputs
        for axis in self.axes:
            expect_axis(axis, x)
        expect(len(set(self.axes)) == len(self.axes), "an axis is reduced twice", x)
        shape = tuple(1 if axis in self.axes else dim for axis, dim in enumerate(x.shape))
        count = dims.product(x.shape[axis] for axis in self.axes)
        return TensorType(x.dtype, shape, combined_range(self.combine, x, count))

    def evaluate(self, *inputs: Array) -> Array:
        (x,) = inputs
        if all(x.shape[axis] == 1 for axis in self.axes):
            return x  # Even a lone -0 stays as it is.
        function: Any = FUNCTIONS[self.combine].numpy
        wide = np.dtype(np.float64) if is_float(x.dtype) else x.dtype
        start = identity(self.combine, wide)
        return np.asarray(
            function.reduce(x, self.axes, wide, keepdims=True, initial=start), x.dtype
        )


@dataclass(frozen=True)
class ArgReduce(Op):
    """The position of the least or greatest element: the first on a tie, and NaN wins."""

    combine: Literal["min", "max"]
    axis: int

    def infer(self, *inputs: Node) -> TensorType:
        (x,) = inputs
        expect_axis(self.axis, x)
        return TensorType(INT64, replaced(x.shape, self.axis, 1), _positions(x, self.axis))

    def requires(self, *inputs: Node) -> Iterable[Condition]:
        yield conditions.at_most(1, inputs[0].shape[self.axis], "the axis cannot be empty")

    def evaluate(self, *inputs: Array) -> Array:
        function = np.argmin if self.combine == "min" else np.argmax
        return np.asarray(function(as_double(inputs[0]), self.axis, keepdims=True), INT64)


@dataclass(frozen=True)
class Cumulative(Op):
    """Each element combined with all before it on `axis`, or with `reverse` all after it. If
    `exclusive`, the element itself is left out."""

    combine: Combine
    axis: int
    exclusive: bool = False
    reverse: bool = False

    def infer(self, *inputs: Node) -> TensorType:
        (x,) = inputs
        expect_axis(self.axis, x)
        expect(self.combine in ("add", "mul") or not self.exclusive, "it cannot be exclusive", x)
        return TensorType(x.dtype, x.shape, combined_range(self.combine, x, x.shape[self.axis]))

    def evaluate(self, *inputs: Array) -> Array:
        function: Any = FUNCTIONS[self.combine].numpy
        step = -1 if self.reverse else 1
        x = np.moveaxis(as_double(inputs[0]), self.axis, 0)[::step]
        y = function.accumulate(x)
        if self.exclusive:
            y = np.concatenate([np.full_like(y[:1], identity(self.combine, x.dtype)), y[:-1]])
        return np.asarray(np.moveaxis(y[::step], 0, self.axis), inputs[0].dtype)


@dataclass(frozen=True)
class TopK(Op):
    """The positions of the `count` greatest (or least) elements, best first.

    The lowest position comes first on a tie, and NaN counts as greater than every number.
    """

    count: Dim
    axis: int
    largest: bool = True

    def infer(self, *inputs: Node) -> TensorType:
        (x,) = inputs
        expect_axis(self.axis, x)
        return TensorType(INT64, replaced(x.shape, self.axis, self.count), _positions(x, self.axis))

    def requires(self, *inputs: Node) -> Iterable[Condition]:
        yield conditions.at_most(0, self.count, "k cannot be negative")
        yield conditions.at_most(self.count, inputs[0].shape[self.axis], "k must fit the axis")

    def evaluate(self, *inputs: Array) -> Array:
        x = as_double(inputs[0])
        if self.largest:
            backward = np.argsort(np.flip(x, self.axis), self.axis, kind="stable")
            order = x.shape[self.axis] - 1 - np.flip(backward, self.axis)
        else:
            order = np.argsort(x, self.axis, kind="stable")
        return np.take(order, np.arange(*dims.static([self.count])), self.axis).astype(INT64)


def _positions(x: Node, axis: int) -> Range:
    return Range(0, max(dims.bounds(x.shape[axis])[1] - 1, 0))
