"""Index arithmetic. An index is one `Dim` an axis, over open sizes and C variables."""

from typing import TypeAlias

from netkiln.ir import Dim, Expr, Node, Shape, dims
from netkiln.ir.dims import Symbol
from netkiln.ops import Broadcast, Reshape, Slice, Transpose

Index: TypeAlias = tuple[Dim, ...]

#: Starts the name of a symbol that is a C variable, which keeps it apart from the model's sizes.
LOCAL = "\0"


def variable(name: str, count: Dim) -> Expr:
    """The C variable `name`, which lies in [0, count)."""
    return dims.of(Symbol(LOCAL + name, 0, count - 1))


def dense_strides(shape: Shape) -> Shape:
    return tuple(dims.product(shape[axis + 1 :]) for axis in range(len(shape)))


def dot(index: Index, strides: Shape) -> Dim:
    return dims.total(i * stride for i, stride in zip(index, strides, strict=True))


def shifted(index: Index, by: Index) -> Index:
    return tuple(i + step for i, step in zip(index, by, strict=True))


def flatten(index: Index, shape: Shape) -> Dim:
    return dot(index, dense_strides(shape))


def unflatten(position: Dim, shape: Shape) -> Index:
    """The inverse of `flatten`, in a form that `flatten` cancels exactly."""
    index: list[Dim] = [0] * len(shape)
    wide = [axis for axis, count in enumerate(shape) if count not in (0, 1)]
    for axis in reversed(wide[1:]):
        rest = position // shape[axis]
        index[axis], position = position - rest * shape[axis], rest
    if wide:
        index[wide[0]] = position
    return tuple(index)


def broadcast_index(index: Index, shape: Shape) -> Index:
    """Where an operand of `shape` is read for the result's `index`."""
    tail = index[len(index) - len(shape) :]
    return tuple(0 if count == 1 else i for i, count in zip(tail, shape, strict=True))


def reshape_index(index: Index, old: Shape, new: Shape) -> Index:
    """The same element under another shape. Axes that both shapes end with pass straight on."""
    kept = 0
    while kept < min(len(old), len(new)) and old[-1 - kept] == new[-1 - kept]:
        kept += 1
    a, b = len(old) - kept, len(new) - kept
    return unflatten(flatten(index[:a], old[:a]), new[:b]) + index[a:]


def operand_index(view: Node, index: Index) -> Index:
    """The element of its operand that `view` shows at `index`."""
    (x,) = view.inputs
    match view.op:
        case Reshape():
            return reshape_index(index, view.shape, x.shape)
        case Transpose() as op:
            return tuple(index[axis] for axis in op.inverse)
        case Broadcast():
            return broadcast_index(index, x.shape)
        case Slice(starts, steps):
            return tuple(a + i * s for a, i, s in zip(starts, index, steps, strict=True))
    raise AssertionError(view)


def result_index(view: Node, index: Index) -> Index:
    """Where a reshape or transpose puts its operand's element `index`."""
    if isinstance(view.op, Transpose):
        return tuple(index[axis] for axis in view.op.order)
    return reshape_index(index, view.inputs[0].shape, view.shape)
