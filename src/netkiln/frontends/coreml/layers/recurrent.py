"""The recurrent layers. Their inputs after the first are states, which are zero if left out."""

from collections.abc import Sequence
from functools import partial

from netkiln.frontends.coreml.files import Message
from netkiln.frontends.coreml.layers.arithmetic import activate
from netkiln.frontends.coreml.layers.registry import Layer, layer_type, with_rank
from netkiln.frontends.coreml.operators.elementwise import scaled_tanh
from netkiln.frontends.coreml.operators.products import linear
from netkiln.frontends.coreml.operators.recurrent import ACTIVATIONS, both_ways, lstm_cell, one_way
from netkiln.frontends.layers import recurrent
from netkiln.frontends.layers.recurrent import Activation
from netkiln.ir import Node
from netkiln.ops import build
from netkiln.ops.build import clip

#: The bound on what reaches a gate's activation, and by default on an LSTM's memory.
_LIMIT = 50
_FIXED: dict[str, Activation] = {
    "linear": ACTIVATIONS["linear"],
    "sigmoidHard": ACTIVATIONS["hard_sigmoid"],
    "scaledTanh": partial(scaled_tanh, alpha=1.7159, beta=2 / 3),
}


def _function(layer: Layer, activation: Message) -> Activation:
    """coremltools writes no parameters here, since Core ML takes only one choice of them."""
    kind = activation.WhichOneof("NonlinearityType")
    if kind in _FIXED and not getattr(activation, kind).ListFields():
        return _FIXED[kind]
    return partial(activate, layer, activation)


def _gate(layer: Layer, activation: Message) -> Activation:
    """Only the unbounded activations can tell that their input was clipped."""
    unbounded = activation.WhichOneof("NonlinearityType") in ("linear", "ReLU")
    function = _function(layer, activation)
    return lambda x: function(clip(x, -_LIMIT, _LIMIT) if unbounded else x)


def _rows(x: Node, width: int) -> Node:
    x = with_rank(x, 5)
    return build.reshape(x, (*x.shape[:2], width))


def _states(layer: Layer, first: int, count: int) -> list[Node]:
    hidden = layer.params.outputVectorSize
    given = [
        build.reshape(x, (x.type.size // hidden, hidden))
        for x in layer.inputs[first : first + count]
    ]
    given += [build.like(0, layer.x)] * (count - len(given))
    return [build.broadcast(x, (with_rank(layer.x, 5).shape[1], hidden)) for x in given]


def _stacked(
    layer: Layer, holder: Message, gates: Sequence[str], field: str, *columns: int
) -> Node:
    rows = layer.params.outputVectorSize
    return build.concat(
        [layer.weights(getattr(holder, g + field), rows, *columns) for g in gates], 0
    )


def _projected(layer: Layer, weights: Node, bias: Node | None) -> Node:
    return linear(_rows(layer.x, layer.params.inputVectorSize), weights, bias)


def _blobs(results: Sequence[Node]) -> list[Node]:
    return [with_rank(build.reshape(y, (*y.shape, 1, 1)), 5) for y in results]


@layer_type("simpleRecurrent")
def simple_recurrent(layer: Layer) -> list[Node]:
    p, hidden = layer.params, layer.params.outputVectorSize
    bias = layer.weights(p.biasVector, hidden) if p.hasBiasVector else None
    projected = _projected(layer, layer.weights(p.weightMatrix, hidden, p.inputVectorSize), bias)
    matrix = build.transpose(layer.weights(p.recursionMatrix, hidden, hidden), (1, 0))
    cell = recurrent.simple_cell(matrix, _gate(layer, p.activation))
    return _blobs(one_way(cell, projected, _states(layer, 1, 1), p.reverseInput, p.sequenceOutput))


@layer_type("gru")
def gru(layer: Layer) -> list[Node]:
    p = layer.params
    stacked = partial(_stacked, layer, p, ("updateGate", "resetGate", "outputGate"))
    bias = stacked("BiasVector") if p.hasBiasVectors else None
    projected = _projected(layer, stacked("WeightMatrix", p.inputVectorSize), bias)
    gate, candidate = (_gate(layer, activation) for activation in p.activations)
    matrix = build.transpose(stacked("RecursionMatrix", p.outputVectorSize), (1, 0))
    cell = recurrent.gru_cell(matrix, gate, candidate)
    return _blobs(one_way(cell, projected, _states(layer, 1, 1), p.reverseInput, p.sequenceOutput))


def _lstm(
    layer: Layer, weights: Message, activations: Message, first: int, reverse: bool
) -> list[Node]:
    """One direction, whose states are the inputs from `first` on."""
    p, how, hidden = layer.params, layer.params.params, layer.params.outputVectorSize
    # A coupled cell has no use for the forget gate's weights, so a file need not hold them.
    forget = "inputGate" if how.coupledInputAndForgetGate else "forgetGate"
    gates = ("inputGate", forget, "outputGate", "blockInput")
    stacked = partial(_stacked, layer, weights, gates)
    bias = stacked("BiasVector") if how.hasBiasVectors else None
    if how.forgetBias:
        ones = build.constant([i // hidden == 1 for i in range(4 * hidden)], layer.x.dtype)
        bias = build.add(bias, ones) if bias else ones
    projected = _projected(layer, stacked("WeightMatrix", p.inputVectorSize), bias)
    peeping = gates[:3] if how.hasPeepholeVectors else ()
    peepholes = [layer.weights(getattr(weights, f"{g}PeepholeVector"), hidden) for g in peeping]
    gate, candidate, output = activations
    functions = _gate(layer, gate), _gate(layer, candidate), _function(layer, output)
    limit = how.cellClipThreshold or _LIMIT
    cell = lstm_cell(
        stacked("RecursionMatrix", hidden),
        functions,
        peepholes,
        limit,
        how.coupledInputAndForgetGate,
    )
    return one_way(cell, projected, _states(layer, first, 2), reverse, how.sequenceOutput)


@layer_type("uniDirectionalLSTM")
def unidirectional_lstm(layer: Layer) -> list[Node]:
    p = layer.params
    return _blobs(_lstm(layer, p.weightParams, p.activations, 1, p.reverseInput))


@layer_type("biDirectionalLSTM")
def bidirectional_lstm(layer: Layer) -> list[Node]:
    p = layer.params
    forward, backward = p.weightParams
    y, *states = _lstm(layer, forward, p.activationsForwardLSTM, 1, reverse=False)
    back, *others = _lstm(
        layer, backward, p.activationsBackwardLSTM or p.activationsForwardLSTM, 3, reverse=True
    )
    return _blobs([both_ways(y, back), *states, *others])
