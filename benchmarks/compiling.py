"""The time and peak memory of compiling a large model from scratch, and saving it (Linux)."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.large_models import LARGE_MODELS
from benchmarks.models import CASES, FOLDER, model_path
from examples.generate import export
from netkiln.report.terminal import show_table, size

_MODELS = ("smollm2_q4", "smollm2_f32", "resnet50", *LARGE_MODELS)
_HEADS = ("file", "weights", "interpreter", "compile", "peak", "and save", "peak")
_SCRIPT = """
import sys, time, netkiln.frontends.onnx.importer, netkiln.targets.cpu
from netkiln.api import compiler, program
def note():
    peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
    print(time.perf_counter(), 1024 * int(peak))
note()
built = compiler.compile(sys.argv[1], threads=1)
note()
built.save(sys.argv[2])
note()
assert (found := program.verify_build(built)).ok, found
print(built.report["weight_bytes"])
"""


def measure(name: str) -> list[str]:
    """One row of the table. Weights, and peaks above the interpreter's, are ratios to the file."""
    if name.startswith("smollm2_"):
        path = export(FOLDER, name.removeprefix("smollm2_"))
    elif name in LARGE_MODELS:
        if not (path := FOLDER / name).exists():
            FOLDER.mkdir(parents=True, exist_ok=True)
            LARGE_MODELS[name](path)
    else:
        path = model_path(name) if name in CASES else Path(name)
    parts = path.rglob("*") if path.is_dir() else path.parent.glob(f"{path.name}*")
    stored = sum(part.stat().st_size for part in parts)
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        command = [sys.executable, "-c", _SCRIPT, path, Path(scratch, "build")]
        printed = subprocess.check_output(command, env=os.environ | {"NETKILN_CACHE": scratch})
    start, interpreter, *stages, weights = map(float, printed.split())
    row = [path.stem, size(stored), f"{weights / stored:.2f}", size(int(interpreter))]
    for end, peak in zip(stages[::2], stages[1::2], strict=True):
        row += (f"{end - start:.1f} s", f"{(peak - interpreter) / stored:.2f}")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=_MODELS, help="names, or paths of models")
    rows = [measure(name) for name in parser.parse_args().models]
    show_table(("model", *(f">{head}" for head in _HEADS)), rows)


if __name__ == "__main__":
    main()
