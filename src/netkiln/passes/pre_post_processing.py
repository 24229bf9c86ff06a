"""The options of every target: raw bytes in, class indices out, and a state in between."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import Any

import numpy as np

from netkiln.ir import Array, Graph, Node, Source, dims
from netkiln.ir.errors import OptionError
from netkiln.ir.types import FLOAT32, is_float
from netkiln.ops import TopK, build
from netkiln.passes.inputs import preceded
from netkiln.passes.state import with_state


def _help(text: str) -> Any:
    return field(default=None, metadata={"help": text})


@dataclass(frozen=True)
class PrePostProcessing:
    """The model reads `(input / divide - mean) / std`, and gives its `top_k` best classes."""

    divide: float | None = _help("Take raw uint8, and divide it by this.")
    mean: str | Sequence[float] | None = _help("Then subtract this: A, or A,B,C by channel.")
    std: str | Sequence[float] | None = _help("Then divide by this: A, or A,B,C by channel.")
    top_k: int | None = _help("Give the indices of this many best classes.")
    state: str | Mapping[str, str] | None = _help(
        "Keep these from call to call: INPUT=OUTPUT,... or auto."
    )

    @staticmethod
    def split(options: Mapping[str, Any]) -> tuple[PrePostProcessing, dict[str, Any]]:
        """These options, and the others."""
        own = {name: value for name, value in options.items() if name in NAMES}
        return PrePostProcessing(**own), {
            name: value for name, value in options.items() if name not in own
        }

    def applied(self, graph: Graph) -> Graph:
        graph = graph if self.state is None else with_state(graph, self.state)
        steps = {name: getattr(self, name) for name in ("divide", "mean", "std")}
        given = {name: _numbers(name, value) for name, value in steps.items() if value is not None}
        graph = _with_raw_input(graph, given) if given else graph
        return graph if self.top_k is None else _with_top_k(graph, self.top_k)


NAMES = tuple(option.name for option in fields(PrePostProcessing))


def _numbers(option: str, value: Any) -> Array:
    try:
        numbers = np.array(value.split(",") if isinstance(value, str) else value, FLOAT32).ravel()
    except (TypeError, ValueError):
        numbers = np.zeros(0, FLOAT32)
    if not numbers.size or not np.isfinite(numbers).all() or isinstance(value, bool):
        raise OptionError(f"{option} takes a number, or one for each channel, not {value!r}")
    if option != "mean" and not numbers.all():
        raise OptionError(f"{option} cannot be zero")
    return numbers


def _with_raw_input(graph: Graph, steps: Mapping[str, Array]) -> Graph:
    scalable = {
        name: graph.inputs[name]
        for name, x in graph.features.own_inputs(graph.input_types).items()
        if is_float(x.dtype) and name not in graph.features.defaults
    }
    if len(scalable) != 1:
        has = ", ".join(f"{name!r} {x.type}" for name, x in graph.inputs.items())
        option = next(iter(steps))
        raise OptionError(f"{option} needs one floating-point input, but {graph.name} has: {has}")
    ((name, old),) = scalable.items()
    raw = build.placeholder(name, np.uint8, old.shape)
    first = (Source(next(iter(steps)), "option"),)
    x = replace(build.cast(raw, FLOAT32), sources=first)
    for option, numbers in steps.items():
        step = build.apply("sub" if option == "mean" else "div", x, _spread(option, numbers, raw))
        x = replace(step, sources=(Source(option, "option"),))
    x = x if x.dtype == old.dtype else replace(build.cast(x, old.dtype), sources=first)
    return preceded(graph, name, raw, x)


def _spread(option: str, numbers: Array, x: Node) -> Array:
    """`numbers` along the channels of `x`, which come before its other axes or after them."""
    if numbers.size == 1:
        return numbers.reshape(())
    axes = [axis for axis in sorted({0, 1, x.rank - 1}) if x.shape[axis:][:1] == (numbers.size,)]
    axes = [axis for axis in axes if axis or x.rank in (1, 3)]
    if not axes:
        raise OptionError(f"{option} has {numbers.size} values, but {x.name!r} is {list(x.shape)}")
    axis = 1 if 1 in axes else axes[-1]
    return numbers.reshape(-1, *[1] * (x.rank - 1 - axis))


def _with_top_k(graph: Graph, count: Any) -> Graph:
    classifier = graph.features.classifier
    own = graph.features.own_outputs(graph.output_types)
    names = [classifier.probabilities] if classifier else list(own)
    if len(names) != 1:
        listed = ", ".join(map(repr, names))
        raise OptionError(f"top_k needs one output of scores, but {graph.name} has: {listed}")
    scores = graph.outputs[name := names[0]]
    shape = scores.shape
    while len(shape) > 2 and shape[-1] == 1:
        shape = shape[:-1]
    most = dims.bounds(shape[-1])[1] if shape else 0
    if not isinstance(count, Integral) or isinstance(count, bool) or not 1 <= int(count) <= most:
        raise OptionError(
            f"top_k must be from 1 to the classes in {name!r} {scores.type}, not {count!r}"
        )
    scores = replace(scores, name=f"{name}:scores") if scores.inputs else scores
    best = TopK(int(count), len(shape) - 1)(build.reshape(scores, shape))
    outputs = {name: replace(best, name=name, sources=(Source("top_k", "option"),))}
    outputs |= {pair.output: graph.outputs[pair.output] for pair in graph.features.state}
    labels_only = classifier and replace(classifier, label="", probabilities="")
    features = replace(graph.features, classifier=labels_only, containers={})
    return Graph(graph.inputs, outputs, graph.conditions, graph.name, features, graph.measures)
