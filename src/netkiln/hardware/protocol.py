"""What a hardware target hands to the API, besides its build."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from netkiln.hardware.parts import Resources
from netkiln.ir import Array, Node


class Core(Protocol):
    """An opened hardware build. The API has checked the arrays that it gets."""

    #: What the latest RTL run counted; empty before the first.
    measured: dict[str, Any]

    def run_many(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """Run one or more samples, which lie along a leading axis, back to back."""

    def check_files(self, tensors: Mapping[str, Array]) -> Mapping[str, bytes]:
        """The files under `check/` for the samples along the leading axis of `tensors`, which are
        the segment's inputs, outputs and probes."""


@dataclass(frozen=True)
class UnitRun:
    """A unit that ran alone on the reference's tensors, and computed `value` for `node`.

    Its cycles may differ from the prediction by `slack`.
    """

    name: str
    node: Node
    value: Array
    predicted_cycles: int
    measured_cycles: int
    slack: float


@dataclass(frozen=True)
class Point:
    """One way to build a model. `setting` is the JSON of the file that `option` takes."""

    label: str
    cycles: int
    clock_mhz: float
    resources: Resources
    option: str
    setting: Mapping[str, Any]
