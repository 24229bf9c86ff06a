"""Models that one build cannot serve: a build for each value or shape that makes a difference.

An input's value may decide a shape. An open size may turn out to be 0, or to be 1 and broadcast.
Either way the model is read again with those pinned, and the result is kept.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from netkiln.driver.executable import Executable
from netkiln.driver.origin import Origin
from netkiln.frontends.pins import sizes_seen
from netkiln.frontends.static import ValueNeededError
from netkiln.ir import Array, DType, feeds
from netkiln.ir.errors import ModelError, SizeError
from netkiln.runtime.build import Runner
from netkiln.runtime.features import FeatureRunner

_BUILDS_KEPT = 64

_Values: TypeAlias = tuple[tuple[str, DType, tuple[int, ...], bytes], ...]
_Sizes: TypeAlias = tuple[tuple[str, int], ...]


def runner(origin: Origin, usual: Executable) -> Runner:
    return (Stacked if usual.manifest.features.stackable else Variants)(origin, usual)


def _pinned(origin: Origin, values: _Values, sizes: _Sizes) -> Executable | ValueNeededError:
    arrays = {k: np.frombuffer(data, dtype).reshape(shape) for k, dtype, shape, data in values}
    pins = replace(origin.pins, values={**origin.pins.values, **arrays}, sizes=dict(sizes))
    try:
        return origin.build(pins)
    except ValueNeededError as need:
        return need.with_traceback(None)


class Variants:
    """A `Runner` that finds, for each call, the least pinned build that takes it."""

    def __init__(self, origin: Origin, first: Executable | ValueNeededError) -> None:
        self._built = lru_cache(_BUILDS_KEPT)(partial(_pinned, origin))
        self._inputs = (
            first.manifest.inputs if isinstance(first, Executable) else first.signature[0]
        )
        self._usual = first.runner if isinstance(first, Executable) else None
        self._need = None if isinstance(first, Executable) else first

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        if not self._usual:
            return self._run_pinned(feed, None)
        try:
            return self._usual.run(feed)
        except SizeError as refusal:
            return self._run_pinned(feed, refusal)

    def run_many(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        if self._usual:
            with suppress(SizeError):
                return self._usual.run_many(feed)
        feeds.check_names(self._inputs, feed)
        return feeds.run_each(self.run, feed)

    def profile(self, feed: Mapping[str, Any]) -> list[float]:
        if self._need:
            raise self._need.unmet()
        assert self._usual is not None
        return self._usual.profile(feed)

    def _run_pinned(self, feed: Mapping[str, Any], first: SizeError | None) -> dict[str, Array]:
        """`first` is the usual build's refusal, which stands unless another build takes `feed`."""
        arrays = feeds.convert_all(self._inputs, feed)
        seen = sizes_seen(self._inputs, {name: x.shape for name, x in arrays.items()})
        small = {name: size for name, size in seen.items() if size <= 1}
        for sizes in dict.fromkeys(tuple(some.items()) for some in ({}, small, seen)):
            if self._usual and not sizes:
                continue
            try:
                built = self._find(arrays, sizes, seen)
                found, inputs = built.runner, built.manifest.inputs
                if not self._usual:  # Only a build knows a classifier's labels.
                    found = FeatureRunner.around(found, built.manifest.features, inputs)
                return found.run({name: arrays[name] for name in inputs})
            except SizeError as error:
                first = first or error
            except ModelError as error:
                first = first or SizeError(f"the model cannot take these inputs: {error}")
        assert first is not None
        raise first

    def _find(self, arrays: Mapping[str, Array], sizes: _Sizes, seen: dict[str, int]) -> Executable:
        values: _Values = ()
        found = self._built(values, sizes)
        while isinstance(found, ValueNeededError):
            pinned = ((name, arrays[name]) for name in found.inputs)
            values += tuple((name, x.dtype, x.shape, x.tobytes()) for name, x in pinned)
            sizes += tuple((name, seen[name]) for name in found.sizes)
            found = self._built(values, sizes)
        return found


class Stacked:
    """A `Runner` that builds again for inputs that come with sequence and batch axes."""

    def __init__(self, origin: Origin, first: Executable) -> None:
        self._usual, self._built = first.runner, lru_cache(_BUILDS_KEPT)(partial(_stacked, origin))
        inputs, features = first.manifest.inputs, first.manifest.features
        self._ranks = {name: len(inputs[name].shape) for name in features.stackable}

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        return self._runner(feed, 0).run(feed)

    def run_many(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        return self._runner(feed, 1).run_many(feed)

    def profile(self, feed: Mapping[str, Any]) -> list[float]:
        return self._usual.profile(feed)

    def _runner(self, feed: Mapping[str, Any], skipped: int) -> Runner:
        given = feed if isinstance(feed, Mapping) else {}
        shapes = {name: np.shape(given.get(name, 0))[skipped:] for name in self._ranks}
        larger = tuple((name, s) for name, s in shapes.items() if len(s) > self._ranks[name])
        return self._built(larger).runner if larger else self._usual


def _stacked(origin: Origin, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> Executable:
    return origin.build(replace(origin.pins, shapes={**origin.pins.shapes, **dict(shapes)}))
