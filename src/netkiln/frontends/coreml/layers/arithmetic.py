"""Layers that compute without weights. A truth value is 1 or 0."""

from collections.abc import Callable
from functools import partial, reduce

from netkiln.frontends.coreml.files import Message
from netkiln.frontends.coreml.layers.registry import LAYERS, Layer, layer_type, per_image
from netkiln.frontends.coreml.operators import elementwise, reductions
from netkiln.frontends.coreml.operators import norms as operations
from netkiln.frontends.layers import activations, arithmetic, norms
from netkiln.ir import Node
from netkiln.ir.errors import ModelError
from netkiln.ops import build
from netkiln.ops.build import apply, div, mul
from netkiln.ops.composites import Moments

_FUNCTIONS = (
    "ceil floor sign round exp2 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf"
)
_FOLDS = {
    "max": "maximum",
    "min": "minimum",
    "addBroadcastable": "add",
    "subtractBroadcastable": "sub",
    "multiplyBroadcastable": "mul",
    "divideBroadcastable": "real_div",
    "floorDivBroadcastable": "floor_div",
    "modBroadcastable": "mod",
    "powBroadcastable": "pow",
    "maxBroadcastable": "maximum",
    "minBroadcastable": "minimum",
}
#: With one input, these take the parameter `alpha` as the other.
_WITH_ALPHA = {
    "add": "add",
    "multiply": "mul",
    "equal": "equal",
    "notEqual": "not_equal",
    "lessThan": "less",
    "lessEqual": "less_equal",
    "greaterThan": "greater",
    "greaterEqual": "greater_equal",
}
_REDUCTIONS = {
    "Sum": "sum",
    "Prod": "prod",
    "Mean": "mean",
    "Max": "max",
    "Min": "min",
    "L1": "l1_norm",
    "L2": "l2_norm",
    "SumSquare": "sum_square",
    "LogSum": "log_sum",
    "LogSumExp": "log_sum_exp",
}
_WITH_PARAMETERS: dict[str, Callable[..., Node]] = {
    "linear": elementwise.linear_activation,
    "leakyReLU": elementwise.leaky_relu,
    "thresholdedReLU": elementwise.thresholded_relu,
    "scaledTanh": elementwise.scaled_tanh,
    "sigmoidHard": elementwise.sigmoid_hard,
    "ELU": elementwise.elu,
}


def _function(name: str, layer: Layer) -> Node:
    return elementwise.UNARY[name](layer.x)


def _fold(name: str, layer: Layer) -> Node:
    return reduce(partial(elementwise.binary, name), layer.inputs[1:], layer.x)


def _with_alpha(name: str, layer: Layer) -> Node:
    if len(layer.inputs) > 1:
        return _fold(name, layer)
    return elementwise.binary(name, layer.x, build.like(layer.params.alpha, layer.x))


def _logical(name: str, layer: Layer) -> Node:
    a, b = (elementwise.cast(layer.input(i), "bool") for i in range(2))
    return elementwise.binary(name, a, b)


def _reduce_nd(kind: str, layer: Layer) -> Node:
    p = layer.params
    return reductions.reduce(kind, layer.x, None if p.reduceAll else tuple(p.axes), p.keepDims)


LAYERS.update({name: partial(_function, name) for name in _FUNCTIONS.split()})
LAYERS.update({name: partial(_fold, function) for name, function in _FOLDS.items()})
LAYERS.update({name: partial(_with_alpha, function) for name, function in _WITH_ALPHA.items()})
LAYERS.update(
    {f"logical{x}": partial(_logical, f"logical_{x.lower()}") for x in ("And", "Or", "Xor")}
)
LAYERS.update({f"reduce{name}": partial(_reduce_nd, kind) for name, kind in _REDUCTIONS.items()})
LAYERS.update(
    average=lambda layer: div(_fold("add", layer), len(layer.inputs)),
    logicalNot=lambda layer: apply("eq", layer.x, 0),
    whereBroadcastable=lambda layer: elementwise.select(layer.x, layer.input(1), layer.input(2)),
    clip=lambda layer: elementwise.clip(layer.x, layer.params.minVal, layer.params.maxVal),
    clampedReLU=lambda layer: elementwise.clamped_relu(
        layer.x, layer.params.alpha, layer.params.beta
    ),
    gelu=lambda layer: elementwise.gelu(layer.x, layer.mode()),
    softmax=lambda layer: elementwise.softmax(layer.x, -3),
    softmaxND=lambda layer: elementwise.softmax(layer.x, layer.params.axis),
    l2normalize=lambda layer: operations.l2_norm(layer.x, layer.params.epsilon or 1e-6),
    activation=lambda layer: activate(layer, layer.params, layer.x),
)


def activate(layer: Layer, activation: Message, x: Node) -> Node:
    """Apply an `ActivationParams`."""
    if (kind := activation.WhichOneof("NonlinearityType")) is None:
        raise ModelError("it names no activation function")
    p = getattr(activation, kind)
    if kind in _WITH_PARAMETERS:
        return _WITH_PARAMETERS[kind](
            x, **{f.name: getattr(p, f.name) for f in p.DESCRIPTOR.fields}
        )
    if kind == "PReLU":
        return activations.leaky_relu(x, _by_channel(layer, p.alpha))
    if kind == "parametricSoftplus":
        return mul(
            activations.softplus(mul(x, _by_channel(layer, p.beta))), _by_channel(layer, p.alpha)
        )
    return elementwise.UNARY[kind.lower()](x)


def _by_channel(layer: Layer, stored: Message) -> Node:
    values = layer.weights(stored, -1, 1, 1)
    return build.reshape(values, ()) if values.shape[0] == 1 else values


@layer_type("unary")
def unary(layer: Layer) -> Node:
    p, epsilon = layer.params, layer.params.epsilon or 1e-6
    x = elementwise.linear_activation(layer.x, p.scale or 1, p.shift)
    match kind := layer.mode("type"):
        case "RSQRT":
            return elementwise.rsqrt(x, epsilon)
        case "INVERSE":
            return elementwise.inverse(x, epsilon)
        case "POWER":
            return arithmetic.power(x, p.alpha)
        case "THRESHOLD":
            return elementwise.threshold(x, p.alpha)
    return apply(kind.lower(), x)


@layer_type("reduce")
def reduce_classic(layer: Layer) -> Node:
    x, axes = layer.x, tuple("CHW".index(letter) - 3 for letter in layer.mode("axis"))
    match mode := layer.mode():
        case "ARGMAX" if len(axes) > 1:
            raise ModelError("ARGMAX takes one axis")
        case "ARGMAX":
            return reductions.reduce_arg("max", x, axes[0], keep_dims=True)
        case "LOGSUM":
            return build.reduce("add", elementwise.log(x, layer.params.epsilon or 1e-6), axes)
    kinds = {name.upper(): kind for name, kind in _REDUCTIONS.items()} | {"AVG": "mean"}
    return reductions.reduce(kinds[mode], x, axes, keep_dims=True)


@layer_type("dot")
def dot(layer: Layer) -> Node:
    a, b = layer.x, layer.input(1)
    y = build.reduce("add", mul(a, b), [-3])
    if layer.params.cosineSimilarity:
        return div(y, mul(arithmetic.lp_norm(a, [-3], 2), arithmetic.lp_norm(b, [-3], 2)))
    return y


@layer_type("mvn")
def mean_variance_normalize(layer: Layer) -> Node:
    p, x = layer.params, layer.x
    axes = [build.axis_of(x, axis) for axis in range(-3 if p.acrossChannels else -2, 0)]
    if p.normalizeVariance:
        return norms.normalize(x, axes, p.epsilon or 1e-6)
    return Moments.of(x, axes).centred


@layer_type("lrn")
def local_response(layer: Layer) -> Node:
    p = layer.params
    return per_image(
        layer.x, lambda x: operations.local_response_norm(x, p.localSize, p.alpha, p.beta, p.k or 1)
    )
