"""Normalisation. Statistics are taken in float32 at least, whatever `stash_type` says."""

from netkiln.frontends.layers import arithmetic, norms, rearranging
from netkiln.frontends.onnx.files import element_type
from netkiln.frontends.onnx.registry import operator
from netkiln.ir import Node
from netkiln.ops import build
from netkiln.ops.build import add, apply, cast, div, mul
from netkiln.ops.composites import Moments, deviation


@operator("BatchNormalization")
def batch_normalization(
    x: Node,
    scale: Node,
    bias: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int,
) -> list[Node]:
    """Training mode, which is how PyTorch standardises weights, takes the statistics of `x`."""
    channels = build.reshape(x, (*x.shape, 1)) if x.rank == 1 else x
    used, running = (mean, variance), []
    if training_mode or outputs > 1:
        axes = [0, *range(2, channels.rank)] if spatial else [0]
        own = Moments.of(arithmetic.widened(channels), axes)
        used = rearranging.squeeze(own.mean, axes), rearranging.squeeze(own.variance, axes)
        running = [
            add(mul(old, momentum), mul(cast(new, old.dtype), 1 - momentum))
            for old, new in zip((mean, variance), used, strict=True)
        ]
    y = build.reshape(norms.batch_norm(channels, scale, bias, *used, epsilon), x.shape)
    return [y, *running, *(cast(saved, x.dtype) for saved in used)][:outputs]


@operator("InstanceNormalization")
def instance_normalization(x: Node, scale: Node, bias: Node, *, epsilon: float = 1e-5) -> Node:
    return norms.affine(norms.normalize(x, range(2, x.rank), epsilon), scale, bias)


@operator("GroupNormalization")
def group_normalization(
    x: Node,
    scale: Node,
    bias: Node,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Node:
    y = norms.group_normalize(x, num_groups, epsilon)
    if opset < 21:
        members = (x.shape[1] // num_groups,)
        scale, bias = (build.repeat(p, members, each=True) for p in (scale, bias))
    return norms.affine(y, scale, bias)


@operator("LayerNormalization")
def layer_normalization(
    x: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Node]:
    axes = range(build.axis_of(x, axis), x.rank)
    y = mul(norms.normalize(x, axes, epsilon), scale)
    mean, _, variance = Moments.of(arithmetic.widened(x), axes)
    stash = element_type(stash_type)
    factor = div(1, deviation(variance, epsilon, stash))
    return [y if bias is None else add(y, bias), cast(mean, stash), factor]


@operator("RMSNormalization")
def rms_normalization(
    x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    y = norms.rms_normalize(x, range(build.axis_of(x, axis), x.rank), epsilon)
    return mul(arithmetic.narrowed(y, scale.dtype), scale)


@operator("LpNormalization")
def lp_normalization(x: Node, *, axis: int = -1, p: int = 2) -> Node:
    norm = arithmetic.lp_norm(x, [axis], p)
    return build.where(apply("eq", norm, 0), 0, div(x, norm))


@operator("LRN")
def lrn(x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Node:
    return norms.local_response(x, size, alpha, beta, bias, below=(size - 1) // 2)
