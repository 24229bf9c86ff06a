"""Offers pruned convolutions and matrix products to the channel-first kernel, `planar`.

It also serves a dense convolution that has too few filters to fill a vector.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from netkiln.codegen import indices
from netkiln.ir import Array, Node, Shape, Shared, TensorType, dims, walk
from netkiln.ir.types import FLOAT32
from netkiln.ops import Cast, Constant, Conv, Input, Map, MatMul, Reshape, Transpose, Window, build
from netkiln.targets.cpu.cost import Offer
from netkiln.targets.cpu.kernels import planar_tiling
from netkiln.targets.cpu.kernels.planar import Planar
from netkiln.targets.cpu.kernels.planar_tiling import CHAIN, Axis, Scheme, Work
from netkiln.targets.cpu.kernels.pruning import Pruning
from netkiln.targets.cpu.machine import Machine

_POINT = Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0))


@dataclass(frozen=True)
class _Layer:
    """A node as a convolution from `x` to `shape`, both `[image, channel, row, column]`.

    `w` is `[row, column, channel, filter]`, and `restore` gives the result the node's own shape.
    """

    x: Node
    w: Array
    window: Window
    shape: Shape
    restore: Callable[[Node], Node]


def _layer(node: Node) -> _Layer | None:
    def channels_last(y: Node) -> Node:
        return build.reshape(build.move_axis(y, 1, -1), node.shape)

    def from_channels_last(x: Node, w: Array, window: Window, space: Shape) -> _Layer:
        shape = (x.shape[0], w.shape[-1], *space)
        return _Layer(build.move_axis(x, -1, 1), w, window, shape, channels_last)

    match node:
        case Node(Conv(window, 1), [x, Node(Constant(w))]) if node.rank in (3, 4):
            ones = (1,) * (node.rank - 2)
            if window.size != ones or window.strides != ones or window.is_padded:
                if node.rank == 4:
                    return from_channels_last(x, w, window, node.shape[1:-1])
                parts = (window.size, window.strides, window.dilations)
                size, strides, dilations = ((1, *part) for part in parts)
                flat = Window(size, strides, dilations, (0, *window.before), (0, *window.after))
                x = build.reshape(x, (x.shape[0], 1, *x.shape[1:]))
                return from_channels_last(x, w[None], flat, (1, node.shape[1]))
            line, shape = (1, dims.product(x.shape[1:-1])), (x.shape[0], w.shape[-1])
            x = build.reshape(build.move_axis(x, -1, 1), (x.shape[0], x.shape[-1], *line))
            image = (*shape, *node.shape[1:-1])
            w = w.reshape(1, 1, *w.shape[-2:])
            return _Layer(
                x, w, _POINT, shape + line, lambda y: channels_last(build.reshape(y, image))
            )
        case Node(MatMul(), [x, Node(Constant(w))]) if w.ndim == 2:
            line = (1, dims.product(x.shape[:-1]))
            x = build.reshape(x, (1, *line, x.shape[-1]))
            return from_channels_last(x, w[None, None], _POINT, line)
        case Node(MatMul(), [Node(Constant(w)), x]) if w.ndim == 2:
            images, line = dims.product(x.shape[:-2]), (1, x.shape[-1])
            x = build.reshape(x, (images, x.shape[-2], *line))
            restore = partial(build.reshape, shape=node.shape)
            return _Layer(x, w.T[None, None], _POINT, (images, len(w), *line), restore)
    return None


def offers(node: Node, machine: Machine) -> Iterator[Offer]:
    layer = _layer(node)
    if layer is None or layer.w.size == 0 or dims.estimate(*layer.shape) == 0:
        return
    (*_, channels, filters), window = layer.w.shape, layer.window
    narrow = isinstance(node.op, Conv) and filters < machine.lanes and layer.window != _POINT
    pruning = Pruning.of(layer.w, machine.sparsity)
    if pruning.density is None and not narrow:
        return
    images, _, height, width = (dims.estimate(n) for n in layer.shape)
    is_fixed = dims.is_static((layer.shape[-1], *window.before, *window.after))
    down, across = map(Axis, window.size, window.strides, window.dilations)
    margin = min(dims.static((window.before[1], window.after[1]))) if is_fixed else 0
    for block in pruning.blocks:
        kept = pruning.kept(block)
        sizes = (images, height, width, channels, filters)
        work = Work(*sizes, block, int(kept.sum()), margin, is_transposed(layer.x))
        best = (
            planar_tiling.best(down, across, work, machine)
            if block <= max(machine.lanes, 8)
            else None
        )
        if best and kept.sum(1).max() <= CHAIN * CHAIN:
            yield Offer(best[0], partial(_lowered, layer, best[1], pruning), pruning.forced)


def _lowered(layer: _Layer, scheme: Scheme, pruning: Pruning) -> Node:
    result, is_first = TensorType(FLOAT32, layer.shape), reads_only_inputs(layer.x)
    op = Planar(
        result, layer.shape, scheme, layer.window, pruning.density, pruning.scaled, is_first
    )
    offsets = scheme.offsets(layer.w.shape[-2])
    return layer.restore(op(*pruning.operands(layer.x, scheme.block, offsets)))


def absorb_view(node: Node, shared: Shared) -> Node | None:
    """The kernel takes over the views after it, so that its result is stored in their order."""
    match node:
        case Node(Reshape() | Transpose(), [Node(Planar() as op, inputs) as y]) if not shared(y):
            return replace(op, result=node.type, views=(*op.views, node.op))(*inputs)
    return None


def is_transposed(x: Node) -> bool:
    """Whether `x` is a view, or an elementwise function of one, that puts another axis last."""
    index = indices.variable("last", x.shape[-1])
    at: indices.Index = (*[0] * (x.rank - 1), index)
    while x.op.is_view or isinstance(x.op, Map | Cast):
        if x.op.is_view:
            at, x = indices.operand_index(x, at), x.inputs[0]
        else:
            x = max(x.inputs, key=lambda operand: dims.estimate(operand.type.size))
            at = indices.broadcast_index(at, x.shape)
    return bool(at) and at[-1] == 0


def reads_only_inputs(x: Node) -> bool:
    """Whether `x` is an elementwise function of the model's inputs."""
    beyond: list[Node] = []

    def stop(node: Node) -> bool:
        if not (node.op.is_view or isinstance(node.op, Map | Cast | Input | Constant)):
            beyond.append(node)
        return bool(beyond)

    walk([x], stop)
    return not beyond
