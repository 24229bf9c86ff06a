"""Timing rivals on a noisy machine: they take turns, and only neighbouring turns are compared."""

import math
import statistics
import time
import timeit
from collections.abc import Callable, Mapping
from typing import Any

from netkiln.report.terminal import duration

LEAST_ROUNDS = 7
BATCH_SECONDS = 0.002
BATCHES_A_TURN = 3


def timed(call: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, str]:
    start = time.perf_counter()
    return call(*arguments, **options), duration(time.perf_counter() - start)


def interleave(
    calls: Mapping[str, Callable[[], object]], seconds: float, pause: float = 0.0
) -> dict[str, list[float]]:
    """For each rival, its time for one call in each round.

    A turn is a few batches of calls, of which the fastest counts: the first finds the caches full
    of another's weights. `pause` lets the last rival's spinning threads go to sleep.
    """
    counts = {
        name: math.ceil(BATCH_SECONDS / min(timeit.repeat(call, number=1, repeat=3)))
        for name, call in calls.items()
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    order, end = list(calls), time.perf_counter() + seconds
    while len(times[order[0]]) < LEAST_ROUNDS or time.perf_counter() < end:
        for name in order:
            time.sleep(pause)
            batches = timeit.repeat(calls[name], number=counts[name], repeat=BATCHES_A_TURN)
            times[name].append(min(batches) / counts[name])
        order.append(order.pop(0))
    return times


def ratio(theirs: list[float], ours: list[float]) -> str:
    """The median of the rounds' ratios, with its quartiles."""
    low, middle, high = statistics.quantiles([a / b for a, b in zip(theirs, ours, strict=True)])
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def summary(ratios: Mapping[str, str]) -> str:
    """The geometric mean and the worst of the models' ratios, each as `ratio` gave it."""
    medians = {name: float(text.split()[0]) for name, text in ratios.items()}
    mean, worst = statistics.geometric_mean(medians.values()), min(medians, key=medians.__getitem__)
    return f"geometric mean {mean:.2f}; worst {medians[worst]:.2f}, on {worst}"
