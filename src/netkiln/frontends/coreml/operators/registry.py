"""The table of ML Program operations.

An operation is a function whose parameters have Apple's names. Each annotation says how the
operand is wanted: as a tensor, or as a value that must be known while the graph is built. An
operand that the function does not name is refused. If it names `context`, it gets the importer's.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, TypeAlias, TypeVar, get_args

from netkiln.frontends import static
from netkiln.frontends.context import Context
from netkiln.ir import Array, Dim, Node, Shape
from netkiln.ir.errors import ModelError, UnsupportedError
from netkiln.ops import Constant
from netkiln.passes.fold import folded

#: A tensor of numbers, or an array of text.
Value: TypeAlias = Node | Array
Ints: TypeAlias = tuple[int, ...]
Nodes: TypeAlias = Sequence[Node]
Values: TypeAlias = Sequence[Value]
Lowering: TypeAlias = Callable[..., Node | Sequence[Node]]
_L = TypeVar("_L", bound=Lowering)


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ModelError(f"expected one value, not {len(items)}")
    return items[0]


def _array(x: Node) -> Array:
    if not isinstance(op := folded(x).op, Constant):
        raise ModelError("expected a constant")
    return op.value


_DECODERS: dict[Any, Callable[[Node], Any]] = {
    Node: lambda x: x,
    Array: _array,
    Ints: static.integers,
    Shape: static.sizes,
    Dim: lambda x: _only(static.sizes(x)),
    int: lambda x: _only(static.integers(x)),
    bool: lambda x: bool(_only(static.integers(x))),
    float: lambda x: _only(static.floats(x)),
}


def _decode(wanted: Any, given: Values) -> Any:
    if wanted == Values:
        return given
    if isinstance(wanted, UnionType) and NoneType in get_args(wanted):
        wanted = get_args(wanted)[0]
    nodes = [x for x in given if isinstance(x, Node)]
    if len(nodes) != (0 if wanted is str else len(given)):
        raise ModelError("an operand is text where it should be a number, or the reverse")
    if wanted is str:
        return str(_only(given).item())
    return nodes if wanted == Nodes else _DECODERS[wanted](_only(nodes))


class Operator:
    def __init__(self, lower: Lowering) -> None:
        self._lower, self._parameters = lower, dict(inspect.signature(lower).parameters)
        self._needs_context = self._parameters.pop("context", None) is not None

    def __call__(self, operands: Mapping[str, Values], context: Context) -> Sequence[Node]:
        if unknown := sorted(operands.keys() - self._parameters.keys()):
            raise UnsupportedError(f"the operand {unknown[0]!r} is not supported")
        for name, parameter in self._parameters.items():
            if parameter.default is parameter.empty and name not in operands:
                raise ModelError(f"the operand {name!r} is missing")
        decoded = {k: _decode(self._parameters[k].annotation, x) for k, x in operands.items()}
        result = self._lower(**decoded, **{"context": context} if self._needs_context else {})
        return [result] if isinstance(result, Node) else result


OPERATORS: dict[str, Operator] = {}


def operator(lower: _L, name: str = "") -> _L:
    """Register `lower`, by default under its own name."""
    OPERATORS[name or lower.__name__.rstrip("_")] = Operator(lower)
    return lower
