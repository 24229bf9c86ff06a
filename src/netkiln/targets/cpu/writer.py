"""The loops and calls that every kernel's C is made of."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import pairwise

from netkiln.codegen import indices
from netkiln.codegen.nest import Loop, Nest
from netkiln.codegen.scalar import Block, Frame, Line
from netkiln.codegen.writer import Part, Writer
from netkiln.ir import Dim, dims
from netkiln.targets.cpu.kernel import Code

#: Loops too long for gcc to unroll as scalars, and worth unrolling once they are a few vectors.
_VECTOR_RUNS = frozenset(range(24, 129, 8))
_VARIABLE = re.compile(r"(?<![.\w])[a-z]\w*")


class KernelWriter(Writer):
    """Writes one kernel's body, and collects the `helpers` that it calls."""

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame.text)
        self.frame, self.helpers = frame, Writer(frame.text)

    def code(self, kind: str, items: Dim, cycles: Dim, *headers: str) -> Code:
        return Code(kind, str(self), str(self.helpers), headers, items, cycles)

    def statements(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self.line(*line)

    def rolled(
        self, name: str, end: Part, begin: Part = 0, step: Part = 1
    ) -> AbstractContextManager[None]:
        return self.loop(name, end, begin, step, "NK_ROLLED")

    @contextmanager
    def nested(self, loops: Sequence[Loop], hint: str = "") -> Iterator[None]:
        with ExitStack() as stack:
            for loop in loops:
                stack.enter_context(self.loop(loop.name, loop.end, loop.begin, hint=hint))
            yield

    @contextmanager
    def innermost(self, loops: Sequence[Loop]) -> Iterator[None]:
        """Like `nested`, but the last loop is kept from being unrolled before it is vectorised."""
        last = loops[-1:]
        rolled = any(dims.estimate(x.count) >= 4 and x.end not in _VECTOR_RUNS for x in last)
        with (
            self.nested(loops[:-1]),
            self.nested(last, "NK_ROLLED" * rolled) if last else self.block(),
        ):
            yield

    def vectorised(self, loops: tuple[Loop, ...], block: Block) -> None:
        """`block` in simplified loops, the last of which the C compiler is to vectorise."""
        nest = Nest(loops, tuple(block.lines)).simplified()
        with self.innermost(nest.loops):
            self.statements(nest.body)

    def locate(self, name: str, loops: Sequence[Loop]) -> None:
        """Sets the variables of `loops` to the trip whose number is in the variable `name`."""
        shape = tuple(loop.count for loop in loops)
        index = indices.unflatten(indices.variable(name, trips(loops)), shape)
        for loop, i in zip(loops, index, strict=True):
            self.let(loop.name, i)

    @contextmanager
    def items(self, loops: Sequence[Loop]) -> Iterator[None]:
        """The loop over the items that this thread does, each a trip of `loops`."""
        with self.loop("item", "end", "begin"):
            self.locate("item", loops)
            yield

    def table(self, name: str, values: Sequence[Dim]) -> None:
        self.array("static " * dims.is_static(values) + "const int64_t", name, values=values)

    @contextmanager
    def outlined(self, name: str, result: str = "") -> Iterator[None]:
        """These statements go into a helper that is never inlined, so that their tile has every
        register to itself. It takes the variables that they use, and returns the one they set."""
        sizes, name = self.frame.sizes.values(), f"{name}_NK_KERNEL"
        outer, self.lines, known = self.lines, [], dict(self.types)
        yield
        body, self.lines, self.types = self.lines, outer, known
        types = known | dict.fromkeys(sizes, "int64_t ")
        used = [
            x for x in dict.fromkeys(_VARIABLE.findall(" ".join([*body, result]))) if x in types
        ]
        if name not in self.helpers.types:
            returns = self.helpers.types[name] = types.get(result, "void ")
            head = self.call(f"NK_NOINLINE static {returns}{name}", *(types[x] + x for x in used))
            with self.helpers.block(head):
                self.helpers.lines += body + [f"return {result};"] * bool(result)
            self.helpers.lines.append("")
        self.do(f"{result} = {name}" if result else name, *used)


def trips(loops: Iterable[Loop]) -> Dim:
    return dims.product(loop.count for loop in loops)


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
