"""What every kernel writer returns, and the CUDA that all of them use."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from netkiln.codegen import indices
from netkiln.codegen.fusion import Tuned
from netkiln.codegen.nest import Loop
from netkiln.codegen.places import Place
from netkiln.codegen.scalar import Frame, Line
from netkiln.ir import Dim, dims
from netkiln.runtime import templates

#: The GPU that plans are made for, an H100. A launch adapts to the one that it meets.
PROCESSORS = 132
#: With fewer threads than this, a kernel waits for memory rather than saturating it.
BUSY = PROCESSORS * 512
THREADS = 128
#: The bytes of the widest load.
CHUNK = 16


@dataclass(frozen=True)
class Form:
    """The body of a `__global__` function, and its launch: `blocks` by `splits`, both in C."""

    text: str
    blocks: str
    threads: int = THREADS
    splits: str = "1"
    shared: int = 0


@dataclass(frozen=True)
class Code:
    """A call launches the first of `forms` that has a block for each processor, or else the last.

    With `scratch` bytes, a form has the pointers `scratch` and `control`.
    """

    kind: str
    forms: tuple[Form, ...]
    flops: Dim = 0
    scratch: int = 0
    notes: Mapping[str, Any] = field(default_factory=dict)

    def launches(self, arguments: Collection[str]) -> str:
        lines = []
        for i, x in enumerate(self.forms):
            grid = f"{x.blocks}, {x.splits}, {x.threads}, {x.shared}"
            launch = f"return nk_launch(queue, form{i}_NK_KERNEL, {grid}, {', '.join(arguments)});"
            test = "" if x is self.forms[-1] else f"if ({x.blocks} >= queue->processors)\n  "
            lines.append(test + launch)
        return "\n".join(lines)


@dataclass(frozen=True)
class CudaOp(Tuned):
    def code(self, frame: Frame) -> Code:
        raise NotImplementedError


def render(name: str, /, **values: Any) -> str:
    return templates.render("netkiln.targets.cuda", f"cuda/{name}", **values)


def is_aligned(frame: Frame, place: Place) -> bool:
    """Whether `place` starts on a chunk."""
    passed = frame.in_body and place.buffer.space in ("input", "output")
    whole = place.start * place.dtype.itemsize % CHUNK == 0
    return whole and not passed and place.buffer.space != "size"


def statements(frame: Frame, lines: Iterable[Line]) -> str:
    return "\n".join(frame.text(*line) for line in lines)


def braced(head: str, *body: str) -> str:
    inside = (f"  {line}" for part in body for line in part.splitlines())
    return "\n".join([f"{head} {{", *inside, "}"])


def within(frame: Frame, tests: Iterable[tuple[Dim, Dim]]) -> str:
    """Whether each position lies in [0, its size), leaving out what is known."""
    open_ = [(at, n) for at, n in tests if not (dims.at_most(0, at) and dims.at_most(at, n - 1))]
    texts = [frame.text("((unsigned)", at, " < (unsigned)", n, ")") for at, n in open_]
    return " & ".join(texts) or "true"


def trips(loops: Iterable[Loop]) -> Dim:
    return dims.product(loop.count for loop in loops)


def counters(frame: Frame, loops: Sequence[Loop], number: str) -> str:
    """The variables of `loops` at the trip that the C variable `number` counts."""
    at = indices.unflatten(indices.variable(number, trips(loops)), tuple(x.count for x in loops))
    pairs = zip(loops, at, strict=True)
    return statements(frame, ((f"const int {x.name} = ", i, ";") for x, i in pairs))


def one_a_thread(frame: Frame, parts: Sequence[tuple[Sequence[Loop], str]]) -> Form:
    """A thread for each trip of each part's loops, which runs the part's statements."""
    texts = [f"const int item = blockIdx.x * {THREADS} + threadIdx.x;", NOT_NEGATIVE]
    most: Dim = 0
    for loops, body in parts:
        head = frame.text("if (item < ", trips(loops), ")")
        texts.append(braced(head, counters(frame, loops, "item"), body))
        most = dims.maximum(most, trips(loops))
    return Form("\n".join(texts), frame.text(dims.ceil_div(most, THREADS)))


def in_teams(frame: Frame, loops: Sequence[Loop], lanes: int, apart: int, body: str) -> Form:
    """`lanes` threads, `apart` from one another, for each trip of `loops`.

    Every thread runs `body`, so it may hold barriers. A spare team repeats the last trip, and its
    variable `wanted` is false.
    """
    threads, count = team_block(lanes, apart), frame.text(trips(loops))
    team = f"threadIdx.x % {apart}" if apart > 1 else f"threadIdx.x / {lanes}"
    texts = [
        f"const int team = blockIdx.x * {threads // lanes} + {team};",
        f"const bool wanted = team < {count};",
        f"const int item = wanted ? team : {count} - 1;",
        NOT_NEGATIVE,
        counters(frame, loops, "item"),
        body,
    ]
    blocks = dims.ceil_div(trips(loops), threads // lanes)
    return Form("\n".join(texts), frame.text(blocks), threads)


def team_block(lanes: int, apart: int) -> int:
    return lanes * apart if apart > 1 else max(lanes, THREADS)


def power_of_two(at_most: int) -> int:
    return 1 << max(at_most, 1).bit_length() - 1


#: Division by a constant is cheaper for a number that is known to have no sign.
NOT_NEGATIVE = "__builtin_assume(item >= 0);"
