"""Dimensions: integers, or polynomials over named sizes.

An `Expr` is kept in one normal form, so equal polynomials compare equal, and arithmetic whose
result is constant gives a plain `int`. The same expressions serve as loop indices.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count
from math import prod
from typing import Any, Literal, TypeAlias, overload

LARGEST_SIZE = 2**31 - 1
#: Each `min` or `max` doubles the cases of a proof, so one that takes more steps is given up.
_MAX_PROOF_STEPS = 256


@dataclass(frozen=True)
class Symbol:
    """A named integer, known to lie in [low, high]."""

    name: str
    low: int = 1
    high: Dim = LARGEST_SIZE

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Call:
    """A function of two dimensions that no polynomial expresses."""

    function: Literal["floordiv", "min", "max"]
    left: Dim
    right: Dim

    @cached_property
    def _text(self) -> str:
        return f"{self.function}({self.left}, {self.right})"

    def __str__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)


Atom: TypeAlias = Symbol | Call
Monomial: TypeAlias = tuple[Atom, ...]


@dataclass(frozen=True)
class Expr:
    """A sum of (product of atoms, coefficient) terms, at least one of them not constant."""

    terms: tuple[tuple[Monomial, int], ...]

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset(atom for atom in atoms(self) if isinstance(atom, Symbol))

    @cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process hashes names otherwise."""
        return Expr, (self.terms,)

    def __add__(self, other: Dim) -> Dim:
        return _sum(self, other if isinstance(other, Expr) else int(other))

    def __mul__(self, other: Dim) -> Dim:
        return _product(self, other if isinstance(other, Expr) else int(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        parts = [
            "*".join([str(c)] * (c != 1 or not m) + [str(atom) for atom in m])
            for m, c in self.terms
        ]
        return " + ".join(parts).replace("+ -", "- ").replace("- 1*", "- ")


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


def of(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def size(name: str) -> Expr:
    """The open size called `name`, which is at least 1."""
    return of(Symbol(name))


def as_symbol(dim: Dim) -> Symbol | None:
    match terms(dim):
        case [[[Symbol() as symbol], 1]]:
            return symbol
    return None


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Expr) else (((), int(dim)),)


def from_terms(pairs: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for monomial, factor in pairs:
        total[monomial] = total.get(monomial, 0) + factor
    kept = [(m, c) for m, c in total.items() if c]
    if not any(m for m, _ in kept):
        return total.get((), 0)
    return Expr(tuple(sorted(kept, key=lambda term: (not term[0], [*map(str, term[0])]))))


# A model's layers repeat the same few shapes, so arithmetic on them is remembered.
@lru_cache(maxsize=1 << 14)
def _sum(a: Expr, b: Dim) -> Dim:
    return from_terms((*a.terms, *terms(b)))


@lru_cache(maxsize=1 << 14)
def _product(a: Expr, b: Dim) -> Dim:
    return from_terms(
        (tuple(sorted(m + n, key=str)), c * d) for m, c in a.terms for n, d in terms(b)
    )


def atoms(dim: Dim) -> Iterator[Atom]:
    """Every atom in `dim`, those inside calls included."""
    for monomial, _ in terms(dim):
        for atom in monomial:
            yield atom
            if isinstance(atom, Call):
                yield from atoms(atom.left)
                yield from atoms(atom.right)


def symbols(*dims: Dim) -> frozenset[Symbol]:
    return frozenset().union(*(dim.symbols for dim in dims if isinstance(dim, Expr)))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def total(dims: Iterable[Dim]) -> Dim:
    return from_terms(term for dim in dims for term in terms(dim))


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Dim, b: Dim) -> Dim: ...
def ceil_div(a: Dim, b: Dim) -> Dim:
    """`a / b` rounded up, for a positive `b`."""
    return (a + b - 1) // b


def minimum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b):
        return a
    return b if at_most(b, a) else of(Call("min", *sorted((a, b), key=str)))


def maximum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b):
        return b
    return a if at_most(b, a) else of(Call("max", *sorted((a, b), key=str)))


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """Replace symbols, by name, and simplify."""
    if not isinstance(dim, Expr) or not any(s.name in values for s in dim.symbols):
        return dim

    def value(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return values.get(atom.name, of(atom))
        left, right = substitute(atom.left, values), substitute(atom.right, values)
        if atom.function == "floordiv":
            return left // right if right != 0 else 0
        if isinstance(left, int) and isinstance(right, int):
            return min(left, right) if atom.function == "min" else max(left, right)
        return (minimum if atom.function == "min" else maximum)(left, right)

    parts = [product(map(value, monomial)) * factor for monomial, factor in dim.terms]
    return int(sum(static(parts))) if is_static(parts) else total(parts)


def coefficient(dim: Dim, atom: Atom) -> Dim | None:
    """The `c` of `dim = c * atom + rest`, or None if `dim` is not linear in `atom`."""
    linear = [(m, c) for m, c in terms(dim) if m.count(atom) == 1]
    if len(linear) != sum(found == atom for found in atoms(dim)):
        return None
    return from_terms((tuple(a for a in m if a != atom), c) for m, c in linear)


@lru_cache(maxsize=1 << 14)
def bounds(dim: Dim) -> tuple[int, int]:
    """An interval that holds every value of `dim`."""
    low = high = 0
    for monomial, factor in terms(dim):
        span = [factor]
        for atom in monomial:
            span = [a * b for a in (min(span), max(span)) for b in _atom_bounds(atom)]
        low, high = low + min(span), high + max(span)
    return low, high


def _atom_bounds(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return atom.low, bounds(atom.high)[1]
    (a, b), (c, d) = bounds(atom.left), bounds(atom.right)
    if atom.function == "min":
        return min(a, c), min(b, d)
    if atom.function == "max":
        return max(a, c), max(b, d)
    if c < 0:
        return -max(-a, b), max(-a, b)
    quotients = [n // max(m, 1) for n in (a, b) for m in (c, d)]
    return min(quotients), max(quotients)


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` can be proved for all sizes."""
    return _never_negative(b - a)


@lru_cache(maxsize=1 << 14)
def _never_negative(dim: Dim) -> bool:
    return _prove(dim, count())


def _prove(dim: Dim, steps: Iterator[int]) -> bool:
    low, high = bounds(dim)
    if low >= 0 or high < 0 or next(steps) >= _MAX_PROOF_STEPS:
        return low >= 0
    # Intervals forget that `i <= n - 1` or `min(a, b) <= a`: try each such atom at its extreme.
    for atom in dict.fromkeys(atom for monomial, _ in terms(dim) for atom in monomial):
        factor = coefficient(dim, atom)
        if factor is None:
            continue
        rising, falling = bounds(factor)[0] >= 0, bounds(factor)[1] <= 0
        rest = dim - factor * of(atom)
        match atom:
            case Symbol(high=Expr() as top) if falling:
                return _prove(rest + factor * top, steps)
            case Call("min" | "max", left, right) if rising or falling:
                either = (atom.function == "max") == rising
                cases = (_prove(rest + factor * side, steps) for side in (left, right))
                return any(cases) if either else all(cases)
            case Call("floordiv", left, int(by)) if by > 0 and (rising or falling):
                # `by * atom` lies from `left - by + 1` to `left`, and `dim` is an integer.
                if _prove(by * rest + factor * (left - (by - 1) * rising) + by - 1, steps):
                    return True
    return False


@lru_cache(maxsize=1 << 14, typed=True)
def _floordiv(a: Dim, b: Dim) -> Dim:
    if a == b:
        return 1
    whole, rest = _divide_terms(a, b)
    if rest == 0 or (at_most(0, rest) and at_most(rest, b - 1)):
        return whole
    if isinstance(b, int) and b > 0 and isinstance(rest, Expr):
        carry = dict(rest.terms).get((), 0) // b
        whole, rest = whole + carry, rest - carry * b
        for monomial, factor in terms(rest):
            match monomial, factor:
                case [Call("floordiv", inner, int(first)) as atom], 1 if first > 0:
                    return whole + (inner + (rest - of(atom)) * first) // (first * b)
    if isinstance(rest, int) and isinstance(b, int):
        return whole + rest // b
    return whole + of(Call("floordiv", rest, b))


def _divide_terms(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Split `a` into `whole * b + rest`, taking into `whole` the terms that `b` divides."""
    leading, factor = max(terms(b), key=lambda term: len(term[0]))
    quotients = []
    for monomial, c in terms(a):
        if c % factor == 0 and all(monomial.count(x) >= leading.count(x) for x in leading):
            remaining = list(monomial)
            for atom in leading:
                remaining.remove(atom)
            quotients.append((tuple(remaining), c // factor))
    whole = from_terms(quotients)
    rest = a - whole * b
    return (whole, rest) if len(terms(b)) == 1 or rest == 0 else (0, a)


def is_static(shape: Iterable[Dim]) -> bool:
    return not any(isinstance(dim, Expr) for dim in shape)


def static(shape: Iterable[Dim]) -> tuple[int, ...]:
    """`shape` as integers, for callers that know it to have no open size."""
    fixed = tuple(shape)
    assert is_static(fixed), fixed
    return fixed  # type: ignore[return-value]


def estimate(*shape: Dim) -> int:
    """A typical product of `shape`, for cost models: each open size counts as 64."""
    guesses = {symbol.name: 64 for symbol in symbols(*shape)}
    return prod(max(n, 0) for n in static(substitute(dim, guesses) for dim in shape))
