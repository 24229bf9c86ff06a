"""Runners for models that one build cannot serve. Each call goes to a build that takes it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from netkiln.driver.executable import Executable
from netkiln.driver.origin import Origin
from netkiln.driver.variant_search import BUILDS_KEPT, Arrays, Search, Variant
from netkiln.frontends.static import ValueNeededError
from netkiln.ir import Array, Graph, feeds
from netkiln.ir.errors import SizeError
from netkiln.runtime.build import Runner
from netkiln.runtime.features import FeatureRunner


def may_vary(graph: Graph) -> bool:
    """Whether a call that the model takes might need another build than that of `graph`."""
    measured = (x.measured for body in graph.nested() for x in body.conditions)
    features = graph.features
    return bool(graph.sizes or features.stackable or features.overridable or any(measured))


def runner(origin: Origin, usual: Executable) -> Runner:
    return (Stacked if usual.manifest.features.stackable else Variants)(origin, usual)


class Variants:
    """A `Runner` that finds, for each call, the least pinned build that takes it."""

    def __init__(self, origin: Origin, first: Executable | ValueNeededError) -> None:
        self._first = Variant(origin, origin.pins, first)
        self._search = Search(origin, self._first)
        self._usual = first.model_runner if isinstance(first, Executable) else None
        self._overridable = frozenset(self._first.signature[1].overridable)

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        if not self._usual or (self._overridable and self._overrides(feed)):
            return self._search.attempt(feed, self._run)
        try:
            return self._usual.run(feed)
        except SizeError as refusal:
            return self._search.attempt(feed, self._run, refusal)

    def run_many(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        if self._usual and not self._overrides(feed):
            with suppress(SizeError):
                return self._usual.run_many(feed)
        if not isinstance(feed, Mapping):
            feeds.check_names(self._first.signature[0], feed)
        return feeds.run_each(self.run, {name: feeds.as_array(name, x) for name, x in feed.items()})

    def profile(self, feed: Mapping[str, Any]) -> list[float]:
        if need := self._first.need:
            raise need.unmet()
        assert self._usual is not None
        return self._usual.profile(feed)

    def _overrides(self, feed: Mapping[str, Any]) -> bool:
        return isinstance(feed, Mapping) and not self._overridable.isdisjoint(feed)

    def _run(self, variant: Variant, arrays: Arrays) -> dict[str, Array]:
        built = variant.executable(arrays)
        found, manifest = built.model_runner, built.manifest
        if not self._usual:  # Only a build knows a classifier's labels.
            found = FeatureRunner.around(found, manifest.features, {})
        return found.run(variant.own(arrays))


class Stacked:
    """A `Runner` that builds again for inputs that come with sequence and batch axes."""

    def __init__(self, origin: Origin, first: Executable) -> None:
        self._usual, self._built = first.runner, lru_cache(BUILDS_KEPT)(partial(_stacked, origin))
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
