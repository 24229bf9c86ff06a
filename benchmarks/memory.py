"""The peak memory of a process that opens a model and calls it twice, or compiles it (Linux)."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import netkiln
from benchmarks.models import CASES, FOLDER, model_path
from examples.generate import export
from netkiln.report.terminal import show_table, size

_MODELS = ("resnet18", "resnet50", "mobilenet_v2", "minilm", "mlp")
_OPENERS = {
    "netkiln": "import netkiln; run = netkiln.load(build).run",
    "onnxruntime": "import onnxruntime as rt; options = rt.SessionOptions();"
    "options.intra_op_num_threads = 1; session = rt.InferenceSession(model, options);"
    "run = lambda feed: session.run(None, feed)",
}
_SCRIPT = """
import sys, numpy
model, build, feed = *sys.argv[1:3], dict(numpy.load(sys.argv[3]))
{opener}
run(feed), run(feed)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
_LARGE_MODELS = ("resnet50", "smollm2_q4", "smollm2_f32")
_COMPILE = """
import sys, time, netkiln.api.compiler, netkiln.frontends.onnx.importer, netkiln.targets.cpu
def peak():
    return next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
before, start = peak(), time.perf_counter()
program = netkiln.compile(sys.argv[1], threads=1)
print(time.perf_counter() - start, program.report["weight_bytes"], before, peak())
"""


def measure_compiling(name: str) -> list[str]:
    """One row of the table for compiling, with an empty cache. `name` may be a model's path."""
    if name.startswith("smollm2_"):
        path = export(FOLDER, name.removeprefix("smollm2_"))
    else:
        path = model_path(name) if name in CASES else Path(name)
    stored = sum(part.stat().st_size for part in path.parent.glob(f"{path.name}*"))
    with tempfile.TemporaryDirectory() as cache:
        command, settings = [sys.executable, "-c", _COMPILE, path], {"NETKILN_CACHE": cache}
        printed = subprocess.check_output(command, env=os.environ | settings)
    seconds, weights, before, peak = map(float, printed.split())
    added = 1024 * (peak - before)
    sizes = (stored, int(weights), int(1024 * before), int(added))
    ratios = (f"{x / stored:.2f}" for x in (weights, added))
    return [path.stem, f"{seconds:.1f} s", *map(size, sizes), *ratios]


def measure(name: str) -> list[str]:
    """One row of the table."""
    case, path = CASES[name], model_path(name)
    with tempfile.TemporaryDirectory() as scratch:
        build, feed = Path(scratch, "build"), Path(scratch, "feed.npz")
        (program := netkiln.compile(path, shapes=case.shapes, threads=1)).save(build)
        np.savez(feed, **case.feed())
        scripts = (_SCRIPT.format(opener=opener) for opener in _OPENERS.values())
        commands = ([sys.executable, "-c", script, path, build, feed] for script in scripts)
        peaks = [1024 * int(subprocess.check_output(command)) for command in commands]
    own = (program.report["weight_bytes"], program.report["workspace_bytes"])
    return [name, *map(size, (*own, *peaks))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--compiling", action="store_true", help="measure the compiler instead")
    arguments = parser.parse_args()
    if arguments.compiling:
        heads = (
            "time",
            "file",
            "weights",
            "interpreter",
            "peak over it",
            "weights/file",
            "peak/file",
        )
        rows = [measure_compiling(name) for name in arguments.models or _LARGE_MODELS]
    else:
        heads = ("weights", "arena", *_OPENERS)
        rows = [measure(name) for name in arguments.models or _MODELS]
    show_table(("model", *(f">{head}" for head in heads)), rows)


if __name__ == "__main__":
    main()
