"""Shape rules that several operators share."""

from collections.abc import Iterator

from netkiln.ir import Dim, Node, Shape
from netkiln.ir.conditions import Condition
from netkiln.ir.errors import ModelError


def simplest(*alike: Dim) -> Dim:
    """Of dimensions that must be equal, the one that is easiest to reason about."""
    if len(set(alike)) == 1:
        return alike[0]
    return min(alike, key=lambda dim: (not isinstance(dim, int), len(str(dim)), str(dim)))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule. An open size never broadcasts: it must equal the sizes that it meets."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(simplest(*([dim for dim in column if dim != 1] or [1])) for column in columns)


def broadcasts(*shapes: Shape, to: Shape | None = None) -> Iterator[Condition]:
    result = broadcast_shapes(*shapes) if to is None else to
    for shape in shapes:
        for dim, wanted in zip(reversed(shape), reversed(result), strict=False):
            if dim != 1:
                yield Condition(dim, wanted, True, "the shapes must broadcast", unless_pinned=True)


def expect(holds: bool, problem: str, *inputs: Node) -> None:
    if not holds:
        raise ModelError(f"{problem} (given {', '.join(str(node.type) for node in inputs)})")


def expect_axis(axis: int, x: Node) -> None:
    expect(0 <= axis < x.rank, f"there is no axis {axis}", x)


def replaced(shape: Shape, axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])
