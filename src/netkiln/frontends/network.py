"""Declaring a network in Python. Layouts are PyTorch's: images are `[batch, channels, *space]`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from netkiln.frontends.layers import activations, arithmetic, norms, windows
from netkiln.ir import DType, Graph, Node, Range, Rewriter, Shape, Source, dims
from netkiln.ir.errors import ModelError
from netkiln.ir.types import INT32, INT64, is_float, is_integer
from netkiln.ops import MatMul, Softmax, Window, build
from netkiln.ops.quantized import narrowest
from netkiln.ops.shapes import expect
from netkiln.passes import fold

#: One number for every spatial axis, or one each.
Sizes: TypeAlias = int | Sequence[int]


class Network:
    """Make inputs, compute with the tensors that they give, and ask for the `graph`.

    Layers are called `conv1`, `conv2` and so on, unless they are given a `name`.
    """

    def __init__(self, name: str = "model") -> None:
        self.name = name
        self._rewriter = Rewriter(fold.RULES)
        self._inputs: dict[str, Node] = {}
        self._names: set[str] = set()
        self._counts: Counter[str] = Counter()

    def input(self, name: str, shape: Sequence[int | str], dtype: Any = "float32") -> Tensor:
        """A string in `shape` names a size that is left open."""
        if not all(isinstance(n, str) or (isinstance(n, Integral) and n > 0) for n in shape):
            raise ModelError(f"input {name!r}: sizes are positive integers or names, not {shape}")
        sizes = [n if isinstance(n, str) else int(n) for n in shape]
        node = build.placeholder(self._claim(name), _dtype(dtype), sizes)
        self._inputs[name] = self._rewriter.add(node)
        return Tensor(self, self._inputs[name])

    def concat(self, tensors: Sequence[Tensor], axis: int = 1, *, name: str = "") -> Tensor:
        return self._layer("Concat", name, lambda: build.concat([*map(self._node, tensors)], axis))

    def graph(self, /, **outputs: Tensor) -> Graph:
        """What `compile`, `verify` and `quantize` take, with these named outputs."""
        if not outputs:
            raise ModelError("a graph needs an output, as in `graph(scores=x)`")
        return Graph(self._inputs, {k: self._node(y) for k, y in outputs.items()}, name=self.name)

    def _layer(self, kind: str, name: str, make: Callable[[], Node]) -> Tensor:
        self._counts[kind] += 1
        while not name and f"{kind.lower()}{self._counts[kind]}" in self._names:
            self._counts[kind] += 1
        source = Source(name or f"{kind.lower()}{self._counts[kind]}", kind)
        try:
            node = make()
        except ModelError as error:
            raise ModelError(f"{source}: {error}") from None
        return Tensor(self, self._rewriter.add(node, (source,), self._claim(source.name)))

    def _claim(self, name: str) -> str:
        if name in self._names:
            raise ModelError(f"{self.name} already has a tensor called {name!r}")
        self._names.add(name)
        return name

    def _node(self, tensor: object) -> Node:
        if not isinstance(tensor, Tensor) or tensor.network is not self:
            raise ModelError(f"expected a tensor of the network {self.name!r}, not {tensor!r}")
        return tensor.node


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A value in a `Network`. Integer arithmetic widens as it must, and never overflows."""

    network: Network
    node: Node

    __array_ufunc__ = None  # So that `array * tensor` comes here.

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def conv(
        self,
        weights: Any,
        bias: Any = None,
        *,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        name: str = "",
    ) -> Tensor:
        """`weights` is `[filters, channels / groups, *window]`. Integers sum into int32."""

        def make(x: Node) -> Node:
            w = _constant(weights, x)
            expect(w.rank == x.rank > 2, "the weights must be [filters, channels, *window]", x, w)
            window = _window(x, dims.static(w.shape[2:]), stride, padding, dilation)
            return _biased(windows.conv(x, w, None, window, groups), bias, 1)

        return self._then("Conv", make, name)

    def dense(self, weights: Any, bias: Any = None, *, name: str = "") -> Tensor:
        """`weights` is `[outputs, inputs]`, and meets the last axis."""

        def make(x: Node) -> Node:
            w = _constant(weights, x)
            expect(w.rank == 2, "the weights must be [outputs, inputs]", w)
            rows = build.reshape(x, (1, *x.shape)) if x.rank == 1 else x
            y = MatMul()(rows, build.transpose(w, (1, 0)))
            return _biased(build.reshape(y, (*x.shape[:-1], w.shape[0])), bias, -1)

        return self._then("Dense", make, name)

    def batch_norm(
        self, gain: Any, bias: Any, mean: Any, variance: Any, epsilon: float = 1e-5
    ) -> Tensor:
        def make(x: Node) -> Node:
            g, b, m, v = (_constant(values, _floats(x)) for values in (gain, bias, mean, variance))
            return norms.batch_norm(x, g, b, m, v, epsilon)

        return self._then("BatchNorm", make)

    def max_pool(self, size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> Tensor:
        """The stride is by default the size."""
        window = partial(_window, size=size, stride=stride or size, padding=padding)
        return self._then("MaxPool", lambda x: windows.max_pool(x, window(x)))

    def average_pool(self, size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> Tensor:
        """Of floats. The padding counts, as zeros."""
        window = partial(_window, size=size, stride=stride or size, padding=padding)
        pool = partial(windows.average_pool, count_padding=True)
        return self._then("AveragePool", lambda x: pool(_floats(x), window(x)))

    def sum(self, *axes: int) -> Tensor:
        """The axes remain, with size 1."""

        def make(x: Node) -> Node:
            return _exact(lambda wide: build.reduce("add", wide, axes), x)

        return self._then("Sum", make)

    def mean(self, *axes: int) -> Tensor:
        """Of floats. The axes remain, with size 1."""
        return self._then("Mean", lambda x: arithmetic.mean(_floats(x), axes))

    def relu(self) -> Tensor:
        return self._then("Relu", activations.relu)

    def sigmoid(self) -> Tensor:
        return self._then("Sigmoid", partial(build.apply, "sigmoid"))

    def tanh(self) -> Tensor:
        return self._then("Tanh", partial(build.apply, "tanh"))

    def gelu(self) -> Tensor:
        return self._then("Gelu", lambda x: activations.gelu(_floats(x)))

    def softmax(self, axis: int = -1) -> Tensor:
        return self._then("Softmax", lambda x: Softmax(build.axis_of(x, axis))(x))

    def clip(self, low: float, high: float, *, name: str = "") -> Tensor:
        """Integers come out in the narrowest type that holds both limits: int8, if it does."""

        def make(x: Node) -> Node:
            expect(low <= high, f"the limits {low} and {high} must ascend", x)
            limits = (x, _constant(low, x), _constant(high, x))
            y = _exact(build.clip, *limits)
            if not is_integer(x.dtype):
                return y
            small = low >= -128 and high <= 127
            return build.cast(y, np.int8 if small else narrowest(Range(int(low), int(high))))

        return self._then("Clip", make, name)

    def round(self) -> Tensor:
        """To the nearest whole number, and on a tie to the even one."""
        return self._then("Round", partial(build.apply, "round"))

    def cast(self, dtype: Any) -> Tensor:
        """Integers wrap. Floats round toward zero, and saturate."""
        return self._then("Cast", lambda x: build.cast(x, _dtype(dtype)))

    def reshape(self, *shape: int) -> Tensor:
        """One size may be -1, for all that is left."""

        def make(x: Node) -> Node:
            known = dims.product(n for n in shape if n != -1)
            expect(shape.count(-1) < 2 and dims.at_most(1, known), f"{shape} is no shape", x)
            return build.reshape(x, (x.type.size // known if n == -1 else n for n in shape))

        return self._then("Reshape", make)

    def flatten(self) -> Tensor:
        """As `[batch, everything else]`."""
        shape = (*self.shape[:1], dims.product(self.shape[1:]))
        return self._then("Flatten", lambda x: build.reshape(x, shape))

    def transpose(self, *order: int) -> Tensor:
        return self._then("Transpose", lambda x: build.transpose(x, order))

    def __add__(self, other: Any) -> Tensor:
        return self._arithmetic("Add", "add", self, other)

    def __sub__(self, other: Any) -> Tensor:
        return self._arithmetic("Sub", "sub", self, other)

    def __rsub__(self, other: Any) -> Tensor:
        return self._arithmetic("Sub", "sub", other, self)

    def __mul__(self, other: Any) -> Tensor:
        return self._arithmetic("Mul", "mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> Tensor:
        return self._arithmetic("Div", "div", self, other)

    def __rshift__(self, bits: Any) -> Tensor:
        """Divides by a power of two, rounding down."""
        return self._arithmetic("Shift", "shr", self, bits)

    def __repr__(self) -> str:
        return f"<Tensor {self.node.name!r}: {self.node.type}>"

    def _then(self, kind: str, make: Callable[[Node], Node], name: str = "") -> Tensor:
        return self.network._layer(kind, name, lambda: make(self.node))

    def _arithmetic(self, kind: str, function: str, *operands: Any) -> Tensor:
        def make(x: Node) -> Node:
            a, b = (
                self.network._node(given) if isinstance(given, Tensor) else _constant(given, x)
                for given in operands
            )
            if function == "shr":
                known = is_integer(b.dtype) and b.range.within(Range(0, 63))
                expect(known, "a shift takes integers, and from 0 to 63 bits", a, b)
                wide = INT64 if b.range.high > 31 or a.dtype.itemsize > 4 else INT32
                return build.apply("shr", build.cast(a, wide), build.cast(b, wide))
            return _exact(partial(build.apply, function), _floats(a) if function == "div" else a, b)

        return self._then(kind, make)


def _dtype(given: Any) -> DType:
    try:
        dtype: DType = np.dtype(given)
    except TypeError:
        raise ModelError(f"there is no element type {given!r}") from None
    if not (is_float(dtype) or is_integer(dtype)):
        raise ModelError(f"a tensor holds integers or floats, not {dtype.name}")
    return dtype


def _floats(x: Node) -> Node:
    expect(is_float(x.dtype), "it takes floats; for integers there are `sum`, `>>` and `cast`", x)
    return x


def _constant(values: Any, beside: Node) -> Node:
    """A copy of `values`, in the type of a float tensor or else the least signed integer type."""
    try:
        array = np.array(values)
    except ValueError as error:
        raise ModelError(f"expected an array: {error}") from None
    if is_float(beside.dtype):
        return build.constant(array.astype(_dtype(array.dtype)), beside.dtype)
    expect(is_integer(array.dtype), f"an integer tensor cannot meet {array.dtype.name}", beside)
    return build.constant(array, narrowest(Range.of_values(array) | Range(-1, 0)))


def _exact(compute: Callable[..., Node], *operands: Node) -> Node:
    """`compute` on floats as they are, and on integers in a type that its result fits."""
    if not all(is_integer(x.dtype) for x in operands):
        return compute(*operands)
    result = compute(*(build.cast(x, INT64) for x in operands))
    expect(result.range != Range.of_type(INT64), "the result could exceed 64 bits", *operands)
    small = all(x.range.within(Range.of_type(INT32)) for x in (result, *operands))
    return compute(*(build.cast(x, INT32) for x in operands)) if small else result


def _biased(y: Node, bias: Any, axis: int) -> Node:
    if bias is None:
        return y
    values, channels = _constant(bias, y), y.shape[axis]
    expect(values.shape == (channels,), f"the bias needs {channels} values", values)
    return _exact(build.add, y, build.reshape(values, (channels, *[1] * len(y.shape[axis:][1:]))))


def _window(x: Node, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = 1) -> Window:
    def per_axis(given: Sizes) -> tuple[int, ...]:
        values = list(given) if isinstance(given, Iterable) else [given] * (x.rank - 2)
        whole = len(values) == x.rank - 2 and all(isinstance(n, Integral) for n in values)
        expect(whole, f"{given!r} is neither an integer nor one for each spatial axis", x)
        return tuple(map(int, values))

    return Window(*map(per_axis, (size, stride, dilation, padding, padding)))
