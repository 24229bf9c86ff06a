"""Loop nests, and the splitting and merging of loops that leaves their indices simple."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

from netkiln.codegen import indices
from netkiln.codegen.indices import Index
from netkiln.codegen.scalar import Line, expressions
from netkiln.ir import Dim, DType, Expr, Shape, dims
from netkiln.ir.dims import Call, Symbol


@dataclass(frozen=True)
class Loop:
    """Runs `symbol` over [begin, end)."""

    symbol: Symbol
    end: Dim
    begin: Dim = 0

    @staticmethod
    def over(name: str, count: Dim) -> Loop:
        return Loop(next(iter(indices.variable(name, count).symbols)), count)

    @property
    def name(self) -> str:
        return self.symbol.name.removeprefix(indices.LOCAL)

    @property
    def index(self) -> Expr:
        return dims.of(self.symbol)

    @property
    def count(self) -> Dim:
        """The most trips that it makes."""
        return self.symbol.high + 1

    @property
    def is_whole(self) -> bool:
        return (self.begin, self.end) == (0, self.count)


def loops_over(prefix: str, shape: Shape) -> tuple[tuple[Loop, ...], Index]:
    """A loop for each axis that has more than one element, and the index that they run over."""
    loops = [Loop.over(f"{prefix}{axis}", count) for axis, count in enumerate(shape)]
    index = tuple(0 if loop.end == 1 else loop.index for loop in loops)
    return tuple(loop for loop in loops if loop.end != 1), index


@dataclass(frozen=True)
class Accumulator:
    name: str
    dtype: DType
    start: str


@dataclass(frozen=True)
class Nest:
    """For each trip of `loops`, in any order: start the accumulators, run `step` for each trip of
    `inner` in order, then run `body`, which may read the last accumulator.

    If `combine` names a function, the steps may be shared among copies of the one accumulator,
    which that function then merges.
    """

    loops: tuple[Loop, ...]
    body: tuple[Line, ...]
    inner: tuple[Loop, ...] = ()
    step: tuple[Line, ...] = ()
    accumulators: tuple[Accumulator, ...] = ()
    combine: str | None = None

    @property
    def work(self) -> Dim:
        """The number of statements that it runs."""
        steps = dims.product(loop.count for loop in self.inner) * len(self.step)
        return dims.product(loop.count for loop in self.loops) * (steps + len(self.body))

    def expressions(self) -> list[Dim]:
        limits = [end for loop in self.loops + self.inner for end in (loop.begin, loop.end)]
        return [d for d in expressions(self.step + self.body) + limits if isinstance(d, Expr)]

    def substituted(self, values: Mapping[str, Dim]) -> Nest:
        def lines(block: tuple[Line, ...]) -> tuple[Line, ...]:
            return tuple(
                tuple(p if isinstance(p, str) else dims.substitute(p, values) for p in line)
                for line in block
            )

        inner = tuple(
            Loop(x.symbol, dims.substitute(x.end, values), dims.substitute(x.begin, values))
            for x in self.inner
        )
        return replace(self, body=lines(self.body), step=lines(self.step), inner=inner)

    def simplified(self) -> Nest:
        """Split loops until divisions cancel, then merge those that walk memory as one."""
        nest = self
        while (better := nest._split()) is not None:
            nest = better
        while (better := nest._merged()) is not None:
            nest = better
        return nest

    def _with(self, old: tuple[Loop, ...], new: tuple[Loop, ...]) -> Nest:
        def swapped(loops: tuple[Loop, ...]) -> tuple[Loop, ...]:
            return tuple(
                y for x in loops for y in (new if x == old[0] else () if x in old else [x])
            )

        return replace(self, loops=swapped(self.loops), inner=swapped(self.inner))

    def _split(self) -> Nest | None:
        atoms = (atom for dim in self.expressions() for atom in dims.atoms(dim))
        divisions = dict.fromkeys(
            a for a in atoms if isinstance(a, Call) and a.function == "floordiv"
        )
        for division in divisions:
            for loop in self.loops + self.inner:
                stride = dims.coefficient(division.left, loop.symbol)
                if stride is None or not loop.is_whole or not dims.at_most(1, stride):
                    continue
                period = division.right // stride
                exact = period * stride == division.right and period not in (0, 1, loop.end)
                if exact and (trips := _quotient(loop.end, period)) is not None:
                    high, low = (
                        Loop.over(loop.name + "h", trips),
                        Loop.over(loop.name + "l", period),
                    )
                    value = high.index * period + low.index
                    return self._with((loop,), (high, low)).substituted({loop.symbol.name: value})
        return None

    def _merged(self) -> Nest | None:
        found = self.expressions()
        for loops in (self.loops, self.inner):
            for a, b in pairwise(loops):
                if a.is_whole and b.is_whole and all(_continues(d, a, b) for d in found):
                    both = Loop.over(b.name, a.end * b.end)
                    values: dict[str, Dim] = {a.symbol.name: 0, b.symbol.name: both.index}
                    return self._with((a, b), (both,)).substituted(values)
        return None


def _quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b`, if that is a polynomial."""
    result = a // b
    return result if set(dims.atoms(result)) <= set(dims.atoms(a)) and result * b == a else None


def _continues(dim: Dim, outer: Loop, inner: Loop) -> bool:
    long, short = (dims.coefficient(dim, loop.symbol) for loop in (outer, inner))
    return long is not None and short is not None and long == short * inner.end
