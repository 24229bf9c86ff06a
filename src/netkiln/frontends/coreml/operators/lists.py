"""Lists, in which TensorFlow's loops gather their steps. A list is a tensor with a row an item."""

from netkiln.frontends import static
from netkiln.frontends.coreml.operators import indexing
from netkiln.frontends.coreml.operators.elementwise import cast
from netkiln.frontends.coreml.operators.registry import Values, operator
from netkiln.frontends.layers.rearranging import extend
from netkiln.ir import Dim, Node, dims
from netkiln.ir.types import FLOAT32
from netkiln.ops import Constant, Sizes, build


@operator
def make_list(
    elem_shape: Values, init_length: Dim = 1, dynamic_length: bool = True, dtype: str = "fp32"
) -> Node:
    """A size that is given by name is 0 until the first item shows it."""
    sizes = (n for x in elem_shape for n in (static.sizes(x) if isinstance(x, Node) else [0]))
    return build.broadcast(cast(build.constant(0, FLOAT32), dtype), (init_length, *sizes))


@operator
def list_length(ls: Node) -> Node:
    return build.sizes(ls.shape[:1], ())


@operator
def list_gather(ls: Node, indices: Node) -> Node:
    return indexing.gather(ls, indices)


@operator
def list_read(ls: Node, index: Node) -> Node:
    return indexing.gather(ls, build.reshape(index, ()))


@operator
def list_scatter(ls: Node, indices: Node, value: Node) -> Node:
    """The list grows to hold indices that do not depend on the data."""
    if 0 in ls.shape[1:]:
        ls = build.broadcast(build.like(0, value), (ls.shape[0], *value.shape[indices.rank :]))
    for index in static.sizes(indices) if isinstance(indices.op, Constant | Sizes) else ():
        ls = extend(ls, 0, dims.maximum(ls.shape[0], index + 1))
    return indexing.scatter(ls, indices, value, mode="update")


@operator
def list_write(ls: Node, index: Node, value: Node) -> Node:
    return list_scatter(ls, index, build.reshape(value, index.shape + value.shape))
