"""`netkiln eval`."""

import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from netkiln.api.program import Program
from netkiln.cli.flags import Json, Model, compiling
from netkiln.data import datasets, files
from netkiln.ir import Array, dims
from netkiln.ir.errors import InputError, OptionError
from netkiln.ir.types import is_float
from netkiln.report.terminal import duration, show, show_json
from netkiln.runtime import progress

_DATA = "A .npz file with x and y, a .csv file with a column `label`, or pictures by class."
_RANKS = (1, 5)
_BATCH_BYTES = 4 << 20
#: Simulated hardware is slow, so its bar moves in smaller steps.
_MAX_BATCH = {"cpu": 1024, "cuda": 1024}
_MAX_SIMULATED = 64


@compiling
def command(
    model: Model,
    labelled: Annotated[Path, typer.Argument(metavar="DATA", help=_DATA)],
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Stop after the first N samples.")
    ] = None,
    scores: Annotated[
        str | None, typer.Option(metavar="NAME", help="The output to judge, if there are several.")
    ] = None,
    json: Json = False,
) -> None:
    program = model.program()
    name = _scores(program, scores)
    found = datasets.labelled(labelled, program.inputs, program.features)
    total = min(len(found), limit or len(found))
    right: dict[int, int] = {}
    done, seconds = 0, 0.0
    with progress.task("Evaluating", total, lambda: done):
        for feed, classes in found.batches(min(_batch_size(program), total)):
            feed, classes = {k: x[: total - done] for k, x in feed.items()}, classes[: total - done]
            start = time.perf_counter()
            answers = program.run_many(feed)[name]
            seconds += time.perf_counter() - start
            places, known = _places(answers, classes, f"output {name!r}", labelled)
            right = {k: right.get(k, 0) + int((places < k).sum()) for k in _RANKS if k <= known}
            done += len(classes)
            if done == total:
                break
    shares = {f"top_{k}": count / total for k, count in right.items()}
    if json:
        show_json(
            {"model": program.report["model"], "samples": total, **shares, "seconds": seconds}
        )
        return
    for k, count in right.items():
        show(f"top-{k}: {count / total:.2%} ({count:,} of {total:,})")
    show(f"The model took {duration(seconds)}, or {duration(seconds / total)} a sample.")


def _scores(program: Program, chosen: str | None) -> str:
    classifier = program.features.classifier
    names = [classifier.probabilities] if classifier and not chosen else list(program.outputs)
    if chosen in names or (chosen is None and len(names) == 1):
        return chosen or names[0]
    raise OptionError(f"--scores must name one of the model's outputs: {files.listed(names)}")


def _batch_size(program: Program) -> int:
    tensors = (*program.inputs.values(), *program.outputs.values())
    sample = sum(dims.estimate(x.nbytes) for x in tensors)
    most = _MAX_BATCH.get(program.target, _MAX_SIMULATED)
    return min(max(_BATCH_BYTES // max(sample, 1), 1), most)


def _places(answers: Array, classes: Array, output: str, path: Path) -> tuple[Array, int]:
    """How many classes the model puts ahead of the true one, and how many places it gives.

    An int64 output holds classes, best first, as from `top_k`. Any other holds a score for each
    class, and on a tie the lowest class comes first.
    """
    if sum(n != 1 for n in answers.shape[1:]) > 1 or answers.size == 0:
        raise InputError(f"{output} is {list(answers.shape[1:])}, not one score for each class")
    rows = answers.reshape(len(answers), -1)
    count = rows.shape[1]
    if rows.dtype == np.int64 or (count == 1 and not is_float(rows.dtype)):
        hits = rows == classes[:, None]
        return np.where(hits.any(1), hits.argmax(1), count), count
    if count == 1:
        raise InputError(f"{output} is one number, not a score for each class")
    if (outside := classes[(classes < 0) | (classes >= count)]).size:
        raise InputError(
            f"{path} has the label {outside[0]}, but {output} has classes 0 to {count - 1}"
        )
    rows = rows.astype(np.float64)
    own = np.take_along_axis(rows, classes[:, None], 1)
    ahead = (rows > own) | ((rows == own) & (np.arange(count) < classes[:, None]))
    # A sample with a NaN among its scores has no order, and counts as wrong.
    return np.where(np.isnan(rows).any(1), max(count, *_RANKS), ahead.sum(1)), count
