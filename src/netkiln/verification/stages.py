"""Checking each stage of a compilation, and its result, against the reference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from os import PathLike
from typing import Any

import numpy as np

from netkiln import passes, reference
from netkiln.driver import targets
from netkiln.driver.executable import Executable
from netkiln.driver.job import Job, pins_for
from netkiln.driver.partition import partition
from netkiln.frontends.known import ValueNeededError
from netkiln.frontends.pins import Pins
from netkiln.ir import Array, Graph
from netkiln.ir.errors import InputError
from netkiln.ir.feeds import as_array, check_names
from netkiln.passes.orders import split_name
from netkiln.passes.streamline import is_quantized
from netkiln.runtime import progress
from netkiln.runtime.build import Runner
from netkiln.verification import samples, ties, tolerances, units
from netkiln.verification.differences import Difference, Judge, Row, Tensors, compared, like
from netkiln.verification.hidden_ties import guess_ties


@dataclass(frozen=True)
class Verification:
    """A row for each stage, in order, the target's last."""

    rows: tuple[Row, ...]
    tolerance: float
    #: A quantised model's layers that stay in floating point, each with the reason.
    float_layers: Mapping[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return self.first_difference is None

    @property
    def first_difference(self) -> Difference | None:
        return next((row.difference for row in self.rows if row.difference), None)

    def __bool__(self) -> bool:
        return self.ok


def verify(
    model: Any,
    target: str = "cpu",
    feed: Mapping[str, Any] | None = None,
    *,
    expected: Mapping[str, Any] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    values: Mapping[str, Any] | None = None,
    dump_stages: str | PathLike[str] | None = None,
    **options: Any,
) -> Verification:
    """Run every stage, then the target, on `feed` or a seeded sample. Options are `compile`'s.

    The outputs of each must agree with the reference executor on the model as read, but for
    rounding ties. `feed` is as for `run` or for `run_many`. `expected` holds what outputs, or any
    tensors named in the model, must be for it.
    """
    job, feed = _job(model, target, Pins.of(shapes, values), options, feed)
    if expected is not None and feed is None:
        raise InputError("expected values need the inputs that they come from")
    taken = [samples.take(job.graph, one) for one in _feeds(job.graph, feed)]
    truth = Judge(job.graph, [s.feed for s in taken], [s.outputs for s in taken], job.tolerance)
    wanted = None if expected is None else _by_sample(job.graph, expected, truth.feeds)
    stages = list(job.stages()) if dump_stages is None else job.dumped(dump_stages)
    exposed = cache(lambda: dict(passes.stages(ties.exposing(job.graph))))

    def inside(stage: str, graph: Graph, feed: Tensors) -> Tensors:
        named = _in_model_order(reference.intermediates(graph, feed))
        return named | reference.run(exposed()[stage], feed) if ties.decisions(job.graph) else named

    rows = []
    for name, graph in progress.over(stages[1:], "Checking the stages"):
        outputs = [reference.run(graph, one) for one in truth.feeds]
        rows.append(truth.row(name, outputs, partial(inside, name, graph)))
    last = rows[-1], replace(truth, graph=graph, outputs=outputs)
    program = job.build(stages)
    if target in targets.HARDWARE:
        rows += _unit_rows(job, graph, truth.feeds[0])
    results = _run(program, truth.feeds)
    rows.append(_target_row(job, results, truth, *last))
    if wanted is not None:
        rows.insert(0, _expected_row(truth, wanted, results))
    return Verification(tuple(rows), job.tolerance, program.report.get("float_layers", {}))


def _job(
    model: Any, target: str, pins: Pins, options: Mapping[str, Any], feed: Mapping[str, Any] | None
) -> tuple[Job, Mapping[str, Any] | None]:
    """What the model needs pinned is pinned as in `feed`, which then goes without it."""
    while True:
        try:
            return Job.of(model, target, pins, options), feed
        except ValueNeededError as need:
            if feed is None:
                raise
            pins = pins_for(need, pins, feed)
            feed = {name: x for name, x in feed.items() if name not in need.inputs}


def checked(stage: str, runner: Runner, sample: samples.Sample, allowed: float) -> Row:
    """The outputs of a stored sample are flat."""
    outputs = {name: y.reshape(-1) for name, y in runner.run(sample.feed).items()}
    return compared(stage, outputs, sample.outputs, allowed)


def _unit_rows(job: Job, graph: Graph, feed: Tensors) -> list[Row]:
    rows = []
    for unit, found in units.check(partition(graph, job.target), job.target, job.options, feed):
        stage, node = f"unit {unit.name}", unit.node
        wrong = Difference(stage, node.name or unit.name, node.label, found.error, found.detail)
        rows.append(Row(stage, found.error, None if found.ok else wrong))
    return rows


def _target_row(job: Job, actual: Sequence[Tensors], truth: Judge, before: Row, last: Judge) -> Row:
    """A quantised model's target is held to the last stage, whose integers it must repeat."""

    @cache
    def exposed() -> Executable:
        computed = {name: node for name, node in last.graph.tensors.items() if node.inputs}
        graph = last.graph.with_outputs(computed | ties.exposing(last.graph).outputs)
        host = Job.of(graph, "cpu", Pins(), {}) if job.target in targets.HARDWARE else job
        return replace(host, graph=graph).build([("exposed", graph)])

    def inside(feed: Tensors) -> Tensors:
        return exposed().runner.run(feed)

    if job.target == "reference" or not is_quantized(job.graph):
        return truth.row(job.target, actual, lambda feed: _in_model_order(inside(feed)))
    row = last.row(job.target, actual, inside)
    pairs = zip(actual, truth.outputs, strict=True)
    error = max(compared(job.target, a, b, truth.allowed).error for a, b in pairs)
    wrong = row.difference or (before.difference and replace(before.difference, stage=job.target))
    count = sum(found.ties.values for found in (before, row) if found.ties)
    return Row(job.target, error, wrong, None if wrong else truth.effect(count, actual))


def _expected_row(truth: Judge, wanted: Sequence[Tensors], results: Sequence[Tensors]) -> Row:
    """The user's values must be the model's as read, or else the program's own."""
    error, count, explained = 0.0, 0, list(truth.outputs)
    for i, (feed, given, result) in enumerate(zip(truth.feeds, wanted, results, strict=True)):
        own = reference.intermediates(truth.graph, feed)
        given = {name: like(y, own[name]) for name, y in given.items()}
        row = compared("expected", own, given, truth.allowed)
        error = max(error, row.error)
        if row.ok or (
            given.keys() <= result.keys() and compared("", result, given, truth.allowed).ok
        ):
            continue
        wrong, found = truth.explain("expected", feed, given, given)
        if wrong:
            hidden = guess_ties(truth.graph, feed, given, truth.allowed)
            if hidden is None:
                return Row("expected", error, replace(wrong, detail=_reversed(wrong, own, given)))
            found = hidden
        count += found
        explained[i] = {name: given.get(name, y) for name, y in explained[i].items()}
    return Row("expected", error, None, truth.effect(count, explained))


def _reversed(wrong: Difference, own: Tensors, given: Tensors) -> str:
    """The difference in words in which the user's value is the right one."""
    name = wrong.tensor
    return tolerances.compare(own[name], given[name], 0).detail if name in given else wrong.detail


def _feeds(graph: Graph, feed: Mapping[str, Any] | None) -> list[Mapping[str, Any] | None]:
    """Each sample's feed. There are several if every array has one axis more than its input."""
    if feed is None:
        return [None]
    check_names({name: node.type for name, node in graph.inputs.items()}, feed)
    arrays = {name: as_array(name, value) for name, value in feed.items()}
    if not arrays or any(x.ndim != graph.inputs[name].rank + 1 for name, x in arrays.items()):
        return [feed]
    if len(counts := {len(x) for x in arrays.values()}) > 1 or 0 in counts:
        raise InputError(f"the inputs must hold one number of samples, not {sorted(counts)}")
    return [dict(zip(arrays, one, strict=True)) for one in zip(*arrays.values(), strict=True)]


def _by_sample(
    graph: Graph, expected: Mapping[str, Any], feeds: Sequence[Tensors]
) -> list[Tensors]:
    if not isinstance(expected, Mapping) or not expected:
        raise InputError("expected values are a mapping from tensors' names to arrays")
    arrays = {}
    for name, value in expected.items():
        if name not in graph.tensors:
            outputs = ", ".join(map(repr, graph.outputs))
            raise InputError(f"{graph.name} has no tensor named {name!r}; its outputs: {outputs}")
        if (array := as_array(name, value)).dtype.kind in "OSU":
            raise InputError(f"the expected {name!r} holds {array.dtype}, not numbers")
        if len(feeds) > 1 and array.shape[:1] != (len(feeds),):
            shape = list(array.shape)
            raise InputError(f"the expected {name!r} is {shape}, for {len(feeds)} samples")
        arrays[name] = array if len(feeds) > 1 else array[None]
    return [{name: np.asarray(y[i]) for name, y in arrays.items()} for i in range(len(feeds))]


def _run(program: Executable, feeds: Sequence[Tensors]) -> list[Tensors]:
    """Hardware streams the samples back to back."""
    if len(feeds) == 1 or program.manifest.target not in targets.HARDWARE:
        return [program.runner.run(feed) for feed in feeds]
    outputs = program.runner.run_many({k: np.stack([feed[k] for feed in feeds]) for k in feeds[0]})
    return [{name: y[i] for name, y in outputs.items()} for i in range(len(feeds))]


def _in_model_order(tensors: Tensors) -> dict[str, Array]:
    """With each tensor that is stored in another order also under the model's name, as there."""
    found = {}
    for stored, value in tensors.items():
        name, order = split_name(stored, value.ndim)
        found[name] = value.transpose(np.argsort(order)) if name != stored else value
    return found | dict(tensors)
