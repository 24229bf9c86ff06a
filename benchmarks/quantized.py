"""Quantised networks on the cpu target beside ONNX Runtime and OpenVINO, called from Python.

A ratio is the fastest exact peer's time over ours, so above 1 we are faster; its quartiles are in
brackets. A peer marked * saturates its sums on this model and processor. It then runs in its exact
mode as well, and counts only in the ratio "to any".

The peers get the CNVs with their quantisers spelled in standard operators: as arithmetic, and in
the `qdq` rows as Q/DQ pairs. The error is against ONNX Runtime.
"""

import argparse
import statistics
import sys
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import netkiln
from benchmarks import outputs, saturation, timing
from benchmarks.models import CASES, Feed, model_path
from benchmarks.peers import PEERS, CannotRun, hold_to
from benchmarks.quantized_models import SHARED, int8_path, qonnx_path, standard_path
from netkiln.report.terminal import duration, show_table

RIVALS = ("onnxruntime", "openvino")
COLUMNS = ("netkiln", *RIVALS, *(f"{peer}*" for peer in RIVALS))
SPIN_SECONDS = 0.1


@dataclass(frozen=True)
class Race:
    ours: Path
    theirs: Path
    feed: Feed
    may_tie: bool = True


def _cnv(name: str, pairs: bool) -> Race:
    picture = np.load(SHARED / "data" / "cifar10_test100.npz")["x"][0]
    feed = {"x": picture.reshape(1, 3, 32, 32) / np.float32(255)}
    return Race(qonnx_path(name), standard_path(name, pairs), feed, may_tie=False)


def _same(make: Callable[[str], Path], name: str) -> Race:
    return Race(path := make(name), path, CASES[name].feed())


#: Those that need the third-party models beside the checkout.
SHARED_RACES: dict[str, Callable[[], Race]] = {
    **{
        f"cnv_{bits}" + "_qdq" * pairs: partial(_cnv, f"cnv_{bits}", pairs)
        for bits in ("w1a1", "w1a2", "w2a2")
        for pairs in (False, True)
    },
    **{name: partial(_same, model_path, name) for name in ("kws_int8_qdq", "kws_int8_qoperator")},
    "vww_mobilenet_int8": partial(_same, int8_path, "vww_mobilenet"),
}
RACES = SHARED_RACES | {
    **{
        f"{name}_int8": partial(_same, int8_path, name)
        for name in ("resnet18", "resnet50", "mobilenet_v2")
    },
    "minilm_dynamic": partial(_same, model_path, "minilm_dynamic"),
}


def race(name: str, seconds: float, misses: list[str], **options: Any) -> list[str]:
    """One row of the table. An output that disagrees with ONNX Runtime's goes into `misses`."""
    case, threads = RACES[name](), options["threads"]
    shapes = {key: x.shape for key, x in case.feed.items()}
    program = netkiln.compile(case.ours, shapes=shapes, **options)
    error, wrong = outputs.judge(
        program, case.ours, case.feed, case.theirs, shapes=shapes, **options
    )
    if error > program.report["tolerance"] and not case.may_tie:
        wrong.append(f"the output is off by {error:.0e}")
    misses += (f"{name}: against ONNX Runtime, {words}" for words in wrong)
    calls: dict[str, Any] = {"netkiln": lambda: program.run(case.feed)}
    for peer in RIVALS:
        try:
            calls[peer] = PEERS[peer](case.theirs, case.feed, threads)
            if saturation.happens(peer, calls[peer], case.theirs, case.feed):
                calls[f"{peer}*"] = calls[peer]
                calls[peer] = PEERS[peer](case.theirs, case.feed, threads, exact_bytes=True)
        except CannotRun as reason:
            print(f"{peer}: {name} {reason}")
    times = timing.interleave(calls, seconds, SPIN_SECONDS if threads > 1 else 0)
    cells = [duration(statistics.median(times[x])) if x in times else "" for x in COLUMNS]
    own = times.pop("netkiln")
    exact = [rounds for peer, rounds in times.items() if peer in RIVALS]
    ratios = (timing.ratio(min(x, key=statistics.median), own) for x in (exact, times.values()))
    return [name, *cells, *ratios, f"{error:.0e}"]


def mnist_through_tfc(name: str, **options: Any) -> str:
    """All 10,000 test pictures in one `run_many`."""
    data = np.load(SHARED / "data" / "mnist_test.npz")
    program = netkiln.compile(qonnx_path(name), divide=255, **options)
    [(key, wanted)] = program.inputs.items()
    feed = {key: data["x"].reshape(-1, *wanted.shape)}
    [scores] = program.run_many(feed).values()
    right = np.mean(scores.argmax(-1).ravel() == data["y"])
    seconds = statistics.median(timeit.repeat(lambda: program.run_many(feed), number=1))
    return f"{name}: MNIST's test set takes {duration(seconds)}, and {right:.2%} is right"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*RACES, "tfc"]
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--isa", default="native", help="ours, and OpenVINO's if avx2 or avx512")
    parser.add_argument("--seconds", type=float, default=4, help="of timing, for each model")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.models if name not in known]:
        parser.error(f"there is no model {unknown[0]!r}; the models: {', '.join(known)}")
    models = arguments.models or known
    if not SHARED.is_dir():
        print(f"The third-party models are left out: they are not at {SHARED}.\n")
        models = [name for name in models if name not in (*SHARED_RACES, "tfc")]

    options = {"threads": arguments.threads, "isa": arguments.isa}
    held = [f"{peer} is held to {arguments.isa}" for peer in hold_to(arguments.isa)]
    settings = ", ".join([*(f"{name}: {value}" for name, value in options.items()), *held])
    print(f"{__doc__}\n{settings}")
    for peer in RIVALS:
        usual, exact = (
            "saturates" if saturation.on_probe(peer, x) else "is exact" for x in (False, True)
        )
        print(f"On the largest products, {peer} {usual} by default, and {exact} in its exact mode.")
    print(flush=True)
    misses: list[str] = []
    if rows := [race(x, arguments.seconds, misses, **options) for x in models if x in RACES]:
        show_table(("model", *(f">{x}" for x in (*COLUMNS, "ratio", "to any", "error"))), rows)
        print(timing.summary({name: ratio for name, *_, ratio, _, _ in rows}))
    if "tfc" in models:
        lines = (mnist_through_tfc(f"tfc_{x}", **options) for x in ("w1a1", "w1a2", "w2a2"))
        print("", *lines, sep="\n")
    if misses:
        sys.exit("\n".join(misses))


if __name__ == "__main__":
    main()
