"""Strings as categories and labels. A graph sees a word's position in a vocabulary, and no more."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnx import GraphProto, ModelProto, TensorProto

from netkiln.frontends.onnx.structure import every_node
from netkiln.frontends.onnx.values import Text, Value, tensors
from netkiln.ir import Node
from netkiln.ir.errors import UnsupportedError
from netkiln.ir.features import Classifier
from netkiln.ir.types import INT64
from netkiln.ops import Gather, build

_REARRANGING = (
    *("ArrayFeatureExtractor", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"),
    *("Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
)
#: The operators that only move elements, and the inputs that hold those.
_MOVED = dict.fromkeys(_REARRANGING, slice(1)) | {"Concat": slice(None), "Where": slice(1, 3)}
_ENCODERS = ("CategoryMapper", "LabelEncoder", "OneHotEncoder")
_KEYS = ("cats_strings", "classes_strings", "keys_strings", "keys_tensor")
#: What converters put between a classifier and the output of its probabilities.
_AFTER_SCORES = ("Cast", "Identity", "Normalizer")


def input_vocabularies(model: ModelProto) -> dict[str, tuple[str, ...]]:
    """For each input of strings, the words that the model's encoders know."""
    graph, functions = model.graph, {body.name for body in model.functions}
    names = [x.name for x in graph.input if x.type.tensor_type.elem_type == TensorProto.STRING]
    # A function may hand any of its attributes to an encoder.
    lists = [a for body in model.functions for a in body.attribute_proto]
    for node in every_node(model) if names else ():
        lists += (a for a in node.attribute if a.name in _KEYS or node.op_type in functions)
    words = [x.decode(errors="replace") for a in lists for x in (*a.strings, *a.t.string_data)]
    stored = {tensor.name for tensor in graph.initializer}
    return {name: tuple(dict.fromkeys(words)) for name in names if name not in stored}


def applied(
    operator: str,
    lower: Callable[[list[Value | None]], Sequence[Value]],
    inputs: list[Value | None],
    attributes: Mapping[str, Any],
) -> Sequence[Value]:
    """An operator's results, where `lower` knows nothing of strings unless it is an encoder."""
    texts = [x for x in inputs if isinstance(x, Text)]
    if not texts or operator in _ENCODERS:
        return lower(inputs)
    if operator == "Cast" and attributes.get("to") == TensorProto.STRING:
        return texts
    if operator not in _MOVED or texts != inputs[_MOVED[operator]]:
        raise UnsupportedError("strings can only be moved, encoded or given as labels")
    words = tuple(dict.fromkeys(word for x in texts for word in x.words))
    places = {word: i for i, word in enumerate(words)}

    def recoded(x: Text) -> Node:
        if x.words == words[: len(x.words)]:
            return x.codes
        return Gather(0)(build.constant([*map(places.get, x.words), -1], INT64), x.codes)

    results = tensors(lower([recoded(x) if isinstance(x, Text) else x for x in inputs]))
    return [Text(y, words, any(x.has_others for x in texts)) for y in results]


def classifier(graph: GraphProto) -> Classifier | None:
    """The first output that has a score for each of some labels. ZipMap's is a plain tensor."""
    makers = {node.output[-1]: node for node in graph.node if node.output}
    for output in graph.output:
        node = makers.get(output.name)
        while node and node.op_type in _AFTER_SCORES:
            node = makers.get(node.input[0]) if node.input else None
        found = {a.name: a for a in node.attribute} if node else {}
        if "vectors_per_class" in found and "prob_a" not in found:
            continue  # These scores are for pairs of classes.
        for name, a in found.items():
            if name.startswith("classlabels_") and (a.strings or a.ints):
                words, numbers = tuple(x.decode(errors="replace") for x in a.strings), tuple(a.ints)
                return Classifier("", output.name, words or numbers)
    return None
