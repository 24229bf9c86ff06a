"""Plant faults in builds, and count those that change answers and yet pass a check."""

import argparse
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from netkiln.report.terminal import show_table
from tests.mutants.faults import KINDS, code
from tests.mutants.subjects import SHARED, SUBJECTS
from tests.mutants.trial import CHECKS, Bench
from tests.targets.cuda.conftest import EMULATION, build_emulation

GOAL = 0.98

parser = argparse.ArgumentParser("python -m tests.mutants", description=__doc__)
parser.add_argument("words", nargs="*", help="only the builds with all of these in their names")
parser.add_argument("--count", type=int, default=20, help="of each kind, a build; half for code")
parser.add_argument("--seed", type=int, default=0)
given = parser.parse_args()

chosen = [x for x in SUBJECTS if all(word in str(x) for word in given.words)]
if not SHARED.is_dir():
    print(f"The third-party models are left out: they are not at {SHARED}.")
    chosen = [subject for subject in chosen if not subject.needs_shared]
by_build, by_target = defaultdict(list), defaultdict(list)
with tempfile.TemporaryDirectory() as scratch:
    os.environ["NETKILN_CACHE"] = f"{scratch}/cache"
    if any(subject.target == "cuda" for subject in chosen):
        emulation = build_emulation(Path(scratch))
        os.environ |= {"NVCC": str(EMULATION / "nvcc"), "EMULATION_LIBRARY": emulation._name}
    for number, subject in enumerate(chosen):
        bench = Bench(subject, Path(scratch, str(number)))
        for kind in KINDS[subject.target]:
            for mutant in bench.mutants(kind, given.count // (1 + (kind is code)), given.seed):
                by_build[str(subject)].append(mutant)
                by_target[subject.target].append(mutant)
                if mutant.missed_by:
                    print(f"{subject}: {mutant.description} passes {', '.join(mutant.missed_by)}")
            print(f"{subject}: done with {kind.__name__.replace('_', ' ')}", flush=True)


def shares_caught(mutants):
    return [sum(check not in x.missed_by for x in mutants) / len(mutants) for check in CHECKS]


rows = [
    (name, str(len(mutants)), *(f"{share:.1%}" for share in shares_caught(mutants)))
    for name, mutants in (by_build | by_target).items()
]
show_table(("build", ">mutants", *(f">{check}" for check in CHECKS)), rows)
sys.exit(any(min(shares_caught(mutants)) < GOAL for mutants in by_target.values()))
