"""The cost model's common terms. A cycle is the time of two vector multiply-adds."""

from collections.abc import Callable
from dataclasses import dataclass

from netkiln.ir import Node
from netkiln.ir.dims import ceil_div
from netkiln.targets.cpu.machine import Machine

#: Independent multiply-adds that hide their latency.
IN_FLIGHT = 8
#: Bytes a cycle between the first two caches.
NEAR_RATE = 32
FIRST_CACHE = 32 << 10
#: The cycles for each vector of a transpose.
TRANSPOSE = 12


@dataclass(frozen=True)
class Offer:
    """One way to compute a node, and the cycles that all the threads together would spend on it.

    One that the user `forced` wins at any cost. `growth` is the bytes that it adds to the weights.
    """

    cycles: float
    build: Callable[[], Node]
    forced: bool = False
    growth: int = 0


def step(rows: int, vectors: int) -> float:
    """The cycles for one step of a register tile along the depth."""
    return (max(rows * vectors, IN_FLIGHT) + 0.2 * rows + 0.4 * vectors) / 2


def streamed(cycles: float, weight_bytes: float, machine: Machine) -> float:
    """Arithmetic while weights arrive. Neither hides the other perfectly."""
    waiting = weight_bytes / machine.weight_rate
    return max(cycles, waiting) + min(cycles, waiting) / 4


def shared(items: int, threads: int) -> int:
    """`items`, counting the turns in which some threads have none."""
    return ceil_div(items, threads) * threads
