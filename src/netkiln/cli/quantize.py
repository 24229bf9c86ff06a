"""`netkiln quantize`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from netkiln.api.compiler import compile
from netkiln.cli.flags import Json, Limits, Model, ModelPath, Shapes, Values, output_flag
from netkiln.data import datasets
from netkiln.ir.errors import OptionError
from netkiln.passes.pre_post_processing import PrePostProcessing
from netkiln.quantization.calibration import Quantization
from netkiln.report.terminal import show, show_json, show_table, size

_SAMPLES = "Typical inputs: a .npz, .npy or .csv file, or a folder of pictures."
_Output = Annotated[Path | None, output_flag("FILE", "By default, MODEL_int8.onnx here.")]


def command(
    model: ModelPath,
    samples: Annotated[Path, typer.Argument(metavar="SAMPLES", help=_SAMPLES)],
    output: _Output = None,
    shape: Shapes = None,
    value: Values = None,
    divide: Annotated[
        float | None, typer.Option(help="The samples are raw uint8: divide them by this.")
    ] = None,
    mean: Annotated[
        str | None, typer.Option(help="Then subtract this: A, or A,B,C by channel.")
    ] = None,
    std: Annotated[
        str | None, typer.Option(help="Then divide by this: A, or A,B,C by channel.")
    ] = None,
    limits: Limits = None,
    json: Json = False,
) -> None:
    graph = Model(model, shape or [], {"limits": limits}, value or []).graph()
    scaling = PrePostProcessing(divide, mean, std)
    output = output or Path(f"{model.stem}_int8.onnx")
    if output.exists() and any(x.exists() and output.samefile(x) for x in (model, samples)):
        raise OptionError(f"cannot write {output}: it is an input of this command")
    if not output.parent.is_dir():
        raise OptionError(f"cannot write {output}: there is no folder {output.parent}")
    raw = scaling.applied(graph)
    feed = datasets.samples(samples, raw.input_types, raw.features)
    done = Quantization(graph, feed, scaling, compile)
    done.graph.save(output)
    result = {"output": str(output), "samples": done.count, **done.errors()}
    if json:
        show_json(result)
    else:
        _show(result)
        show(f"Wrote {output} ({size(output.stat().st_size)}), from {done.count:,} samples.")


def _show(result: dict[str, Any]) -> None:
    errors = ("weight_error", "input_error", "output_error")
    show_table(
        ("layer", "weights", ">input range", *(f">{key.replace('_', ' ')}" for key in errors)),
        (
            (
                row["name"],
                "x".join(map(str, row["weights"])),
                "{:.3g} to {:.3g}".format(*row["input_range"]),
                *(f"{row[key]:.2%}" for key in errors),
            )
            for row in result["layers"]
        ),
    )
    show()
    for row in result["outputs"]:
        same = f"its largest value is in the same place for {row['same_top_1']:.0%} of those tried"
        show(f"Output {row['name']!r} is off by {row['error']:.2%}; {same}.")
