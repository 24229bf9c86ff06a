"""What open sizes must satisfy. Whatever cannot be decided when a node is built is checked when
the program runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from netkiln.ir import dims
from netkiln.ir.dims import Dim

#: How the name of a size that the data decides begins: it counts something, or picks a branch.
COUNT, BRANCH = MEASURED = "#count_", "#branch_"
PIN_SHAPES = "If the model takes these sizes, pin them with `shapes=` or --shape"


@dataclass(frozen=True)
class Condition:
    """`left == right`, or `left <= right` unless `exact`. `reason` says who needs it, and why.

    If `unless_pinned`, the model may do without it when it is read with its sizes pinned.
    """

    left: Dim
    right: Dim
    exact: bool
    reason: str = field(compare=False)
    unless_pinned: bool = field(default=False, compare=False)

    @property
    def proven(self) -> bool:
        return self.left == self.right or (not self.exact and dims.at_most(self.left, self.right))

    @property
    def refuted(self) -> bool:
        too_small = self.exact and dims.at_most(self.left + 1, self.right)
        return too_small or dims.at_most(self.right + 1, self.left)

    @property
    def size_names(self) -> list[str]:
        return sorted({symbol.name for symbol in dims.symbols(self.left, self.right)})

    @property
    def measured(self) -> list[str]:
        """Those of its sizes that the data decides."""
        return [name for name in self.size_names if name.startswith(MEASURED)]

    @property
    def advice(self) -> str:
        """How to get a build that does without it, if the model may."""
        if self.measured:
            flags = " ".join(f"--value '{name}=N'" for name in self.measured)
            return f"If the model takes another value N, pin it with `values=` or {flags}"
        return PIN_SHAPES if self.unless_pinned else ""

    def bind(self, sizes: Mapping[str, Dim]) -> Condition:
        left, right = dims.substitute(self.left, sizes), dims.substitute(self.right, sizes)
        return replace(self, left=left, right=right)

    def __str__(self) -> str:
        relation = "equal" if self.exact else "be at most"
        return f"{self.reason}: {self.left} must {relation} {self.right}"


def equal(left: Dim, right: Dim, reason: str) -> Condition:
    return Condition(left, right, True, reason)


def at_most(left: Dim, right: Dim, reason: str) -> Condition:
    return Condition(left, right, False, reason)
