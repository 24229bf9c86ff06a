"""`netkiln build`."""

from pathlib import Path
from typing import Annotated

import typer

import netkiln
from netkiln.cli.flags import Inputs, Json, Model, compiling, output_flag
from netkiln.data import files
from netkiln.report import build_page, summary
from netkiln.report.terminal import show, show_json

_Output = Annotated[Path | None, output_flag("DIR", "The folder; build/MODEL by default.")]


@compiling
def command(
    model: Model,
    inputs: Inputs = None,
    output: _Output = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Check every stage too, and report the result.")
    ] = False,
    json: Json = False,
) -> None:
    model.refuse_build()
    output, program = output or Path("build", model.path.stem), model.program()
    feed = files.read_feed(inputs, program.inputs, program.features) if inputs else None
    result = netkiln.verify(model.graph(), feed=feed, **model.options) if verify else None
    program.save(output, feed, verification=result)
    if json:
        show_json(program.report)
    else:
        summary.show_design(program.report)
        show(
            f"Built {model.path.name} for {program.target} in {output}; see its {build_page.PATH}."
        )
        if result is not None:
            wrong = result.first_difference
            show(f"The first difference: {wrong}." if wrong else "It agrees with the reference.")
    raise typer.Exit(int(result is not None and not result.ok))
