"""FINN's networks under FINN's foldings: cycles, resources, and the time that the tools take.

The cache starts empty, so `build` goes from the model's file to a saved design, and `verify` builds
its simulators anew. Every output must equal the cpu target's bit for bit.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import netkiln
from benchmarks.quantized_models import SHARED, qonnx_path
from benchmarks.timing import timed
from netkiln.report.terminal import show_table

FOLDINGS = {"tfc_w1a1": "tfc", "tfc_w2a2": "tfc", "cnv_w1a1": "cnv_w1a1", "cnv_w2a2": "cnv_w2a2"}
ENDS = {"divide": 255, "top_k": 1}
FRAMES = 3


def options(name: str) -> dict[str, Any]:
    return {"folding": SHARED / "models" / "folding" / f"{FOLDINGS[name]}.json", **ENDS}


def build(name: str, folder: Path) -> netkiln.Program:
    program = netkiln.compile(qonnx_path(name), "dataflow", **options(name))
    program.save(folder)
    return program


def simulate(name: str) -> list[str]:
    path = qonnx_path(name)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NETKILN_CACHE"] = str(Path(scratch, "cache"))
        program, building = timed(build, name, Path(scratch, "build"))
        rng = np.random.default_rng(0)
        feed = {
            k: rng.integers(0, 256, (FRAMES, *x.shape), "u1") for k, x in program.inputs.items()
        }
        result, verifying = timed(netkiln.verify, path, "dataflow", feed, **options(name))
        [classes] = program.run_many(feed).values()
        [expected] = netkiln.compile(path, **ENDS).run_many(feed).values()
    if not result.ok or not np.array_equal(classes, expected):
        sys.exit(f"{name} differs from the cpu target")
    cycles = (
        f"{program.report[source][key]:,}"
        for key in ("interval_cycles", "latency_cycles")
        for source in ("predicted", "measured")
    )
    return [name, *cycles, building, verifying]


def synthesize(name: str, part: str) -> list[str]:
    found = netkiln.compile(qonnx_path(name), "dataflow", part=part, **options(name)).synthesize()
    counts = (
        f"{found['total'][kind]:,} ({found['estimated'][kind]:,})"
        for kind in ("lut", "ff", "bram36", "dsp")
    )
    return [name, *counts, str(found["fmax_mhz"] or "")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(FOLDINGS), metavar="MODEL")
    parser.add_argument("--synth", metavar="PART", help="synthesise for this part instead")
    given = parser.parse_args()
    if unknown := set(given.models) - set(FOLDINGS):
        parser.error(f"there is no model {unknown.pop()!r}; the models: {', '.join(FOLDINGS)}")
    if given.synth:
        headings = ["LUT (estimate)", "FF", "BRAM36", "DSP", "MHz"]
        rows = [synthesize(name, given.synth) for name in given.models]
    else:
        headings = ["predicted interval", "measured", "predicted latency", "measured"]
        headings += ["build", "verify"]
        rows = [simulate(name) for name in given.models]
    show_table(["network", *(f">{heading}" for heading in headings)], rows)


if __name__ == "__main__":
    main()
