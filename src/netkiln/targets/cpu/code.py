"""What every kernel writer returns, and the C loops that all of them use."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, ClassVar

from netkiln.codegen import indices
from netkiln.codegen.fusion import Tuned
from netkiln.codegen.nest import Loop, Nest
from netkiln.codegen.scalar import Block, Frame, Line
from netkiln.ir import Dim, dims
from netkiln.runtime import templates
from netkiln.targets.cpu.machine import Machine

#: Loops too long for gcc to unroll as scalars, and worth unrolling once they are a few vectors.
_VECTOR_RUNS = range(24, 129, 8)


@dataclass(frozen=True)
class Code:
    """The body of a function that does items [begin, end) of `items` independent ones.

    It may use `scratch` bytes at the pointer `scratch`, which is its thread's own. `cycles` is a
    guess at its time, good enough to tell whether threads pay. `helpers` are functions that it
    calls, with `NK_NUMBER` in their names where the kernel's number goes. `notes` join its row of
    the report.
    """

    kind: str
    text: str
    items: Dim
    cycles: Dim
    flops: Dim = 0
    scratch: Dim = 0
    helpers: str = ""
    notes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Lines:
    """A kernel whose result comes line by line, `items` each, in tiles of `tile` items.

    Line `i` reads `span` lines of the first operand from `i * stride`, and `weight_bytes` besides.
    """

    items: Dim
    stride: int = 1
    span: int = 1
    tile: int = 1
    weight_bytes: int = 0


@dataclass(frozen=True)
class CpuOp(Tuned):
    #: Whether no element's fused expression runs twice, so that it may overwrite what it reads.
    finishes_once: ClassVar[bool] = False

    def code(self, frame: Frame, machine: Machine) -> Code:
        raise NotImplementedError

    def lines(self, axis: int) -> Lines | None:
        """How it works in lines, each one index of the axes up to `axis`, if it can."""
        return None

    def band_code(self, frame: Frame, machine: Machine, items: Dim) -> Code:
        """The code that `lines` describes. A call is within one image, and typically of `items`."""
        return self.code(frame, machine)


def render(name: str, /, **values: Any) -> str:
    return templates.render("netkiln.targets.cpu", f"c/{name}", **values)


def statements(frame: Frame, lines: Iterable[Line]) -> list[str]:
    return [frame.text(*line) for line in lines]


def braced(head: str, body: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in body), "}"]


def nested(frame: Frame, loops: Sequence[Loop], body: list[str]) -> list[str]:
    for loop in reversed(loops):
        i = loop.name
        head = frame.text(f"for (int64_t {i} = ", loop.begin, f"; {i} < ", loop.end, f"; {i}++)")
        body = braced(head, body)
    return body


def vector_loops(frame: Frame, loops: tuple[Loop, ...], block: Block) -> str:
    """`block` in simplified loops, the last of which the C compiler is to vectorise."""
    nest = Nest(loops, tuple(block.lines)).simplified()
    return "\n".join(innermost(frame, nest.loops, statements(frame, nest.body)))


def innermost(frame: Frame, loops: Sequence[Loop], body: list[str]) -> list[str]:
    """Like `nested`, but a short last loop is kept from being unrolled before it is vectorised."""
    if not loops:
        return braced("", body)
    last = loops[-1]
    unrolls_later = isinstance(last.end, int) and last.end in _VECTOR_RUNS
    hint = ["NK_ROLLED"] * (dims.estimate(last.count) >= 4 and not unrolls_later)
    return nested(frame, loops[:-1], hint + nested(frame, loops[-1:], body))


def over_items(frame: Frame, loops: Sequence[Loop], body: list[str]) -> tuple[str, Dim]:
    """`body` in one loop over the kernel's items, each a trip of `loops`; and their number."""
    shape = tuple(loop.count for loop in loops)
    count = dims.product(shape)
    index = indices.unflatten(indices.variable("item", count), shape)
    trip = [(f"const int64_t {x.name} = ", i, ";") for x, i in zip(loops, index, strict=True)]
    head = "for (int64_t item = begin; item < end; item++)"
    return "\n".join(braced(head, statements(frame, trip) + body)), count


def streams(body: Block, column: Loop, moving: str) -> dict[str, int]:
    """The tensors that `body` walks densely by `column`, at places that the variable `moving`
    changes: the address at which each starts, and an element's bytes. They are worth fetching."""
    itemsizes = {f"{name}[": place.dtype.itemsize for place, name in body.frame.pointers.items()}
    found = {}
    for line in body.lines:
        for pointer, offset in pairwise(line):
            if isinstance(pointer, str) and pointer in itemsizes and not isinstance(offset, str):
                names = {symbol.name.removeprefix(indices.LOCAL) for symbol in dims.symbols(offset)}
                is_picked = any(name[0] == "v" and name[1:].isdecimal() for name in names)
                is_dense = dims.coefficient(offset, column.symbol) == 1
                if moving in names and is_dense and not is_picked:
                    start = dims.substitute(offset, {column.symbol.name: 0})
                    found[body.frame.text("&", pointer, start, "]")] = itemsizes[pointer]
    return found


def per_lane(count: Dim, machine: Machine) -> Dim:
    """The cycles for `count` scalar operations in vectors, at two a cycle."""
    return count // (2 * machine.lanes)
