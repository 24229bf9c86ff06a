"""Judging the outputs of a build by ONNX Runtime's, before either is timed."""

from pathlib import Path
from typing import Any

import numpy as np

import netkiln
from benchmarks.models import Feed
from benchmarks.peers import open_onnxruntime
from netkiln.passes.streamline import is_quantized
from netkiln.verification import conditioning, tolerances

#: One tie that another engine rounds the other way grows through later layers, to about this share
#: of the largest output.
TIES = 0.1


def within_share_of_largest(actual: np.ndarray, expected: np.ndarray, share: float) -> bool:
    largest = np.max(abs(expected.astype(np.float64)), where=np.isfinite(expected), initial=0)
    return tolerances.compare(actual, expected, 0, share * largest).ok


def judge(
    program: netkiln.Program, path: Path, feed: Feed, theirs: Path, **options: Any
) -> tuple[float, list[str]]:
    """The worst element's error, and what is wrong. `options` are those that built `program`.

    ONNX Runtime gets the file `theirs`. Outputs must meet the numerical contract. A quantised
    model may differ by ties, if `verify` finds each of its quantisers right.
    """
    ours, tolerance = program.run(feed), program.report["tolerance"]
    wanted = dict(zip(ours, open_onnxruntime(theirs, feed, 1, exact_bytes=True)(), strict=True))
    found = {name: tolerances.compare(y, wanted[name], tolerance) for name, y in ours.items()}
    error = max(distance.error for distance in found.values())
    if all(distance.ok for distance in found.values()):
        return error, []
    graph = netkiln.read(path, shapes={name: x.shape for name, x in feed.items()})
    if is_quantized(graph):
        result = netkiln.verify(path, program.target, feed, **options)
        far = (k for k, y in ours.items() if not within_share_of_largest(y, wanted[k], TIES))
        wrong = [] if result.ok else [str(result.first_difference)]
        return error, wrong + [f"{name} {found[name].detail}" for name in far]
    margins = conditioning.margins(graph, feed, program.report.get("precision", "f32"))
    found = {k: tolerances.compare(y, wanted[k], tolerance, margins[k]) for k, y in ours.items()}
    return error, [
        f"{name} {distance.detail}" for name, distance in found.items() if not distance.ok
    ]
