"""Measuring where a build's time goes."""

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from netkiln.runtime import toolchain

_T = TypeVar("_T")
_LEAST_ROUNDS = 5
_PATIENCE_SECONDS = 1


def peak_flops(target: str, report: Mapping[str, Any]) -> float | None:
    """What the cores that a cpu build uses could do at best, in float32 operations a second."""
    if target != "cpu":
        return None
    from netkiln.targets.cpu import peak

    return peak.flops(report["isa"]) * min(int(report["threads"]), toolchain.cores())


def layer_seconds(
    profile: Callable[[Mapping[str, Any]], list[float]], feed: Mapping[str, Any], seconds: float
) -> list[float]:
    """The least time of each layer, so that a busy machine does not make a bottleneck up."""
    rounds = repeated(lambda: profile(feed), seconds, 1)
    while len(rounds) < _LEAST_ROUNDS and sum(map(sum, rounds)) < _PATIENCE_SECONDS:
        rounds.append(profile(feed))
    return [min(times) for times in zip(*rounds, strict=True)]


def repeated(measure: Callable[[], _T], seconds: float, least: int) -> list[_T]:
    """What `measure` gives, called for about `seconds` and at least `least` times."""
    results: list[_T] = []
    end = time.perf_counter() + seconds
    while len(results) < least or time.perf_counter() < end:
        results.append(measure())
    return results
