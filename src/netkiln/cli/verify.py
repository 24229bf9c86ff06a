"""`netkiln verify`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import netkiln
from netkiln.api.program import verify_build
from netkiln.cli.flags import Inputs, Json, Model, compiling
from netkiln.data import files, fitting
from netkiln.driver.job import Job
from netkiln.frontends.pins import Pins
from netkiln.ir import Array, Graph
from netkiln.ir.errors import InputError, OptionError
from netkiln.passes.pre_post_processing import NAMES, PrePostProcessing
from netkiln.report import summary
from netkiln.report.terminal import show, show_json, show_table
from netkiln.verification.comparison import Comparison
from netkiln.verification.stages import Verification, verify

_Expected = Annotated[
    list[str] | None,
    typer.Option(
        "--expect",
        metavar="[NAME=]FILE",
        help="What an output, or any named tensor, must be for the inputs.",
    ),
]
_Against = Annotated[
    Path | None,
    typer.Option(metavar="MODEL", help="Compare with another file of the same network."),
]
_Tolerance = Annotated[
    float | None,
    typer.Option(min=0, help="The error that --against allows, as a share of the largest value."),
]


@compiling
def command(
    model: Model,
    inputs: Inputs = None,
    expect: _Expected = None,
    against: _Against = None,
    tolerance: _Tolerance = None,
    json: Json = False,
) -> None:
    if against and expect:
        raise OptionError("--against and --expect each say what the outputs must be; give one")
    if tolerance is not None and not against:
        raise OptionError("--tolerance goes with --against; the reference's own is fixed")
    if against:
        result = _compare(model, against, inputs, tolerance)
    elif not model.is_build:
        ends, options = PrePostProcessing.split(model.options)
        graph, feed = ends.applied(model.graph()), None
        if inputs:
            types = {name: node.type for name, node in graph.inputs.items()}
            feed, _ = fitting.one_or_many(files.read_files(inputs, types, graph.features), types)
        result = verify(
            graph, feed=feed, expected=_read(expect, graph) if expect else None, **options
        )
    elif inputs or expect:
        raise OptionError("a build is checked on its stored vectors; for inputs, give the model")
    else:
        result = verify_build(model.load())
    if json:
        _show_json(result)
    elif against:
        _show_comparison(result, against)
    else:
        _show(result)
    raise typer.Exit(0 if result.ok else 1)


def _compare(model: Model, other: Path, inputs: Inputs, tolerance: float | None) -> Verification:
    options = dict(model.options)
    if idle := [name for name in options if name in (*NAMES, "dump_stages")]:
        raise OptionError(f"--{idle[0].replace('_', '-')} does not go with --against")
    job = Job.of(model.graph(), options.pop("target", "cpu"), Pins(), options)
    comparison = Comparison(job, netkiln.read(other))
    types = {name: node.type for name, node in comparison.leader.inputs.items()}
    feed = files.read_feed(inputs, types, comparison.leader.features) if inputs else None
    return comparison.run(feed, tolerance)


def _show_comparison(result: Verification, other: Path) -> None:
    rows = [(row.stage, f"{row.error:.1e}", "ok" if row.ok else "FAILED") for row in result.rows]
    show_table(("output", ">error", "result"), rows)
    if wrong := result.first_difference:
        show(f"\nAgainst {other.name}, {wrong.tensor!r} {wrong.detail}.")
    else:
        show(f"\nThe outputs agree with {other.name}, within {result.tolerance:.0e}.")


def _read(arguments: list[str], graph: Graph) -> dict[str, Array]:
    """A lone array with no tensor's name is the next output."""
    found: dict[str, Array] = {}
    for argument in arguments:
        name, path = files.split(argument, graph.tensors)
        arrays = files.read_arrays(path, graph.tensors)
        if not name and len(arrays) == 1 and arrays.keys().isdisjoint(graph.tensors):
            name = next((key for key in graph.outputs if key not in found), "")
            if not name:
                raise InputError(f"no output is left for {path}; give it as NAME=FILE")
        found |= {name: arrays[files.key_for(name, path, arrays)]} if name else arrays
    return found


def _show_json(result: Verification) -> None:
    rows = [{**asdict(row), "ok": row.ok} for row in result.rows]
    first = result.first_difference and asdict(result.first_difference)
    about = {"ok": result.ok, "tolerance": result.tolerance, "first_difference": first}
    show_json({**about, "rows": rows, "float_layers": dict(result.float_layers)})


def _show(result: Verification) -> None:
    verdicts = ("FAILED" if not row.ok else "ties" if row.ties else "ok" for row in result.rows)
    rows = [
        (r.stage, f"{r.error:.1e}", said) for r, said in zip(result.rows, verdicts, strict=True)
    ]
    show_table(("stage", ">error", "result"), rows)
    summary.show_float_layers(result.float_layers)
    tied = [row for row in result.rows if row.ties]
    if not result.ok:
        show(f"\nThe first difference: {result.first_difference}.")
    elif tied:
        show(f"\nEvery difference is a tie. At stage {tied[-1].stage}, {tied[-1].ties}.")
    else:
        show(f"\nEvery stage agrees with the reference, within {result.tolerance:.0e}.")
