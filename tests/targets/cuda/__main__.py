"""Everything that needs a GPU, most important first, with no network and nothing installed.

Each part's output goes to the terminal and to a file as it comes, so a run that is cut short still
leaves its results.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.targets.cuda.conftest import EMULATION, build_emulation

PYTEST = ["pytest", "-n", "auto", "--dist", "worksteal", "-v", "-m", "gpu and not hard_data"]
REAL_MODELS, SANITIZER = "tests/targets/cuda/test_models.py", "tests/targets/cuda/test_nvcc.py"
OTHERS = [
    "tests/targets/cuda",
    "tests/numerics",
    f"--ignore={REAL_MODELS}",
    f"--ignore={SANITIZER}",
]
#: Each part's module with its arguments, and the further ones that keep a rehearsal short.
PARTS = {
    "kernels": ([*PYTEST, *OTHERS], ["-k", "small_padded or threads"]),
    "models": ([*PYTEST, REAL_MODELS], ["-k", "mnist_conv"]),
    "sanitizer": ([*PYTEST, SANITIZER], ["-k", "sanitizer and integers"]),
    "benchmark": (
        ["benchmarks.gpu"],
        ["--rehearse", "--models=mobilenet_v2", "--batches=1", "--precisions=f32", "--side=8"],
    ),
}


def passes(command, log):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **pipes) as process, log.open("w", buffering=1) as file:
        for line in process.stdout:
            print(line, end="", flush=True)
            file.write(line)
    return process.returncode == 0


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
parser.add_argument("--out", type=Path, default=Path("build/gpu"), help="folder for the results")
parser.add_argument("--rehearse", action="store_true", help="run a sample of each part, emulated")
given = parser.parse_args()
if not (given.rehearse or Path("/dev/nvidiactl").exists()):
    sys.exit("there is no NVIDIA GPU; --rehearse does without one")
given.out.mkdir(parents=True, exist_ok=True)
results = {}
with tempfile.TemporaryDirectory() as scratch:
    os.environ |= {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    if given.rehearse:
        library = build_emulation(Path(scratch))._name
        os.environ |= {"NVCC": str(EMULATION / "nvcc"), "EMULATION_LIBRARY": library}
        os.environ |= {"NETKILN_CACHE": scratch, "NVCC_PREPEND_FLAGS": "-O1"}
    for name in given.parts:
        whole, sample = PARTS[name]
        command = [sys.executable, "-m", *whole, *sample * given.rehearse]
        results[name] = passes(command, given.out / f"{name}.txt")
for name, passed in results.items():
    print(f"{name}: {'passed' if passed else 'FAILED'}")
sys.exit(not all(results.values()))
