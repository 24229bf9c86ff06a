"""Comparing two files of one network, such as a Core ML conversion and its ONNX original.

Converters rename inputs and outputs, add axes of size 1 and build a picture's scaling into the
model, so none of these counts as a difference.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from netkiln import reference
from netkiln.driver import precision
from netkiln.driver.job import Job
from netkiln.ir import Array, Graph, Shape, dims
from netkiln.ir.errors import ModelError
from netkiln.ir.feeds import fits
from netkiln.ir.types import is_float
from netkiln.runtime import features
from netkiln.verification import samples
from netkiln.verification.conditioning import Conditioning
from netkiln.verification.results import Row, Tensors, Verification, compared


@dataclass(frozen=True)
class Comparison:
    """`job` runs on its target, and `original` on the reference."""

    job: Job
    original: Graph

    @property
    def leader(self) -> Graph:
        """The model whose inputs are given: one that scales its pictures can feed one that does
        not, but not the reverse."""
        ours, theirs = self.job.graph, self.original
        return theirs if _pictures(theirs) and not _pictures(ours) else ours

    def run(
        self, feed: Mapping[str, Any] | None = None, tolerance: float | None = None
    ) -> Verification:
        """A row for each pair of outputs, on `feed` or a seeded sample."""
        leads = self.leader is self.job.graph
        follower = self.original if leads else self.job.graph
        names = _paired_inputs(self.leader, follower)
        sample = samples.take(
            self.leader if feed else _sized_like(self.leader, follower, names), feed
        )
        carried = _carried(self.leader, follower, names, sample.feed)
        theirs = samples.take(follower, carried) if leads else sample
        graph, program = self.job.graph, self.job.build(self.job.stages())
        ours = features.tensors(
            graph.features, graph.input_types, sample.feed if leads else carried
        )
        actual = _scores(graph, program.runner.run(ours))
        rounded = graph.features.rounded or self.original.features.rounded
        usual = max(program.report["tolerance"], precision.tolerance(self.original))
        if tolerance is None:
            tolerance = precision.HALF_PRECISION if rounded else usual
        # Weights that a file stores in 16 bits are as noisy as operands that a target rounds.
        noise = Conditioning(self.original, "f16" if rounded else program.precision)
        margins = noise.margins(theirs.feed, theirs.outputs, tolerance)
        rows = _rows(actual, _scores(self.original, theirs.outputs), tolerance, margins)
        return Verification(tuple(rows), tolerance)


def _pictures(graph: Graph) -> bool:
    return any(name in graph.features.pictures for name in graph.inputs)


def _regrouped(shape: Shape, wanted: Shape) -> Shape | None:
    """`shape` with axes of size 1 added or removed so that it fits `wanted`, if it can."""
    rest, result = [n for n in shape if n != 1], []
    for position, dim in enumerate(wanted):
        larger = sum(n != 1 for n in wanted[position:])
        spare = dim == 1 or (not isinstance(dim, int) and len(rest) < larger)
        result.append(1 if spare or not rest else rest.pop(0))
    clash = any(a != b and dims.is_static((a, b)) for a, b in zip(result, wanted, strict=True))
    return None if rest or clash else tuple(result)


def _paired_inputs(leader: Graph, follower: Graph) -> dict[str, str]:
    """For each input of `follower`, the one of the same name, or else the next that fits."""
    names = {name: name for name in follower.inputs if name in leader.inputs}
    for name, x in follower.inputs.items():
        for key, given in leader.inputs.items():
            alike = (
                _regrouped(given.shape, x.shape) is not None
                or _regrouped(x.shape, given.shape) is not None
            )
            if name not in names and key not in names.values() and alike:
                names[name] = key
        if name not in names and name not in follower.features.defaults:
            own = ", ".join(f"{key!r} {given.type}" for key, given in leader.inputs.items())
            raise ModelError(f"input {name!r} {x.type} of {follower.name} has no match among {own}")
    return names


def _sized_like(leader: Graph, follower: Graph, names: Mapping[str, str]) -> Graph:
    """`leader`, with the open sizes that `follower` fixes."""
    sizes = {}
    for name, key in names.items():
        wanted = leader.inputs[key].shape
        for dim, size in zip(
            wanted, _regrouped(follower.inputs[name].shape, wanted) or (), strict=False
        ):
            if (symbol := dims.as_symbol(dim)) and isinstance(size, int):
                sizes[symbol.name] = size
    return leader.bind(sizes)


def _carried(
    leader: Graph, follower: Graph, names: Mapping[str, str], feed: Mapping[str, Array]
) -> dict[str, Array]:
    """The feed that means to `follower` what `feed` means to `leader`."""
    carried = {}
    for name, key in names.items():
        x, picture, wanted = feed[key], leader.features.pictures.get(key), follower.inputs[name]
        if picture and picture.scaled in leader.tensors and name not in follower.features.pictures:
            [x] = reference.run(leader.between([key], [picture.scaled]), {key: x}).values()
        shape = x.shape if fits(x.shape, wanted.shape) else _regrouped(x.shape, wanted.shape)
        carried[name] = x.reshape(dims.static(shape or x.shape)).astype(wanted.dtype)
    return carried


def _scores(graph: Graph, outputs: Mapping[str, Array]) -> dict[str, Array]:
    """A label follows from the probabilities, and a near-tie may flip it."""
    found = graph.features.classifier
    label = found.label if found and found.probabilities in outputs else None
    return {name: y for name, y in outputs.items() if name != label}


def _rows(actual: Tensors, expected: Tensors, tolerance: float, margins: Tensors) -> list[Row]:
    """Outputs of one name pair up, and then the closest of the rest."""

    def row(a: str, b: str) -> Row:
        ours, theirs = actual[a], expected[b]
        ours = (
            ours.reshape(theirs.shape) if ours.squeeze().shape == theirs.squeeze().shape else ours
        )
        common = np.float64 if is_float(ours.dtype) or is_float(theirs.dtype) else np.int64
        got, want = {a: ours.astype(common)}, {a: theirs.astype(common)}
        return compared(a if a == b else f"{a} = {b}", got, want, tolerance, {a: margins[b]})

    found = {(a, b): row(a, b) for a in actual for b in expected}
    pairs: dict[str, str] = {}
    for a, b in sorted(found, key=lambda pair: (pair[0] != pair[1], found[pair].error)):
        if a not in pairs and b not in pairs.values():
            pairs[a] = b
    return [found[a, pairs[a]] for a in actual if a in pairs]
