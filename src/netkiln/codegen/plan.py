"""A plan: a graph's kernels in order, where each finds its tensors, and the C that runs them.

A target says how one kernel is written and launched. Its own template extends `plan.c.j2`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from netkiln.codegen import c, memory, program
from netkiln.codegen.places import Buffer, Place
from netkiln.codegen.program import Check, Item, Nested
from netkiln.codegen.scalar import Frame
from netkiln.ir import Dim, Graph, dims
from netkiln.ir.conditions import Condition
from netkiln.ir.sizes import CAPACITY, SizeTable
from netkiln.ops import Loop, Scatter

#: Files are compiled side by side, and one long function costs more than its parts.
_FILE_BYTES = 48_000
_LAUNCHES_A_FUNCTION = 32


class Described(Protocol):
    """What the report shows of a kernel's code."""

    @property
    def kind(self) -> str: ...
    @property
    def flops(self) -> Dim: ...
    @property
    def notes(self) -> Mapping[str, Any]: ...


Code = TypeVar("Code", bound=Described)


@dataclass(frozen=True)
class Step(Generic[Code]):
    frame: Frame
    code: Code
    scratch: Buffer | None

    @property
    def buffers(self) -> list[Buffer]:
        own = [self.scratch] if self.scratch else []
        return [place.buffer for place in self.frame.pointers] + own


def _unpickable(frame: Frame) -> Iterator[tuple[Dim, Dim]]:
    """The size of each indexed tensor that may turn out empty, and how many elements are picked.

    A kernel puts 0 in place of a bad index, so it must not start where even 0 is out of range.
    """
    for node in frame.checks:
        if not dims.at_most(1, size := node.inputs[0].type.size):
            yield size, (node.inputs[1] if isinstance(node.op, Scatter) else node).type.size


class Plan(ABC, Generic[Code]):
    """`statuses` are the messages for the ways that a run can fail: the target's own first."""

    def __init__(self, graph: Graph, tree: list[Item], statuses: Sequence[str] = ()) -> None:
        self._sizes = SizeTable(graph)
        self.steps: list[Step[Code]] = []
        touched: list[list[Buffer]] = []
        for item in program.flattened(tree):
            if isinstance(item, Frame):
                self.steps.append(self._step(item))
                touched.append(self.steps[-1].buffers)
            elif isinstance(item, Nested):
                touched.append(item.buffers)
        self.arena = memory.plan_arena(touched)
        self.weights, self._offsets = memory.pack_weights(b for some in touched for b in some)
        self.statuses: list[str | Condition] = [*statuses]
        self._functions: dict[str, int] = {}
        self._unplanned = enumerate(self.steps)
        self._parts: list[list[dict[str, Any]]] = []
        self._main = self._sequence(tree)

    @abstractmethod
    def _step(self, frame: Frame) -> Step[Code]:
        """Write one kernel."""

    @abstractmethod
    def _function(self, step: Step[Code]) -> str:
        """A kernel's definition, with `NK_NUMBER` where its number goes. Twins share one."""

    @abstractmethod
    def _launch_values(self, step: Step[Code]) -> dict[str, Any]:
        """What the template's block `launch` needs, besides what `_launch` gives it."""

    def layers(self) -> list[dict[str, Any]]:
        """The report's rows, one a kernel."""
        rows = []
        for step in self.steps:
            kernel = step.frame.kernel
            sources = dict.fromkeys(s for node in reversed(kernel.members) for s in node.sources)
            lead = (
                (kernel.anchor and kernel.anchor.sources) or tuple(sources) or kernel.root.sources
            )
            rows.append({
                "name": lead[0].name if lead else kernel.root.label,
                "kind": step.code.kind,
                "sources": [source.name for source in sources],
                "output": str(kernel.root.type),
                "flops": step.code.flops if isinstance(step.code.flops, int) else None,
                **step.code.notes,
            })  # fmt: skip
        return rows

    def _texts(self) -> tuple[dict[str, Any], list[str]]:
        """The values for `plan.c.j2`, and the kernels, a text a file, unless they fit into it."""
        groups = [""]
        for text, number in self._functions.items():
            groups += [""] * (len(groups[-1]) > _FILE_BYTES)
            groups[-1] += text.replace("NK_NUMBER", str(number))
        values = {
            "functions": len(self._functions),
            "definitions": groups.pop() if len(groups) == 1 else "",
            "fixed": self.arena.fixed,
            "slots": [[*map(self._largest, slot)] for slot in self.arena.slots],
            "parts": self._parts,
            "main": self._main,
        }
        return values, groups

    def _sequence(self, items: Sequence[Item]) -> range:
        """Plan `items` as functions, and give their numbers."""
        rows = []
        for item in items:
            if isinstance(item, Check):
                rows.append(self._check(item))
            elif isinstance(item, Nested):
                rows.append(self._nested(item))
            else:
                rows.append(self._launch(*next(self._unplanned)))
        first, size = len(self._parts), _LAUNCHES_A_FUNCTION
        self._parts += (rows[i : i + size] for i in range(0, len(rows), size))
        return range(first, len(self._parts))

    def _status(self, message: str | Condition) -> str:
        self.statuses.append(message)
        return f"NK_FIRST_PLAN_STATUS + {len(self.statuses) - 1}"

    def _check(self, check: Check) -> dict[str, Any]:
        tests, size = [], None
        if measure := check.measure:
            size = self._size(measure.name)
            bound = dims.LARGEST_SIZE if measure.bound is None else measure.bound
            status = self._status(f"{measure.node.label}: a size is out of range")
            tests.append((f"{size} < 0 || {size} > {self._dim(bound)}", status))
            if measure.bound is None:
                tests.append((f"{size} > {self._dim(dims.of(CAPACITY))}", "NK_CAPACITY_TOO_SMALL"))
        for x in check.conditions:
            broken = f"{self._dim(x.left)} {'!=' if x.exact else '>'} {self._dim(x.right)}"
            tests.append((broken, self._status(x)))
        return {"kind": "check", "tests": tests, "measured": size}

    def _nested(self, item: Nested) -> dict[str, Any]:
        op = item.node.op
        row = {
            "kind": "if",
            "comment": c.comment(item.node.label),
            "operands": [*map(self._start, item.operands)],
            "results": [*map(self._start, item.results)],
            "bodies": [*map(self._sequence, item.bodies)],
        }
        if not isinstance(op, Loop):
            return row
        return row | {
            "kind": "loop",
            "spares": [*map(self._start, item.spares)],
            "bytes": [self._dim(y.type.nbytes) for y in op.body.outputs.values()],
            "counter": self._size(op.counter),
            "trips": self._dim(op.trips),
            "conditional": op.conditional,
        }

    def _launch(self, number: int, step: Step[Code]) -> dict[str, Any]:
        frame, text = step.frame, self._function(step)
        labels = " or ".join(node.label for node in frame.checks)
        return self._launch_values(step) | {
            "kind": "launch",
            "number": number,
            "comment": c.comment(frame.kernel.root.label),
            "function": self._functions.setdefault(text, len(self._functions)),
            "tensors": [*map(self._start, frame.pointers)],
            "scratch": self._address(step.scratch, 0) if step.scratch else "NULL",
            "unpickable": [(self._dim(a), self._dim(b)) for a, b in _unpickable(frame)],
            "status": self._status(f"{labels}: an index is out of range") if labels else None,
        }

    def _start(self, place: Place) -> str:
        return self._address(place.buffer, place.start * place.dtype.itemsize)

    def _address(self, buffer: Buffer, offset: Dim) -> str:
        if buffer.space == "weights":
            base, offset = "(char *)call->weights", offset + self._offsets[buffer]
        elif buffer.space == "size":
            base = f"NK_MEASURED(call->{self._size(buffer.size)})"
        elif buffer.space != "arena":
            base = f"(char *)call->{buffer.space}s[{buffer.number}]"
        elif buffer in self.arena.offsets:
            base, offset = "call->workspace", offset + self.arena.offsets[buffer]
        else:
            base = f"call->workspace + run->slots[{self.arena.slot_of[buffer]}]"
        return base if offset == 0 else f"{base} + {self._dim(offset)}"

    def _size(self, name: str) -> str:
        return f"sizes[{self._sizes.names.index(name)}]"

    def _dim(self, dim: Dim) -> str:
        return c.dim(dim, lambda symbol: self._size(symbol.name))

    def _largest(self, dim: Dim) -> str:
        return self._dim(self._sizes.largest(dim))
