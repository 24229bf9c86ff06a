"""Indices in 32 bits, which a GPU computes several times as fast as those in 64.

An index fits them, but its terms may cancel and need not. So a sum that may overflow on its way is
computed without a sign, and a division whose numerator may overflow is done in 64 bits.
"""

from netkiln.codegen import c, indices
from netkiln.codegen.scalar import Frame
from netkiln.ir import Dim, dims
from netkiln.ir.dims import Atom, Call

#: A kernel's last block may count past the end.
MAX_ELEMENTS = 2_000_000_000
_OVERFLOW = 1 << 31


class NarrowFrame(Frame):
    def text(self, *line: str | Dim) -> str:
        return "".join(part if isinstance(part, str) else self._index(part) for part in line)

    def _index(self, index: Dim) -> str:
        fits = MAX_ELEMENTS + _subtracted(index) < _OVERFLOW
        if not _varies(index) or (fits and not _needs_64_bits(index)):
            return super().text(index)
        terms = (
            " * ".join([f"{factor:+}u", *map(self._factor, atoms)])
            for atoms, factor in dims.terms(index)
        )
        return f"(int)({' '.join(terms)})"

    def _factor(self, atom: Atom) -> str:
        factor = dims.of(atom)
        cast = "(int64_t)" if _needs_64_bits(factor) else ""
        return c.dim(factor, lambda symbol: cast + self._name(symbol))


def _varies(dim: Dim) -> bool:
    """Whether `dim` is an index, and not a size."""
    return any(symbol.name.startswith(indices.LOCAL) for symbol in dims.symbols(dim))


def _term_bounds(dim: Dim) -> list[tuple[int, int]]:
    return [dims.bounds(dims.from_terms([term])) for term in dims.terms(dim)]


def _subtracted(dim: Dim) -> int:
    return -sum(min(low, 0) for low, _ in _term_bounds(dim))


def _needs_64_bits(dim: Dim) -> bool:
    calls = (atom for atom in dims.atoms(dim) if isinstance(atom, Call))
    return any(_may_overflow(side) for call in calls for side in (call.left, call.right))


def _may_overflow(operand: Dim) -> bool:
    match dims.terms(operand):
        case [[[_], 1]]:
            return False
    largest = sum(max(-low, high) for low, high in _term_bounds(operand))
    return _varies(operand) and largest >= _OVERFLOW
