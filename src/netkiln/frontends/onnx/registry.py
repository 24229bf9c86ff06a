"""The table of ONNX operators.

An operator is a function. Its positional parameters take the node's inputs in order, and any
parameter takes the attribute of its name, so one signature serves the opsets in which `axes` is
an attribute and those in which it is an input. An attribute that it does not name is refused,
unless it takes `**attributes` to pass on to another operator.
If it names them, it also gets `opset`, the importer's `context`, and `outputs`, the number of
results wanted.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from netkiln.frontends.onnx.values import Value
from netkiln.ir import Node
from netkiln.ir.errors import ModelError, UnsupportedError

Lowering: TypeAlias = Callable[..., Value | Sequence[Value]]
_L = TypeVar("_L", bound=Lowering)


class Operator:
    """With `any_values`, inputs may be sequences and optionals, or be left out anywhere."""

    def __init__(self, lower: Lowering, any_values: bool = False) -> None:
        self._lower, self._any_values = lower, any_values
        parameters = inspect.signature(lower).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        self._forwards = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._inputs = [p.name for p in named if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._names = {p.name for p in named}
        self._required = [p.name for p in named if p.default is p.empty]

    def __call__(
        self, inputs: Sequence[Value | None], attributes: Mapping[str, Any], **context: Any
    ) -> Sequence[Value]:
        if not self._forwards and (unknown := sorted(attributes.keys() - self._names)):
            raise UnsupportedError(f"the attribute {unknown[0]!r} is not supported")
        if not self._any_values and not all(isinstance(x, Node | None) for x in inputs):
            raise ModelError("it takes only tensors")
        given = {**attributes, **{k: v for k, v in context.items() if k in self._names}}
        if not self._variadic:
            if any(x is not None for x in inputs[len(self._inputs) :]):
                raise ModelError(f"it takes at most {len(self._inputs)} inputs")
            given |= {k: x for k, x in zip(self._inputs, inputs, strict=False) if x is not None}
        elif not inputs or (None in inputs and not self._any_values):
            raise ModelError("an input is missing")
        filled = {*given, *(self._inputs[: len(inputs)] if self._variadic else ())}
        if missing := [name for name in self._required if name not in filled]:
            raise ModelError(f"the input or attribute {missing[0]!r} is missing")
        result = self._lower(*(inputs if self._variadic else ()), **given)
        return result if isinstance(result, Sequence) else [result]


#: By domain and name. The standard domain is "".
OPERATORS: dict[tuple[str, str], Operator] = {}

_REFUSED = {
    "it works on text": "RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer",
    "it decodes image files": "ImageDecoder",
    "it takes a map: give the model a tensor": "ai.onnx.ml.CastMap ai.onnx.ml.DictVectorizer",
}
#: The standard's operators that are left out on purpose, each with the reason.
REFUSALS = {name: reason for reason, names in _REFUSED.items() for name in names.split()}


def operator(
    *names: str, domains: Sequence[str] = ("",), any_values: bool = False
) -> Callable[[_L], _L]:
    def register(lower: _L) -> _L:
        entry = Operator(lower, any_values)
        OPERATORS.update({(d, name): entry for d in domains for name in names})
        return lower

    return register


def standard(
    name: str, inputs: Sequence[Node | None], attributes: Mapping[str, Any], opset: int
) -> Node:
    """The first result of a standard operator, for another that is defined by it."""
    y, *_ = OPERATORS["", name](inputs, attributes, opset=opset, outputs=1)
    assert isinstance(y, Node)
    return y
