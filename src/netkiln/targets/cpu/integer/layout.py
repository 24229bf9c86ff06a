"""Where an integer product finds its operands: what its C and its NumPy meaning both go by."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from netkiln.codegen import indices
from netkiln.ir import Dim, Shape
from netkiln.targets.cpu.gemm.problem import Problem, Tile, tap_offsets
from netkiln.targets.cpu.integer.dots import Dot, Planes
from netkiln.targets.cpu.integer.steps import Steps

_T = TypeVar("_T")


class Operands(NamedTuple, Generic[_T]):
    """The padded activations; the weights, `[*batches, panel, word, column, element]`; those that
    they lack; the residual; a last lookup table; and the steps' `[*batches, panel, row, column]`.
    """

    x: _T
    panels: _T
    outliers: _T | None
    skip: _T | None
    lookup: _T | None
    table: _T | None


@dataclass(frozen=True)
class Layout:
    """Sums that take `steps`, and end as int32, bytes or `packed` bits.

    With a pool, the rows of `problem` are the pool's results, and its window steps from one of
    those to the next; `places` are then the corners of the pooled windows, relative to the first.
    """

    problem: Problem
    tile: Tile
    dot: Dot
    #: How many taps of the window's last axis are one run of words.
    merged: int
    places: tuple[tuple[int, ...], ...]
    steps: Steps
    packed: Planes | None

    def operands(self, given: Iterable[_T]) -> Operands[_T]:
        x, panels, *others = given
        present = (self.dot.has_outliers, self.steps.has_skip, self.steps.has_lookup, True)
        return Operands(x, panels, *(others.pop(0) if has and others else None for has in present))

    def runs(self, strides: Shape, itemsize: int) -> list[list[Dim]]:
        """For each place, where each run starts, in bytes from a row's first element."""
        if (window := self.problem.window) is None:
            return [[0]]
        strides = tuple(stride * itemsize for stride in strides)
        size = (*window.size[:-1], window.size[-1] // self.merged)
        taps = tap_offsets(size, self.problem.tap_steps(strides))
        taps += taps[-1:] * (self.dot.is_paired and len(taps) % 2)
        return [[indices.dot(place, strides[1:-1]) + tap for tap in taps] for place in self.places]

    def words(self, panel_words: Dim, runs: int) -> Dim:
        """The length of a run."""
        return panel_words // (runs * self.dot.loads * self.dot.points)
