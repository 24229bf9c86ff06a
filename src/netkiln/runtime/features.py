"""From callers' values to a model's tensors and back: pictures, optional inputs and labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from netkiln.ir import Array, TensorType, dims
from netkiln.ir.errors import InputError
from netkiln.ir.features import Features
from netkiln.ir.feeds import as_array, gpu_of
from netkiln.ir.types import is_float, is_integer
from netkiln.runtime.build import Runner


class FeatureRunner:
    """A runner that takes pictures, fills in optional inputs and names a classifier's choice."""

    def __init__(self, plain: Runner, features: Features, inputs: Mapping[str, TensorType]) -> None:
        self._plain = plain
        self._features, self._inputs = features, inputs
        self._texts = features.vocabularies.keys() & inputs.keys()
        self._labels = {name: np.array(words) for name, words in features.vocabularies.items()}
        if features.classifier:
            self._labels[features.classifier.label] = np.array(features.classifier.labels)

    @staticmethod
    def around(plain: Runner, features: Features, inputs: Mapping[str, TensorType]) -> Runner:
        named = features.classifier and features.classifier.label
        changes = named or features.lenient or features.defaults or features.vocabularies
        return FeatureRunner(plain, features, inputs) if changes else plain

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        return self._labelled(self._plain.run(self._tensors(feed)))

    def run_many(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        return self._labelled(self._plain.run_many(self._tensors(feed, many=True)))

    def profile(self, feed: Mapping[str, Any]) -> list[float]:
        return self._plain.profile(self._tensors(feed))

    def _tensors(self, feed: Mapping[str, Any], many: bool = False) -> Mapping[str, Any]:
        for name in self._texts if isinstance(feed, Mapping) else ():
            # A caller's 3 may well mean the word "3", and would pass for a position.
            if name in feed and gpu_of(feed[name]) is None:
                expect_strings(name, as_array(name, feed[name]))
        return tensors(self._features, self._inputs, feed, many)

    def _labelled(self, outputs: dict[str, Array]) -> dict[str, Array]:
        for name, labels in self._labels.items():
            if name in outputs:
                outputs[name] = np.asarray(labels[outputs[name]])
        return outputs


def tensors(
    features: Features,
    inputs: Mapping[str, TensorType],
    feed: Mapping[str, Any],
    many: bool = False,
) -> Mapping[str, Any]:
    """`feed` as a runner takes it. If `many`, each value has a leading axis of samples."""
    if not isinstance(feed, Mapping):
        return feed
    given = dict(feed)
    for name, words in features.vocabularies.items():
        if name in feed and name in inputs and gpu_of(feed[name]) is None:
            given[name] = codes(name, as_array(name, feed[name]), words)
    for name in features.lenient:
        if name in feed and name in inputs and gpu_of(feed[name]) is None:
            given[name] = _tensor(name, feed[name], features, inputs[name], many)
    samples = next((as_array(k, x).shape[:1] for k, x in given.items()), ()) if many else ()
    for name, default in features.defaults.items():
        if name in inputs and given.get(name) is None:
            sizes = zip(inputs[name].shape, default.shape, strict=False)
            shape = (dim if isinstance(dim, int) else usual for dim, usual in sizes)
            given[name] = np.full((*samples, *shape), default.value, inputs[name].dtype)
    return given


def expect_strings(name: str, array: Array) -> None:
    if array.size and array.dtype.kind not in "OSU":
        raise InputError(f"input {name!r} takes strings, not {array.dtype.name}")


def codes(name: str, strings: Array, words: tuple[str, ...]) -> Array:
    """Each string's position among `words`, or -1. Integers are positions already."""
    if is_integer(strings.dtype):
        return strings
    places = {word: i for i, word in enumerate(words)}
    given = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in strings.flat]
    for other in (x for x in given if not isinstance(x, str)):
        raise InputError(f"input {name!r} takes strings, not {type(other).__name__}")
    return np.array([places.get(word, -1) for word in given], np.int64).reshape(strings.shape)


def _tensor(name: str, value: Any, features: Features, wanted: TensorType, many: bool) -> Any:
    if value is None and name in features.defaults:
        return None
    if name in features.pictures:
        value = _pixels(name, value, features, wanted, many)
    array = as_array(name, value)
    if is_float(wanted.dtype) and array.dtype.kind in "biu":
        array = array.astype(wanted.dtype)
    elif is_integer(wanted.dtype) and array.dtype.kind == "f" and np.isfinite(array).all():
        array = array.astype(np.int64) if (array % 1 == 0).all() else array
    if array.ndim == many and wanted.shape == (1,):
        return array[..., None]
    extra = array.ndim - many - len(wanted.shape)
    if extra > 0 and array.shape[many : many + extra] == (1,) * extra:
        return array.reshape(array.shape[:many] + array.shape[many + extra :])
    return array


def _pixels(name: str, value: Any, features: Features, wanted: TensorType, many: bool) -> Array:
    if not isinstance(value, np.ndarray):
        from netkiln.runtime import pictures

        sources = list(value) if many and isinstance(value, list | tuple) else [value]
        if sources and all(map(pictures.is_picture, sources)):
            if many and sources[0] is value:
                raise InputError(f"input {name!r} takes a list of pictures, one a sample")
            picture, space = features.pictures[name], wanted.shape[-2:]
            each = [pictures.pixels(x, picture, space, wanted.dtype) for x in sources]
            value = each if many else each[0]
    array = as_array(name, value)
    if array.ndim == 2 + many and dims.at_most(wanted.shape[0], 1):
        array = np.expand_dims(array, -3)
    return array
