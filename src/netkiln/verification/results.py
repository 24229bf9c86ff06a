"""What a verification finds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from netkiln.ir import Array
from netkiln.verification import tolerances

Tensors = Mapping[str, Array]


@dataclass(frozen=True)
class Difference:
    """A tensor that breaks the contract. `node` is the model's node that computes it."""

    stage: str
    tensor: str
    node: str
    error: float
    detail: str

    def __str__(self) -> str:
        origin = f", from {self.node}," if self.node else ""
        return f"at stage {self.stage}, {self.tensor!r}{origin} {self.detail}"


@dataclass(frozen=True)
class Ties:
    """What came of values that lay on a rounding step, and fell the other way than the model's.

    Of `samples`, the outputs of `affected` differ, and `top1_changed` have another best class.
    """

    values: int
    samples: int
    affected: int
    top1_changed: int

    def __str__(self) -> str:
        share = f"{self.affected} of {self.samples} samples ({self.affected / self.samples:.1%})"
        return f"rounding ties change {share}, and the top-1 class of {self.top1_changed}"


@dataclass(frozen=True)
class Row:
    """One stage. `error` is that of its worst element, as `tolerances.compare` measures it.

    It may exceed the tolerance in a good row, if `ties` account for the excess, or if the model is
    `ill_conditioned`, so that rounding alone does.
    """

    stage: str
    error: float
    difference: Difference | None
    ties: Ties | None = None
    ill_conditioned: bool = False

    @property
    def ok(self) -> bool:
        return self.difference is None

    @property
    def remark(self) -> str:
        """Why the row fails, or why it passes with an error past the tolerance."""
        widened = "the model is ill-conditioned, so the tolerance follows its rounding noise"
        reasons = [self.difference, self.ties, self.ill_conditioned and widened]
        return "; ".join(map(str, filter(None, reasons)))


@dataclass(frozen=True)
class Verification:
    """A row for each stage, in order, the target's last. `tolerance` is the target's."""

    rows: tuple[Row, ...]
    tolerance: float
    #: A quantised model's layers that stay in floating point, each with the reason.
    float_layers: Mapping[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return self.first_difference is None

    @property
    def first_difference(self) -> Difference | None:
        return next((row.difference for row in self.rows if row.difference), None)

    def __bool__(self) -> bool:
        return self.ok


def compared(
    stage: str, actual: Tensors, expected: Tensors, tolerance: float, margins: Tensors | None = None
) -> Row:
    """Compare the tensors that both have, in the order of `expected`."""
    found = {
        name: tolerances.compare(actual[name], y, tolerance, (margins or {}).get(name, 0.0))
        for name, y in expected.items()
        if name in actual
    }
    wrong = (Difference(stage, k, "", d.error, d.detail) for k, d in found.items() if not d.ok)
    error, first = max((d.error for d in found.values()), default=0.0), next(wrong, None)
    return Row(stage, error, first, ill_conditioned=error > tolerance and not first)
