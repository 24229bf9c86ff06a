"""What a target hands over: the files of a build, and how to call them."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from netkiln.ir import Array

#: The CUDA stream that the caller of `Program.run` has named, if any.
CALLERS_STREAM: ContextVar[int | None] = ContextVar("stream", default=None)


@dataclass(frozen=True)
class Build:
    """`files` maps relative paths to contents. `recipe` and `report` are JSON-able.

    `recipe` goes into the manifest, and is all that the target needs, besides the files, to open
    the build in this and every later release.
    """

    files: Mapping[str, str | bytes]
    recipe: Mapping[str, Any]
    report: Mapping[str, Any]


class InPlaceFeed(dict[str, Any]):
    """A feed that holds a state, whose inputs `state` maps to its outputs. A runner may write each
    output in `in_place` over the input that it maps to."""

    def __init__(
        self, feed: Mapping[str, Any], in_place: Mapping[str, str], state: Mapping[str, str]
    ) -> None:
        super().__init__(feed)
        self.in_place, self.state = in_place, state


class Runner(Protocol):
    """An opened build. It is safe to call from several threads."""

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """Check `feed` and compute the outputs, which belong to the caller."""

    def run_many(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """The same, with a leading axis of samples on every array."""

    def profile(self, feed: Mapping[str, Any]) -> list[float]:
        """The seconds that each row of the report's `layers` takes in one call."""
