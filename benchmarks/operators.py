"""Each operator alone on the cpu target, beside ONNX Runtime, called from Python.

A ratio is ONNX Runtime's time over ours, so above 1 we are faster; quartiles are in brackets.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import onnx

import netkiln
from benchmarks import outputs, timing
from benchmarks.operator_cases import OTHERS, TUNED
from benchmarks.peers import open_onnxruntime
from netkiln.report.terminal import duration, show_table

CASES = TUNED | OTHERS
SUITES = {"tuned": TUNED, "others": OTHERS}
#: How long the threads of ONNX Runtime may spin after a call.
SPIN_SECONDS = 0.05


def race(
    name: str, folder: Path, seconds: float, threads: int, isa: str
) -> tuple[float, list[str], list[str]]:
    """The ratio, a row of the table, and the outputs that disagree."""
    feed, path = CASES[name].feed, folder / "model.onnx"
    onnx.save(CASES[name].model(), path)
    program = netkiln.compile(path, threads=threads, isa=isa)
    _, wrong = outputs.judge(program, path, feed, path, threads=threads, isa=isa)
    calls = {"ours": lambda: program.run(feed), "theirs": open_onnxruntime(path, feed, threads)}
    ours, theirs = timing.interleave(calls, seconds, SPIN_SECONDS * (threads > 1)).values()
    ratio = statistics.median(a / b for a, b in zip(theirs, ours, strict=True))
    times = (duration(statistics.median(rounds)) for rounds in (ours, theirs))
    return ratio, [name, *times, timing.ratio(theirs, ours)], [f"{name}: {x}" for x in wrong]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = "operators, such as Resize, or the suites tuned and others"
    parser.add_argument("names", nargs="*", default=list(SUITES), help=f"{known}; all by default")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--isa", default="native")
    parser.add_argument("--seconds", type=float, default=0.5, help="of timing, for each case")
    arguments = parser.parse_args()
    names = []
    for word in arguments.names:
        names += (found := SUITES.get(word) or [x for x in CASES if CASES[x].kind == word])
        if not found:
            parser.error(f"{word!r} is not one of the {known}")
    print(__doc__, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder), arguments.seconds, arguments.threads, arguments.isa
        results = sorted(race(name, *settings) for name in names)
    show_table(("operator", ">netkiln", ">onnxruntime", ">ratio"), [row for _, row, _ in results])
    mean = statistics.geometric_mean(ratio for ratio, _, _ in results)
    print(f"\nThe geometric mean of {len(results)} ratios is {mean:.2f}.")
    if misses := [words for _, _, wrong in results for words in wrong]:
        sys.exit("\n".join(misses))


if __name__ == "__main__":
    main()
