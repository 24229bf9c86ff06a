"""Operators that put the elements of windows back in an image."""

from functools import reduce
from math import prod

from netkiln.frontends import static
from netkiln.frontends.layers import windows
from netkiln.frontends.onnx.operators.products import Ints, window_of
from netkiln.frontends.onnx.registry import operator
from netkiln.frontends.static import Static
from netkiln.ir import Node, dims
from netkiln.ops import Scatter, build
from netkiln.ops.build import reshape


@operator("MaxUnpool")
def max_unpool(
    x: Node,
    indices: Node,
    shape: Static = (),
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    window = window_of(x, kernel_shape, strides, (), pads, "")
    whole = static.sizes(shape) or (*x.shape[:2], *windows.transposed_space(window, x.shape[2:]))
    blank = build.broadcast(build.like(0, x), (dims.product(whole),))
    return reshape(Scatter(0)(blank, x, indices), whole)


@operator("Col2Im")
def col2im(
    x: Node,
    image_shape: Static,
    block_shape: Static,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    size, space = static.integers(block_shape), static.sizes(image_shape)
    lead = (x.shape[0], x.shape[1] // prod(size))
    zero = build.like(0, x)
    window = window_of(build.broadcast(zero, (*lead, *space)), size, strides, dilations, pads, "")
    places = windows.window_places(window, space)
    columns = reshape(x, (*lead, *size, *window.positions(space)))
    y = Scatter(2, "add")(build.broadcast(zero, (*lead, *window.padded(space))), columns, *places)
    cuts = zip(range(2, y.rank), window.before, space, strict=True)
    return reduce(lambda image, cut: build.narrow(image, *cut), cuts, y)
