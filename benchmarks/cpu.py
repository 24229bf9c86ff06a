"""The cpu target beside ONNX Runtime, OpenVINO and ncnn: float32, sizes pinned, called from Python.

A ratio is the fastest peer's time over ours, so above 1 we are faster; quartiles are in brackets.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import netkiln
from benchmarks import outputs, timing
from benchmarks.models import CASES, SUITES, model_path
from benchmarks.peers import PEERS, Call, CannotRun, hold_to, open_onnxruntime
from netkiln.report.terminal import duration, show_table, size
from netkiln.runtime import toolchain

SPIN_SECONDS = 0.1
#: A peer's time counts only if its outputs are this close to ONNX Runtime's, by their largest.
PEER_TOLERANCE = 6e-2


def _agrees(call: Call, expected: list[np.ndarray]) -> bool:
    actual = call()
    return len(actual) == len(expected) and all(
        a.size == y.size
        and outputs.within_share_of_largest(a.reshape(y.shape).astype(y.dtype), y, PEER_TOLERANCE)
        for a, y in zip(actual, expected, strict=True)
    )


def race(
    name: str, peers: list[str], seconds: float, pinned: bool, misses: list[str], **options: Any
) -> list[str]:
    """One row of the table. An output that disagrees with ONNX Runtime's goes into `misses`."""
    case, path, threads = CASES[name], model_path(name), options["threads"]
    feed = case.feed()
    options["shapes"] = case.shapes if pinned else None
    program, expected = netkiln.compile(path, **options), list(open_onnxruntime(path, feed, 1)())
    error, wrong = outputs.judge(program, path, feed, path, **options)
    misses += (f"{name}: against ONNX Runtime, {words}" for words in wrong)
    calls: dict[str, Any] = {"netkiln": lambda: program.run(feed)}
    cells = dict.fromkeys(peers, "wrong result")
    for peer in peers:
        try:
            if _agrees(call := PEERS[peer](path, feed, threads), expected):
                calls[peer] = call
        except CannotRun as reason:
            cells[peer] = str(reason)
    times = timing.interleave(calls, seconds, SPIN_SECONDS if threads > 1 else 0)
    ours = times.pop("netkiln")
    cells |= {peer: duration(statistics.median(rounds)) for peer, rounds in times.items()}
    ratio = timing.ratio(min(times.values(), key=statistics.median), ours) if times else ""
    arena = program.report["workspace_bytes"]
    facts = (f"{error:.0e}", "" if arena is None else size(arena))
    return [name, duration(statistics.median(ours)), *cells.values(), ratio, *facts]


def show_kernels(name: str, **options: Any) -> None:
    flags = [f"--{option}={value}" for option, value in options.items()]
    flags += [f"--shape={x}={','.join(map(str, shape))}" for x, shape in CASES[name].shapes.items()]
    print(flush=True)
    subprocess.run([sys.executable, "-m", "netkiln", "bench", model_path(name), *flags], check=True)


def open_over_pinned(name: str, seconds: float, **options: Any) -> str:
    """The time of a build with open sizes over that of a pinned one."""
    path, case, feed = model_path(name), CASES[name], CASES[name].feed()
    free, pinned = (netkiln.compile(path, shapes=x, **options) for x in (None, case.shapes))
    calls = {"open": lambda: free.run(feed), "pinned": lambda: pinned.run(feed)}
    return timing.ratio(*timing.interleave(calls, seconds).values())


def mlp_from_c(isa: str) -> float:
    """The seconds for one call of the exported MLP, once `make check` has passed."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        netkiln.compile(model_path("mlp"), threads=1, isa=isa).save(folder)
        toolchain.run_tool(["make", "all", "check"], cwd=folder)
        sources = [Path(__file__).with_name("call.c").absolute(), "libmlp.a", "-lm"]
        toolchain.run_tool([*toolchain.c_compiler(), "-O2", "-I.", *sources], cwd=folder)
        return float(toolchain.run_tool([folder / "a.out"]))


def build_times(name: str, **options: Any) -> list[float]:
    """The seconds from a file to a program, imports included: cold, then from the cache."""
    arguments = {"model": str(model_path(name)), "shapes": CASES[name].shapes, **options}
    script = (
        "import time; start = time.perf_counter(); import netkiln;"
        f"netkiln.compile(**{arguments!r}); print(time.perf_counter() - start)"
    )
    with tempfile.TemporaryDirectory() as cache:
        command, variables = [sys.executable, "-c", script], os.environ | {"NETKILN_CACHE": cache}
        return [float(subprocess.check_output(command, env=variables)) for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = f"models ({', '.join(CASES)}) or suites ({', '.join(SUITES)})"
    parser.add_argument("models", nargs="*", default=["dense"], help=f"{known}; dense by default")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--isa", default="native", help="ours, and OpenVINO's if avx2")
    parser.add_argument("--precision", default="f32", help="ours; the peers keep to float32")
    parser.add_argument("--seconds", type=float, default=8, help="of timing, for each model")
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--open", action="store_true", help="leave our sizes open, as exported")
    parser.add_argument("--kernels", action="store_true", help="each one's share of the peak too")
    parser.add_argument("--no-build-times", action="store_true", help="skip ResNet-50's")
    arguments = parser.parse_args()
    models = [name for word in arguments.models for name in SUITES.get(word, [word])]
    if unknown := [name for name in models if name not in CASES]:
        parser.error(f"{unknown[0]!r} is not one of the {known}")

    options = {name: getattr(arguments, name) for name in ("threads", "isa", "precision")}
    held = [f"{peer} is held to {arguments.isa}" for peer in hold_to(arguments.isa)]
    settings = ", ".join([*(f"{name}: {value}" for name, value in options.items()), *held])
    print(f"{__doc__}\n{settings}\n", flush=True)
    misses: list[str] = []
    rows = [
        race(name, arguments.peers, arguments.seconds, not arguments.open, misses, **options)
        for name in models
    ]
    columns = (f">{peer}" for peer in arguments.peers)
    show_table(("model", ">netkiln", *columns, ">ratio", ">error", ">arena"), rows)
    if ratios := {name: ratio for name, *_, ratio, _, _ in rows if ratio}:
        print(timing.summary(ratios))
    for name in models if arguments.kernels else []:
        show_kernels(name, **options)
    if "minilm" in models:
        ratio = open_over_pinned("minilm", arguments.seconds / 2, **options)
        print(f"\nminilm with open sizes, over its pinned time: {ratio}")
    if "mlp" in models:
        print(f"\nmlp, called from C: {duration(mlp_from_c(arguments.isa))}")
    if "resnet50" in models and not arguments.no_build_times:
        cold, cached = map(duration, build_times("resnet50", **options))
        print(f"\nresnet50 builds in {cold} cold, and opens from the cache in {cached}")
    if misses:
        sys.exit("\n".join(misses))


if __name__ == "__main__":
    main()
