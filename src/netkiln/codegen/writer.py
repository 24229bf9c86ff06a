"""Writing C statements, with the nesting of Python's `with` as their nesting."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeAlias, TypeVar

from netkiln.ir import Dim

#: Text, or a dimension that becomes a C expression.
Part: TypeAlias = str | Dim
_T = TypeVar("_T")
_CONSTANT = re.compile(r"const int64_t (\w+) = ")


class Writer:
    """`text` joins parts into one string. `types` are those of the variables declared so far."""

    def __init__(self, text: Callable[..., str]) -> None:
        self.text = text
        self.lines: list[str] = []
        self.types: dict[str, str] = {}

    def __str__(self) -> str:
        return "".join(f"{line}\n" for line in self.lines)

    def line(self, *parts: Part) -> None:
        self.lines += self.text(*parts).splitlines()

    def declare(self, kind: str, name: str, *value: Part) -> None:
        self.types[name] = kind if kind.endswith("*") else f"{kind} "
        self.line(self.types[name], name, " = ", *value, ";")

    def let(self, name: str, *value: Part) -> None:
        """An integer constant. It is left out if the rest of its block does not use it."""
        self.declare("const int64_t", name, *value)

    def array(self, kind: str, name: str, size: Part = "", values: Iterable[Part] = ()) -> None:
        kind = kind if kind.endswith("*") else f"{kind} "
        self.types[name] = re.sub(r"^(static|_Alignas\(64\)) ", "", kind) + "*"
        listed = self.listed(values)
        self.line(kind, name, "[", size, f"] = {{{listed}}};" if listed else "];")

    def listed(self, items: Iterable[Part]) -> str:
        return ", ".join(map(self.text, items))

    def call(self, function: str, *arguments: Part) -> str:
        """The expression for a call."""
        return f"{function}({self.listed(arguments)})"

    def do(self, function: str, *arguments: Part) -> None:
        """A call as a statement."""
        self.line(self.call(function, *arguments), ";")

    def struct(self, kind: str, **members: Part) -> str:
        """The expression for a struct. Members that are zero go without saying."""
        values = {k: int(x) if isinstance(x, bool) else x for k, x in members.items() if x != 0}
        return f"({kind}){{{', '.join(self.text(f'.{k} = ', x) for k, x in values.items())}}}"

    @contextmanager
    def block(self, *head: Part) -> Iterator[None]:
        self.line(f"{self.text(*head)} {{".lstrip())
        outer, self.lines = self.lines, []
        yield
        body, rest = [], ""
        for line in reversed(self.lines):
            if not (name := _CONSTANT.match(line)) or re.search(rf"\b{name[1]}\b", rest):
                body.append(f"  {line}")
                rest += line + "\n"
        self.lines = [*outer, *reversed(body), "}"]

    def loop(
        self, name: str, end: Part, begin: Part = 0, step: Part = 1, hint: str = ""
    ) -> AbstractContextManager[None]:
        """`hint` is a macro that tells the compiler how to treat the loop."""
        self.line(hint)
        self.types[name] = "int64_t "
        advance = self.text(name, "++") if step == 1 else self.text(name, " += ", step)
        return self.block(f"for (int64_t {name} = ", begin, f"; {name} < ", end, f"; {advance})")

    def cases(self, cases: Iterable[tuple[str, _T]]) -> Iterator[_T]:
        """Gives each value within the branch for its test. The last test is not made."""
        *tested, (_, last) = cases
        for number, (test, value) in enumerate(tested):
            with self.block(f"{'else ' * (number > 0)}if ({test})"):
                yield value
        with self.block("else") if tested else nullcontext():
            yield last
