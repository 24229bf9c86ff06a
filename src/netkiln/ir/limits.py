"""Limits on what a model may ask for, so that a damaged or hostile file is refused quickly.

They hold while a model is read. No later stage makes a graph much larger than it was then.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from math import prod

from netkiln.ir.errors import LimitError, OptionError
from netkiln.ir.types import TensorType

DEFAULTS = {"tensor_bytes": 16 << 30, "nodes": 500_000, "depth": 24, "folded_bytes": 2 << 30}


@dataclass
class _Budget:
    allowed: Mapping[str, int]
    spent: dict[str, int] = field(default_factory=lambda: dict.fromkeys(DEFAULTS, 0))


_budget: ContextVar[_Budget | None] = ContextVar("budget", default=None)


def _chosen(given: object) -> dict[str, int]:
    """Every limit, with the user's values in place of the defaults."""
    if given is None:
        return dict(DEFAULTS)
    if isinstance(given, str):
        try:
            given = {k.strip(): float(n) for k, n in (x.split("=") for x in given.split(","))}
        except ValueError:
            raise OptionError(f"limits are written nodes=1e6,depth=30, not {given!r}") from None
    if not isinstance(given, Mapping):
        raise OptionError(f"limits must map names of limits to numbers, not be {given!r}")
    for name, value in given.items():
        if name not in DEFAULTS:
            raise OptionError(f"there is no limit {name!r}; the limits: {', '.join(DEFAULTS)}")
        if type(value) not in (int, float) or not 0 <= value < 1 << 63:
            raise OptionError(f"the limit {name} must be a number from 0 to 9e18, not {value!r}")
    return DEFAULTS | {name: int(value) for name, value in given.items()}


@contextmanager
def limited(given: object) -> Iterator[None]:
    """Hold the reading of one model to these limits. Outside, the checks below do nothing."""
    token = _budget.set(_Budget(_chosen(given)))
    try:
        yield
    finally:
        _budget.reset(token)


def check(limit: str, amount: int, problem: str) -> None:
    if (budget := _budget.get()) and amount > budget.allowed[limit]:
        raise LimitError(
            f"{problem}, which is over the limit {limit} = {budget.allowed[limit]:,}. "
            f"To raise it, give --limits {limit}=N or limits={{{limit!r}: N}}"
        )


def spend(limit: str, amount: int, problem: str) -> None:
    """Add `amount` to a running total, which takes the place of `{}` in `problem`."""
    if budget := _budget.get():
        budget.spent[limit] += amount
        if (total := budget.spent[limit]) > budget.allowed[limit]:
            check(limit, total, f"{total:,}".join(problem.rsplit("{}", 1)))


def check_tensor(place: object, tensor: TensorType) -> None:
    """An open size counts as 1."""
    size = tensor.dtype.itemsize * prod(max(n, 1) for n in tensor.shape if isinstance(n, int))
    if (budget := _budget.get()) and size > budget.allowed["tensor_bytes"]:
        check("tensor_bytes", size, f"{place}: a tensor of {tensor} takes {size:,} bytes")


def admit(place: object, tensor: TensorType) -> None:
    """Count one more of the model's tensors."""
    check_tensor(place, tensor)
    spend("nodes", 1, "with its loops unrolled, the model has at least {} nodes")


@contextmanager
def deeper() -> Iterator[None]:
    """Meanwhile a branch or the body of a loop is read."""
    spend("depth", 1, "the model's subgraphs lie {} deep")
    try:
        yield
    finally:
        spend("depth", -1, "")
