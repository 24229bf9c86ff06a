"""Run every node case of onnx. Each must pass, or be on the list of refusals and be refused."""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat

from netkiln.runtime.toolchain import cores
from tests.conformance.cases import PASSES, is_expected, node_cases, outcome


def run(name, target):
    return outcome(node_cases()[name], target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the names that match")
    parser.add_argument("--targets", nargs="+", default=["reference", "cpu"])
    parser.add_argument("--jobs", type=int, default=cores())
    arguments = parser.parse_args()
    names = [name for name in node_cases() if re.search(arguments.pattern, name)]
    surprises, fork = 0, multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(arguments.jobs, fork) as pool:
        os.environ["NETKILN_CACHE"] = cache
        for target in arguments.targets:
            counts = Counter()
            for name, found in zip(names, pool.map(run, names, repeat(target)), strict=True):
                counts[found if found in (*PASSES, "refused") else "failed"] += 1
                surprises += not is_expected(name, found)
                if found == PASSES[1] or not is_expected(name, found):
                    print(f"{target}: {name}: {found}", flush=True)
            summary = ", ".join(f"{counts[kind]} {kind}" for kind in (*PASSES, "refused", "failed"))
            print(f"{target}: of {len(names)} cases, {summary}", flush=True)
    sys.exit(surprises > 0)


if __name__ == "__main__":
    main()
