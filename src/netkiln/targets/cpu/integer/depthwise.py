"""Other work on bytes as a depthwise convolution, whose kernel fuses the steps that follow."""

from math import prod

import numpy as np

from netkiln.ir import Node, Shared, dims
from netkiln.ir.types import INT32
from netkiln.ops import Cast, Constant, Conv, Pool, Window, build
from netkiln.targets.cpu.integer.lookup_tables import is_bytes
from netkiln.targets.cpu.kernels.depthwise import on_copies

#: A kernel holds an offset for each tap.
_MAX_TAPS = 64
#: With more filters for each channel, each group fills vectors well enough as a product.
_MAX_MULTIPLIER = 8


def suits(x: Node) -> bool:
    channels = x.shape[-1] if x.rank >= 3 else None
    return is_bytes(x) and isinstance(channels, int) and channels > 1


def summed(x: Node, window: Window) -> Node:
    channels = dims.estimate(x.shape[-1])
    return Conv(window, channels)(x, build.constant(np.ones((*window.size, 1, channels), np.int8)))


def copied(x: Node) -> Node:
    ones, zeros = (1,) * (x.rank - 2), (0,) * (x.rank - 2)
    return summed(x, Window(ones, ones, ones, zeros, zeros))


def from_pool(node: Node, shared: Shared) -> Node | None:
    match node:
        case Node(Pool("add", window), [Node(Cast(), [x])]) if node.dtype == INT32 and suits(x):
            return summed(x, window) if prod(window.size) <= _MAX_TAPS else None
    return None


def from_multiplier(node: Node, shared: Shared) -> Node | None:
    match node:
        case Node(Conv(), [x, Node(Constant())]) if suits(x):
            return on_copies(node, _MAX_MULTIPLIER)
    return None
