"""Builds for WebAssembly against onnxruntime-web, both under Node on one thread."""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import netkiln
from benchmarks import outputs, timing
from benchmarks.models import CASES, FOLDER, model_path
from benchmarks.peers import open_onnxruntime
from netkiln.report.terminal import duration
from netkiln.verification import tolerances

MODELS = ["resnet18", "mobilenet_v2", "vww_mobilenet", "kws_int8_qdq", "dtln", "mlp"]
BUILDS, PACKAGES = FOLDER.parent / "wasm", FOLDER.parent / "node"


def compare(name: str, seconds: float, reuse: bool) -> list[str]:
    path, case, folder = model_path(name), CASES[name], BUILDS / name
    feed = case.feed()
    shapes = {key: x.shape for key, x in feed.items()}
    if not reuse:
        netkiln.compile(path, isa="wasm", shapes=shapes, name="model").save(folder)
        subprocess.run(["make", "-s", "-C", folder, "all", "check"], check=True, stdout=2)
    with tempfile.TemporaryDirectory() as scratch:
        signature = json.loads((folder / "manifest.json").read_text())["recipe"]
        for i, x in enumerate(signature["inputs"]):
            feed[x["name"]].tofile(f"{scratch}/input{i}")
        job = {"module": (folder / "model.mjs").as_uri(), "packages": PACKAGES, "folder": scratch}
        job |= {"model": path, "data": [*FOLDER.glob(f"{path.name}.data")], "shapes": shapes}
        job |= {"seconds": seconds, "rounds": timing.LEAST_ROUNDS}
        command = ["node", Path(__file__).with_suffix(".mjs")]
        printed = subprocess.check_output(command, input=json.dumps(job, default=str).encode())
        for i, wanted in enumerate(open_onnxruntime(path, feed, 1, exact_bytes=True)()):
            y = np.fromfile(f"{scratch}/output{i}", wanted.dtype).reshape(wanted.shape)
            if case.tolerance > 1e-4:
                assert outputs.within_share_of_largest(y, wanted, case.tolerance), name
            else:
                assert (found := tolerances.compare(y, wanted, 1e-4)).ok, f"{name} {found.detail}"
    ours, theirs = json.loads(printed)
    size = (folder / "model.wasm").stat().st_size - (folder / "weights.bin").stat().st_size
    return [
        name,
        f"{size / 1e3:.0f} kB",
        duration(statistics.median(ours)),
        timing.ratio(theirs, ours),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[x for x in MODELS if x in CASES])
    parser.add_argument("--seconds", type=float, default=2, help="for each model")
    parser.add_argument("--reuse", action="store_true", help="time the builds of the last run")
    arguments = parser.parse_args()
    print("| Model | Code | One call | onnxruntime-web's time over ours |\n|---|---|---|---|")
    for name in arguments.models:
        print(f"| {' | '.join(compare(name, arguments.seconds, arguments.reuse))} |", flush=True)


if __name__ == "__main__":
    main()
