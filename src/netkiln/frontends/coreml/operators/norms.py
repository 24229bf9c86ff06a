"""Normalisation."""

from netkiln.frontends.coreml.operators.registry import Ints, operator
from netkiln.frontends.layers import norms
from netkiln.ir import Node
from netkiln.ops import build
from netkiln.ops.build import add, mul
from netkiln.ops.composites import deviation


@operator
def batch_norm(
    x: Node,
    mean: Node,
    variance: Node,
    gamma: Node | None = None,
    beta: Node | None = None,
    epsilon: float = 1e-5,
) -> Node:
    return norms.batch_norm(
        x, gamma or build.like(1, x), beta or build.like(0, x), mean, variance, epsilon
    )


@operator
def instance_norm(
    x: Node, gamma: Node | None = None, beta: Node | None = None, epsilon: float = 1e-5
) -> Node:
    y = norms.normalize(x, range(2, x.rank), epsilon)
    return norms.affine(y, gamma or build.like(1, x), beta or build.like(0, x))


@operator
def layer_norm(
    x: Node,
    axes: Ints | None = None,
    gamma: Node | None = None,
    beta: Node | None = None,
    epsilon: float = 1e-5,
) -> Node:
    chosen = {build.axis_of(x, axis) for axis in axes or range(x.rank)}
    shape = [n if axis in chosen else 1 for axis, n in enumerate(x.shape)][min(chosen) :]
    y = norms.normalize(x, chosen, epsilon)
    y = mul(y, build.reshape(gamma, shape)) if gamma else y
    return add(y, build.reshape(beta, shape)) if beta else y


@operator
def l2_norm(x: Node, epsilon: float = 1e-6) -> Node:
    wide = build.cast(x, "float64")
    squares = build.reduce("add", mul(wide, wide), (-3, -2, -1))
    return build.div(x, deviation(squares, epsilon, x.dtype))


@operator
def local_response_norm(
    x: Node, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1
) -> Node:
    """As in PyTorch, a window of even size reaches further down the channels than up."""
    return norms.local_response(x, size, alpha, beta, k, below=size // 2)
