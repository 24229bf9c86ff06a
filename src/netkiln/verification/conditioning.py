"""How far rounding alone can move a model's results.

Where a model is ill-conditioned, no float32 evaluation meets the usual tolerance. The reference is
then run a few more times, with random noise of the size of rounding errors wherever a target may
round otherwise. The spread of those runs is each element's margin.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

import ml_dtypes
import numpy as np

from netkiln import ops, reference
from netkiln.ir import Array, Graph, Node, Op, TensorType
from netkiln.ir.arrays import slices
from netkiln.ir.errors import InputError
from netkiln.ir.types import is_float
from netkiln.ops.control import within_bodies
from netkiln.ops.products import matmul
from netkiln.ops.quantized import INT8_RUN, allows_int8
from netkiln.passes.affine import before_jumps
from netkiln.passes.expand import expand_layers
from netkiln.passes.streamline import is_quantized
from netkiln.runtime import spill
from netkiln.verification import tolerances

#: Each run's seed and sign. The first two are opposite, so that one crosses any step that is near.
_RUNS = ((0, 1), (0, -1), (1, 1), (2, 1), (3, 1))
#: The largest relative noise, in units of the type's epsilon. It is several times a real error,
#: since the worst of many elements must fit within the spread of a few runs.
_ELEMENT_NOISE, _SUM_NOISE, _HALF_NOISE = 8, 32, 2
#: For a rounding to int8, the noise is this many times the real error, which is half a step.
_INT8_NOISE = 4
#: The type that a target's `precision` option rounds a product's operands to.
_OPERAND_TYPES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "tf32": np.float16}
#: A large tensor repeats this many random numbers. It is a prime, so that no axis lines up with it.
_NOISE_PERIOD = 4093
#: So many elements get their noise at a time.
_NOISE_PIECE = 16 * _NOISE_PERIOD

#: These functions give an operand or a whole number, so they have no rounding error.
_SELECTING = ("min", "max", "where", "neg", "abs", "sign", "floor", "ceil", "trunc", "round")
_CORRECTLY_ROUNDED = ("mul", "div", "sqrt", "rem", "mod")
_COPYING = (ops.Bits, ops.Cast, ops.Concat, ops.Gather, ops.Pad, ops.Result, ops.Scatter)
_NO_SUMS = (ops.Map, ops.Softmax, ops.LogSoftmax, ops.Dequantize)
_finfo: Any = ml_dtypes.finfo


def margins(graph: Graph, feed: Mapping[str, Array], precision: str = "f32") -> dict[str, Array]:
    """For each output, the `margin` that `tolerances.compare` should allow its elements."""
    return Conditioning(graph, precision).margins(feed, reference.run(graph, feed))


class Conditioning:
    """A graph with noise in it. If it `is_final`, no rewrite will reorder its arithmetic."""

    def __init__(self, graph: Graph, precision: str = "f32", is_final: bool = False) -> None:
        self._precision, self._is_final = precision, is_final
        self._is_noisy = False
        #: The outputs that are noisy floats, or are decided directly from them.
        self.reached: set[str] = set()
        self._random, self._sign = np.random.default_rng(0), 1
        graph = within_bodies(graph, self._with_int8_noise) if "int8" in precision else graph
        self._graph = within_bodies(graph, lambda part: self._with_noise(_expanded(part)))

    def margins(
        self, feed: Mapping[str, Array], exact: Mapping[str, Array], tolerance: float = 0
    ) -> dict[str, Array]:
        """The margins around `exact`. There are none if the first runs stay within `tolerance`."""
        spreads = {name: np.zeros(y.shape) for name, y in exact.items()}
        has_steps = not all(is_float(y.dtype) for y in exact.values())
        for run, (seed, sign) in enumerate(_RUNS if self._is_noisy else ()):
            self._random, self._sign = np.random.default_rng(seed), sign
            # The run that truly rounds has only the real error, so what it moves is scaled up.
            gain = _INT8_NOISE if self.is_opposite and "int8" in self._precision else 1
            spill.release()
            with suppress(InputError):  # Noise may push an index or a size out of range.
                for name, y in reference.run(self._graph, feed).items():
                    if name in exact and y.shape == exact[name].shape:
                        _widen(spreads[name], y, exact[name], gain)
            within = (spreads[k] <= tolerances.allowance(y, tolerance) for k, y in exact.items())
            if tolerance and run == has_steps and all(map(np.all, within)):
                return {name: np.zeros(y.shape) for name, y in exact.items()}
        spill.release()
        return {name: _margin(spreads[name], y) for name, y in exact.items()}

    def _with_int8_noise(self, graph: Graph) -> Graph:
        """Only the products whose weights allow it have their rows rounded."""
        new: dict[Node, Node] = {}
        for node in graph.nodes:
            operands = [new[x] for x in node.inputs]
            if allows_int8(node):
                new[node] = _Int8Product(self)(*operands)
            else:
                new[node] = node.with_inputs(operands)
        return graph.mapped(new)

    def _with_noise(self, graph: Graph) -> Graph:
        if is_quantized(graph):
            kept = set(graph.nodes if self._is_final else ())
        else:
            kept = before_jumps(graph)
        new: dict[Node, Node] = {}
        noisy: set[Node] = set()
        for node in graph.nodes:
            new[node] = node.with_inputs(new[x] for x in node.inputs)
            if not is_float(node.dtype) or not node.inputs or _is_packed(node):
                continue
            reads_noise = isinstance(node.op, ops.Result) or not noisy.isdisjoint(node.inputs)
            if _rounds(node) and (reads_noise or node not in kept or not _rounds_alike(node)):
                new[node], reads_noise = self._perturbed(new[node]), True
            noisy.update([node] * reads_noise)
        self.reached = {k for k, y in graph.outputs.items() if noisy & {y, *y.inputs}}
        return graph.mapped(new)

    def _perturbed(self, node: Node) -> Node:
        """The error of a sum goes with the size of its terms, so its operands get the noise."""
        self._is_noisy = True
        if not isinstance(node.op, (*_NO_SUMS, _Int8Product)):
            is_product = isinstance(node.op, ops.Conv | ops.MatMul)
            rounded_to = _OPERAND_TYPES.get(self._precision.split("+")[0]) if is_product else None
            noise = _Noise(self, _amplitude(rounded_to or node.dtype, _SUM_NOISE))
            node = node.with_inputs(noise(x) if is_float(x.dtype) else x for x in node.inputs)
        return _Noise(self, _amplitude(node.dtype, _ELEMENT_NOISE))(node)

    @property
    def is_opposite(self) -> bool:
        """Whether this run's noise is the opposite of the first's."""
        return self._sign < 0

    def draw(self, shape: tuple[int, ...]) -> Array:
        """This run's next random numbers, from -1 to 1."""
        count = min(prod(shape), _NOISE_PERIOD)
        return np.resize(self._sign * self._random.uniform(-1, 1, count), shape)


@dataclass(frozen=True)
class _Noise(Op):
    source: Conditioning
    amplitude: float

    def infer(self, *inputs: Node) -> TensorType:
        return inputs[0].type

    def evaluate(self, *inputs: Array) -> Array:
        (x,) = inputs
        if _is_exact(x):
            return x
        noisy = np.array(x, order="C")
        factors = 1 + self.amplitude * self.source.draw((min(x.size, _NOISE_PIECE),))
        for part in np.split(noisy.reshape(-1), range(_NOISE_PIECE, x.size, _NOISE_PIECE)):
            changed = (part * factors[: part.size]).astype(x.dtype)
            np.copyto(part, changed, where=np.isfinite(changed))
        return noisy


@dataclass(frozen=True)
class _Int8Product(Op):
    """A row's noise goes with the largest value of each run, as a rounding to int8 does. Beside
    that, the errors of float32 sums are nothing.

    One run truly rounds. Beside an outlier that clears all the small values, as no noise does.
    """

    source: Conditioning

    def infer(self, *inputs: Node) -> TensorType:
        return ops.MatMul().infer(*inputs)

    def evaluate(self, *inputs: Array) -> Array:
        x, w = inputs
        largest = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[-1], INT8_RUN), -1)
        steps = (largest / 127).repeat(INT8_RUN, -1)[..., : x.shape[-1]] * (x != 0)
        if self.source.is_opposite:
            noisy = np.rint(x / steps) * steps
        else:
            noisy = (x + _INT8_NOISE / 2 * steps * self.source.draw(x.shape)).astype(x.dtype)
        return matmul(np.where(np.isfinite(noisy), noisy, x), w)


def _widen(spread: Array, y: Array, exact: Array, gain: int) -> None:
    for piece in slices(y, -1):
        spread[piece] = np.maximum(spread[piece], gain * tolerances.gaps(y[piece], exact[piece]))


def _is_packed(node: Node) -> bool:
    return isinstance(node.op, ops.BlockDequantize)


def _expanded(graph: Graph) -> Graph:
    """Packed weights stay so, since all of them together may be too large as floats."""
    return expand_layers(graph, _is_packed)


def _amplitude(dtype: np.typing.DTypeLike, epsilons: int) -> float:
    limits = _finfo(dtype)
    return float(limits.eps) * (epsilons if limits.bits > 16 else _HALF_NOISE)


def _is_exact(x: Array) -> bool:
    """Whether so many last bits are zero that nothing was rounded, as with power-of-two scales."""
    bits = np.ravel(x, "K").view(f"u{x.itemsize}")
    last_bits = max(2, 16 // max(x.size, 2))
    return not np.bitwise_or.reduce(bits).item() % (1 << last_bits)


def _rounds(node: Node) -> bool:
    match node.op:
        case ops.Map(function):
            return function not in _SELECTING
        case ops.Pool() | ops.Reduce() | ops.Cumulative():
            return node.op.combine not in _SELECTING
    return not (node.op.is_view or isinstance(node.op, _COPYING))


def _rounds_alike(node: Node) -> bool:
    """Whether every target gives the same bits. A C compiler may fuse a multiply with an add."""
    match node.op:
        case ops.Map("add" | "sub"):
            return not any(map(_is_rounded_product, node.inputs))
        case ops.Map(function):
            return function in _CORRECTLY_ROUNDED
    return isinstance(node.op, ops.Dequantize)


def _is_rounded_product(node: Node) -> bool:
    factors = (x.op.value for x in node.inputs if isinstance(x.op, ops.Constant))
    return node.op == ops.Map("mul") and not any((np.frexp(x)[0] == 0.5).all() for x in factors)


def _margin(spread: Array, y: Array) -> Array:
    """A few runs may leave an element almost still by chance. So the median spread is added: the
    tensor's, or that of a line through the element, such as its channel, if that is more."""
    if not is_float(y.dtype) or not spread.any():
        return np.where(spread > 0, np.inf, 0)
    usual = np.array(tolerances.typical_size(spread) + float(_finfo(y.dtype).smallest_subnormal))
    for axis in (axis for axis, length in enumerate(y.shape) if length > 2):
        usual = np.maximum(usual, np.median(spread, axis, keepdims=True))
    return np.asarray(spread + usual)
