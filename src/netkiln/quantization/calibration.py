"""Post-training int8: calibrating a model on samples, and measuring what each layer then loses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np

from netkiln import passes, reference
from netkiln.ir import Array, Graph, Node, rewrite
from netkiln.ir.errors import InputError, UnsupportedError
from netkiln.ir.feeds import count_samples
from netkiln.ir.files import as_path
from netkiln.ir.types import is_float
from netkiln.ops import Conv, MatMul
from netkiln.ops.fake_quantize import LEVELS, FakeQuantize
from netkiln.passes.expand import expand, expand_layers
from netkiln.passes.patterns import value_of
from netkiln.passes.pre_post_processing import PrePostProcessing
from netkiln.passes.streamline.pools import mean_as_sum
from netkiln.quantization.scheme import Scheme
from netkiln.runtime import progress
from netkiln.runtime.build import Runner

_BINS = 2048
#: The shares of a tensor's extremes that are tried as the ends of its range.
_SHARES = np.linspace(1, 0.3, 36)
#: Bounds the tensors that are held at one time.
_BATCH_BYTES = 32 << 20
#: Errors are measured on this many of the samples, spread evenly.
_MEASURED_SAMPLES = 64


class _Quantized(Graph):
    """`paired`, spelled in the operators that every stage knows."""

    def __init__(self, paired: Graph) -> None:
        self._paired, own = paired, _expanded(paired)
        super().__init__(
            own.inputs, own.outputs, own.conditions, own.name, own.features, own.measures
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write standard ONNX with Q/DQ pairs, which other runtimes open too."""
        from netkiln.frontends.onnx import export

        export.write(self._paired, as_path(path, "file"))


class Quantization:
    """`compile` builds a graph for the CPU, on which the samples run."""

    def __init__(
        self,
        model: Graph,
        samples: Mapping[str, Any],
        scaling: PrePostProcessing,
        compile: Callable[[Graph], Runner],
    ) -> None:
        self._compile = lambda graph: compile(scaling.applied(graph))
        self._float = rewrite(passes.optimize(expand_layers(model)), [mean_as_sum])
        self._scheme = Scheme(self._float)
        if not self._scheme.layers:
            raise UnsupportedError(f"{model.name} has nothing to quantise: {_lack(self._float)}")
        self._samples, self.count = _stacks(samples)
        self._new = self._scheme.applied(self._calibrate())
        self._paired = self._float.mapped(self._new)
        self.graph: Graph = _Quantized(self._paired)

    def errors(self) -> dict[str, list[dict[str, Any]]]:
        """A row a layer and a row an output. An error is a share of the root mean square."""
        layers = self._scheme.layers
        outputs = {name: y for name, y in self._float.outputs.items() if is_float(y.dtype)}
        inputs, results = [x.inputs[0] for x in layers], [*layers.values(), *outputs.values()]
        pairs = [self._new[x].inputs[0].op for x in layers]
        chosen = np.unique(np.linspace(0, self.count - 1, _MEASURED_SAMPLES).round().astype(int))
        exact = _Probe(self._float, inputs + results, self._compile)
        rough = _Probe(self._paired, [self._new[y] for y in results], self._compile)
        sums = np.zeros((len(inputs) + len(results), 2))
        agreeing: list[list[float]] = [[] for _ in outputs]
        for feed, expected in exact.batches({k: x[chosen] for k, x in self._samples.items()}):
            alone = (op.evaluate(x) for op, x in zip(pairs, expected, strict=False))
            actual = [*alone, *rough.run(feed)]
            sums += [_squares(a, b) for a, b in zip(actual, expected, strict=True)]
            for i, same in enumerate(agreeing, len(actual) - len(outputs)):
                a, b = (x.reshape(len(x), -1).argmax(1) for x in (actual[i], expected[i]) if x.size)
                same.extend(a == b)
        errors = list(map(_relative, sums.tolist()))
        rows = [
            {
                "name": node.sources[0].name if node.sources else node.label,
                "weights": list(node.inputs[1].shape),
                "input_range": list(op.limits) if isinstance(op, FakeQuantize) else None,
                "weight_error": self._weight_error(node),
                "input_error": errors[i],
                "output_error": errors[len(layers) + i],
            }
            for i, (node, op) in enumerate(zip(layers, pairs, strict=True))
        ]
        ends = zip(outputs, errors[2 * len(layers) :], agreeing, strict=True)
        return {
            "layers": rows,
            "outputs": [
                {"name": name, "error": error, "same_top_1": float(np.mean(same))}
                for name, error, same in ends
            ],
        }

    def _weight_error(self, layer: Node) -> float:
        weights, exact = self._new[layer].inputs[1], value_of(layer.inputs[1])
        operands = [x.op.evaluate() for x in weights.inputs]
        assert exact is not None
        return _relative(_squares(reference.evaluate(weights, operands, {}), exact))

    def _calibrate(self) -> dict[Node, FakeQuantize]:
        """One pass over the samples finds each tensor's extremes, and a second its histogram."""
        tensors = self._scheme.calibrated
        probe = _Probe(self._float, tensors, self._compile)
        lows, highs = np.zeros((2, len(tensors)))
        for _, values in probe.batches(self._samples):
            lows = np.minimum(lows, [x.min(initial=0) for x in values])
            highs = np.maximum(highs, [x.max(initial=0) for x in values])
        for node, span in zip(tensors, highs - lows, strict=True):
            if not span <= np.finfo(np.float32).max:
                raise InputError(
                    f"{node.label} is not finite on the samples, so it has no range. "
                    "Check the samples for NaN and infinities, and check their scale"
                )
        counts = np.zeros((len(tensors), _BINS))
        for _, values in probe.batches(self._samples):
            for row, x, low, high in zip(counts, values, lows, highs, strict=True):
                row += _histogram(x, low, high)
        return dict(zip(tensors, map(_best_range, counts, lows, highs), strict=True))


class _Probe:
    """Computes some tensors of a graph on the CPU."""

    def __init__(
        self, graph: Graph, tensors: Sequence[Node], compile: Callable[[Graph], Runner]
    ) -> None:
        outputs = {f"netkiln probe {i}": node for i, node in enumerate(tensors)}
        graph = _expanded(graph.with_outputs(outputs))
        features = replace(graph.features, classifier=None)
        graph = Graph(
            graph.inputs, graph.outputs, graph.conditions, graph.name, features, graph.measures
        )
        self._program = compile(graph)

    def run(self, feed: Mapping[str, Array]) -> list[Array]:
        return list(self._program.run_many(feed).values())

    def batches(
        self, samples: Mapping[str, Array]
    ) -> Iterator[tuple[dict[str, Array], list[Array]]]:
        start, size, count = 0, 1, len(next(iter(samples.values())))
        with progress.task("Running the samples", count, lambda: start):
            while start < count:
                feed = {name: x[start : start + size] for name, x in samples.items()}
                yield feed, (values := self.run(feed))
                start += size
                size = max(_BATCH_BYTES // max(sum(x[0].nbytes for x in values), 1), 1)


def _lack(graph: Graph) -> str:
    """Why a graph has no layer to quantise."""
    outer, *inner = (
        [node for node in part.nodes if isinstance(node.op, Conv | MatMul)]
        for part in graph.nested()
    )
    if any(not is_float(node.dtype) for node in outer):
        return "its layers are already quantised"
    if any(inner):
        return "its layers are inside loops or branches, which stay in floating point"
    return "no convolution or matrix product has constant floating-point weights"


def _expanded(graph: Graph) -> Graph:
    return expand(graph, lambda node: not isinstance(node.op, FakeQuantize))


def _stacks(samples: Mapping[str, Any]) -> tuple[dict[str, Array], int]:
    if not isinstance(samples, Mapping):
        raise InputError("the samples must be a mapping from input names to arrays")
    try:
        stacks = {name: np.asarray(x) for name, x in samples.items()}
    except (ValueError, TypeError) as error:
        raise InputError(f"the samples are not arrays: {error}") from None
    return stacks, count_samples(stacks, least=1)


def _histogram(x: Array, low: float, high: float) -> Array:
    """Zeros are left out: they are exact in any range."""
    if low == high:
        return np.zeros(_BINS)
    bins = ((x.ravel() - low) * ((_BINS - 0.5) / (high - low))).astype(np.intp)
    counts = np.bincount(bins, minlength=_BINS)
    counts[int(-low * ((_BINS - 0.5) / (high - low)))] -= x.size - np.count_nonzero(x)
    return np.maximum(counts, 0)


def _best_range(counts: Array, low: float, high: float) -> FakeQuantize:
    """The levels with the least squared error, of rounding within them and clipping outside."""
    values = np.linspace(low, high, _BINS)
    lows, highs = _SHARES[:, None] * low, _SHARES[:, None] * high
    below, above = (np.maximum(x, 0) ** 2 @ counts for x in (lows - values, values - highs))
    rounding = ((highs.T - lows) / LEVELS.high) ** 2 / 12 * counts.sum()
    i, j = np.unravel_index(np.argmin(rounding + below[:, None] + above), rounding.shape)
    return FakeQuantize.covering(lows[i, 0], highs[j, 0])


def _squares(actual: Array, expected: Array) -> tuple[float, float]:
    wanted = expected.astype(np.float64).ravel()
    return float((gap := actual.ravel() - wanted) @ gap), float(wanted @ wanted)


def _relative(squares: Sequence[float]) -> float:
    return float(np.sqrt(squares[0] / squares[1])) if squares[1] else float(squares[0] > 0)
