"""Values that must be known while a graph is built: shapes, axes, pads and the like."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from netkiln.ir import Dim, Node, Shape, TensorType, dims, walk
from netkiln.ir.errors import ModelError, UnsupportedError
from netkiln.ir.features import PLAIN
from netkiln.ir.node import size_names
from netkiln.ir.types import INT32, ValueType, is_float
from netkiln.ops import Cast, Constant, Input, Sizes, build
from netkiln.passes.fold import as_shape

#: Formats give the same thing as a tensor in one version and as an attribute in another.
Static: TypeAlias = Node | Sequence[Dim | float] | float


class ValueNeededError(UnsupportedError):
    """The values of `inputs`, and the open `sizes`, decide what `operand` holds, and with it a
    shape. The model can be read once they are pinned."""

    def __init__(
        self,
        message: str,
        inputs: Sequence[str] = (),
        sizes: Sequence[str] = (),
        operand: Node | None = None,
    ) -> None:
        super().__init__(message)
        self.inputs, self.sizes, self.operand = tuple(inputs), tuple(sizes), operand
        #: The model's inputs, and its outputs as it declares them.
        self.signature: tuple[Mapping[str, TensorType], Mapping[str, TensorType]] = {}, {}
        #: What its inputs mean.
        self.features = PLAIN

    def unmet(self) -> UnsupportedError:
        """The error for work that cannot wait for a call to show what is needed."""
        shaped = [
            name
            for name, x in self.signature[0].items()
            if isinstance(x, ValueType) or not size_names(x.shape).isdisjoint(self.sizes)
        ]
        steps = [
            f"\nPin the {what} of {', '.join(map(repr, names))} with `{what}s=` or --{what}."
            for what, names in (("value", self.inputs), ("shape", shaped))
            if names
        ]
        error = ValueNeededError("".join([str(self), *steps]), self.inputs, self.sizes)
        error.signature, error.features = self.signature, self.features
        return error


def needs(x: Node, problem: str = "a shape or an axis must be known") -> ValueNeededError:
    """The error for a tensor whose value is not known."""
    nodes = walk([x])
    inputs = [node.op.name for node in nodes if isinstance(node.op, Input)]
    sizes = sorted({size for node in nodes for size in node.op.size_names})
    if any(name.startswith("#") for name in (*inputs, *sizes)):
        cause = "values that are computed as the model runs"
    elif inputs:
        cause = f"the values of input {', '.join(map(repr, inputs))}"
    else:
        cause = f"the open size {', '.join(sizes)}"
    return ValueNeededError(f"{problem}, but depends on {cause}", inputs, sizes, x)


def values(x: Static) -> list[Any]:
    """The elements, as numbers or expressions over the open sizes."""
    if not isinstance(x, Node):
        return list(x) if isinstance(x, Sequence) else [x]
    match as_shape(x):
        case Node(Constant(value)):
            return list(value.reshape(-1).tolist())
        case Node(Sizes(found)):
            return list(found)
        case Node(Cast(dtype), [Node(Sizes(found))]) if is_float(dtype) or dtype == INT32:
            return list(found)
    raise needs(x)


def sizes(x: Static) -> Shape:
    found = values(x)
    if any(isinstance(n, float) and not n.is_integer() for n in found):
        raise ModelError(f"expected integers, not {found}")
    return tuple(int(n) if isinstance(n, float | bool) else n for n in found)


def integers(x: Static) -> tuple[int, ...]:
    if not dims.is_static(found := sizes(x)):
        raise _open(x)
    return dims.static(found)


def floats(x: Static) -> tuple[float, ...]:
    if not dims.is_static(found := values(x)):
        raise _open(x)
    return tuple(map(float, found))


def _open(x: Static) -> ValueNeededError:
    what = repr(x.name) if isinstance(x, Node) and x.name else "an operand"
    error = needs(x if isinstance(x, Node) else build.sizes(values(x)), f"{what} must be fixed")
    error.operand = None
    return error
