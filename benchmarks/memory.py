"""The peak memory of a process that opens a model and calls it twice, on one thread (Linux)."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import netkiln
from benchmarks.models import CASES, model_path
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
    parser.add_argument("models", nargs="*", default=_MODELS)
    rows = [measure(name) for name in parser.parse_args().models]
    show_table(("model", ">weights", ">arena", *(f">{name}" for name in _OPENERS)), rows)


if __name__ == "__main__":
    main()
