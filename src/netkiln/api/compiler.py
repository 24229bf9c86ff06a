"""`netkiln.compile`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any

from netkiln.api.program import Program
from netkiln.api.variants import Deferred, Recipe, Stacked, Variants
from netkiln.driver import targets
from netkiln.driver.job import Job
from netkiln.frontends.known import ValueNeededError
from netkiln.frontends.pins import Pins
from netkiln.ir import Graph, dims


def compile(
    model: Any,
    target: str = "cpu",
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    values: Mapping[str, Any] | None = None,
    dump_stages: str | PathLike[str] | None = None,
    **options: Any,
) -> Program:
    """Compile whatever `read` takes, or find the same build in the cache.

    `shapes` pins inputs' open sizes, and `values` turns inputs into constants. `dump_stages` is a
    folder that gets the graph after each stage, as text and as a stage file.
    `limits` is as for `read`. `divide`, `mean` and `std` make the input raw uint8, and `top_k`
    makes the output class indices. The other options are the target's.
    """
    pins, again = Pins.of(shapes, values), partial(_compile, target, options, dump_stages)
    if target in targets.HARDWARE or isinstance(model, Graph):
        return again(model, pins)
    try:
        program = again(model, pins)
    except ValueNeededError as need:
        return Deferred(Recipe.of(again, model, pins), need, target)
    if program.features.stackable:
        program.serve_with(Stacked(Recipe.of(again, model, pins), program))
    elif not all(dims.is_static(x.shape) for x in program.inputs.values()):
        program.serve_with(Variants(Recipe.of(again, model, pins), program))
    return program


def _compile(
    target: str,
    options: Mapping[str, Any],
    dump_stages: str | PathLike[str] | None,
    model: Any,
    pins: Pins,
) -> Program:
    job = Job.of(model, target, pins, options)
    return Program(job.build(job.stages() if dump_stages is None else job.dumped(dump_stages)))
