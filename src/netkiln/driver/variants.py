"""Models that one build cannot serve: a build for each kind of call that makes a difference.

A call may decide a rank or a sequence's length, or replace a weight. An input's value may decide a
shape. A size, open or measured, may turn out to be 0, or to be 1 and broadcast. Either way the
model is read again with those pinned, and the result is kept.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from netkiln import reference
from netkiln.driver.executable import Executable
from netkiln.driver.job import Job
from netkiln.driver.origin import LACKS_WEIGHTS, Origin
from netkiln.frontends.pins import Pins, sizes_seen
from netkiln.frontends.static import ValueNeededError
from netkiln.ir import Array, DType, Graph, TensorType, feeds
from netkiln.ir.conditions import MEASURED
from netkiln.ir.errors import InputError, ModelError, SizeError, UnsupportedError
from netkiln.ir.features import Features
from netkiln.ir.types import ValueType
from netkiln.runtime.build import Runner
from netkiln.runtime.containers import item_name, sequence_name
from netkiln.runtime.features import FeatureRunner

_BUILDS_KEPT = 64
#: How many of the builds for measured sizes a call tries, before the reference measures them.
_BUILDS_TRIED = 8

_Arrays: TypeAlias = Mapping[str, Array]
_Sizes: TypeAlias = tuple[tuple[str, int], ...]
_T = TypeVar("_T")


def may_vary(graph: Graph) -> bool:
    """Whether a call that the model takes might need another build than that of `graph`."""
    measured = (x.measured for body in graph.nested() for x in body.conditions)
    features = graph.features
    return bool(graph.sizes or features.stackable or features.overridable or any(measured))


def runner(origin: Origin, usual: Executable) -> Runner:
    return (Stacked if usual.manifest.features.stackable else Variants)(origin, usual)


def job_for(origin: Origin, feed: Mapping[str, Any]) -> tuple[Job, Mapping[str, Any]]:
    """The job of the least pinned build that takes `feed`, and the feed as that build takes it."""
    first = _Variant(origin, origin.pins)

    def tried(variant: _Variant, arrays: _Arrays) -> tuple[Job, Mapping[str, Any]]:
        variant.check(arrays)
        if any(body.measures for body in variant.graph.nested()):
            reference.run(variant.graph, variant.own(arrays))
        return variant.job, variant.own(arrays)

    try:
        return _Search(origin, first).attempt(feed, tried)
    except InputError:
        if first.need:
            raise
        return first.job, feed  # It may hold several samples.


@dataclass(frozen=True)
class _Key:
    """What a variant pins, beyond what the user did."""

    ranks: _Sizes = ()
    empty_optionals: tuple[str, ...] = ()
    empty_sequences: tuple[str, ...] = ()
    untied: bool = False
    values: tuple[tuple[str, DType, tuple[int, ...], bytes], ...] = ()
    sizes: _Sizes = ()
    unrolled: bool = False

    def added_to(self, pins: Pins) -> Pins:
        values: dict[str, Any] = dict(pins.values)
        values |= dict.fromkeys(self.empty_optionals) | dict.fromkeys(self.empty_sequences, ())
        values |= {k: np.frombuffer(x, dtype).reshape(shape) for k, dtype, shape, x in self.values}
        sizes = {**pins.sizes, **dict(self.sizes)}
        return Pins(pins.shapes, values, sizes, self.ranks, self.untied, self.unrolled)


class _Variant:
    """The model with some pins. It is read when it is asked about, and built when it is run."""

    def __init__(
        self, origin: Origin, pins: Pins, known: Executable | ValueNeededError | None = None
    ) -> None:
        self._origin, self._pins = origin, pins
        self.built = known if isinstance(known, Executable) else None
        self._need = known if isinstance(known, ValueNeededError) else None
        #: What took the latest calls whose measured sizes it could not take.
        self.exceptions: deque[_Key] = deque(maxlen=_BUILDS_TRIED)

    @cached_property
    def _read(self) -> tuple[Job, bool]:
        return self._origin.read(self._pins)

    @property
    def need(self) -> ValueNeededError | None:
        """What must be pinned besides, before there is a graph."""
        if not (self.built or self._need):
            try:
                _ = self._read
            except ValueNeededError as need:
                self._need = need.with_traceback(None)
        return self._need

    @property
    def job(self) -> Job:
        job, has_weights = self._read
        if not has_weights:
            raise SizeError(LACKS_WEIGHTS)
        return job

    @property
    def graph(self) -> Graph:
        return (self.built and self.built.graph) or self.job.graph

    @cached_property
    def signature(self) -> tuple[Mapping[str, TensorType], Features]:
        if self.built:
            return self.built.manifest.inputs, self.built.manifest.features
        if need := self.need:
            return need.signature[0], need.features
        return self._read[0].graph.input_types, self._read[0].graph.features

    def own(self, arrays: _Arrays) -> dict[str, Array]:
        """Those of a call's arrays that it has not turned into constants."""
        return {name: arrays[name] for name in self.signature[0]}

    def check(self, arrays: _Arrays) -> None:
        """Refuse the call's shapes, if they can be refused with nothing built or run."""
        _, sizes = feeds.check_feed(self.signature[0], self.own(arrays))
        feeds.check_sizes(self.graph.conditions, sizes)

    def measured(self, arrays: _Arrays) -> _Sizes:
        """The measured sizes that are in the call's way, as the reference finds them.

        If only sizes that are pinned already are in its way, the call is refused.
        """
        self.check(arrays)
        try:
            reference.run(self.graph, self.own(arrays))
        except SizeError as error:
            found = [x for x in error.sizes if x[0].startswith(MEASURED)]
            if not (found := [x for x in found if x[0] not in self._pins.sizes]):
                raise
            return tuple([x for x in found if x[1] <= 1] or found)
        return ()

    def executable(self, arrays: _Arrays) -> Executable:
        if not self.built:
            self.check(arrays)
            self.built = self._origin.finish(self.job)
        return self.built


class _Search:
    """Finds, for each call, the least pinned variant that takes it."""

    def __init__(self, origin: Origin, first: _Variant) -> None:
        def make(key: _Key) -> _Variant:
            return first if key == _Key() else _Variant(origin, key.added_to(origin.pins))

        self._first, self._variant = first, lru_cache(_BUILDS_KEPT)(make)

    def attempt(
        self,
        feed: Mapping[str, Any],
        action: Callable[[_Variant, _Arrays], _T],
        refusal: SizeError | None = None,
    ) -> _T:
        """What `action` gives for the first variant that does not refuse the call's sizes.

        `refusal` is that of the usual build, which stands unless another takes `feed`.
        """
        key, given = _taken_apart(feed, *self._first.signature)
        errors = [refusal] if refusal else []
        try:
            inputs = self._variant(key).signature[0]
            arrays = feeds.convert_all(inputs, given)
            shapes = {name: x.shape for name, x in arrays.items()}
            try:
                seen = sizes_seen(inputs, shapes)
            except SizeError as error:
                errors.append(error)
                key = replace(key, untied=True)
                seen = sizes_seen(self._variant(key).signature[0], shapes)
        except ModelError as error:
            raise _unsuited(error) from None
        small = {name: size for name, size in seen.items() if size <= 1}
        for sizes in dict.fromkeys(tuple(some.items()) for some in ({}, small, seen)):
            try:
                return self._pinned(replace(key, sizes=sizes), arrays, seen, action, refusal)
            except (SizeError, ModelError) as error:
                errors.append(error if isinstance(error, SizeError) else _unsuited(error))
        if any(str(error) == LACKS_WEIGHTS for error in errors[1:]) and key.untied:
            raise SizeError(f"{errors[0]}; {LACKS_WEIGHTS}")
        raise errors[0]

    def _pinned(
        self,
        key: _Key,
        arrays: _Arrays,
        seen: Mapping[str, int],
        action: Callable[[_Variant, _Arrays], _T],
        refusal: SizeError | None,
    ) -> _T:
        """Like `attempt`, but it pins only what the model asks for, and sizes that it measures."""
        variant = self._readable(key, arrays, seen)
        try:
            if refusal and variant is self._first:
                raise refusal
            return action(variant, arrays)
        except SizeError as error:
            if not any(kind in str(error) for kind in MEASURED):
                raise
            refusal = error
        for wider in tuple(variant.exceptions):
            with suppress(SizeError, ModelError):
                return action(self._readable(wider, arrays, seen), arrays)
        # The trips of a loop share its sizes. Once it is unrolled, each has sizes of its own.
        for start in (key, replace(key, unrolled=True)):
            if found := self._measured(start, arrays, seen):
                result = action(self._readable(found, arrays, seen), arrays)
                variant.exceptions.appendleft(found)
                return result
        raise refusal

    def _readable(self, key: _Key, arrays: _Arrays, seen: Mapping[str, int]) -> _Variant:
        """The variant for `key`, and for those of the call's values and sizes that it needs."""
        while need := (variant := self._variant(key)).need:
            pinned = ((name, arrays[name]) for name in need.inputs)
            values = tuple((name, x.dtype, x.shape, x.tobytes()) for name, x in pinned)
            sizes = tuple((name, seen[name]) for name in need.sizes)
            key = replace(key, values=key.values + values, sizes=key.sizes + sizes)
        return variant

    def _measured(self, key: _Key, arrays: _Arrays, seen: Mapping[str, int]) -> _Key | None:
        """`key`, with the measured sizes that let the reference take the call, if any do."""
        with suppress(SizeError, ModelError, UnsupportedError):
            while sizes := self._readable(key, arrays, seen).measured(arrays):
                key = replace(key, sizes=key.sizes + sizes)
            return key
        return None


def _unsuited(error: ModelError) -> SizeError:
    return SizeError(f"the model cannot take these inputs: {error}")


def _taken_apart(
    feed: Mapping[str, Any], inputs: Mapping[str, TensorType], features: Features
) -> tuple[_Key, Mapping[str, Any]]:
    """What `feed` decides that the model's declarations do not, and the tensors in it."""
    if not isinstance(feed, Mapping):
        feeds.check_names(inputs, feed)
    tensors, optionals, sequences = dict(feed), [], []
    ranked = [name for name in features.overridable if name in feed]
    for name, wanted in inputs.items():
        if not isinstance(wanted, ValueType):
            continue
        items = [key for key in feed if key != name == sequence_name(str(key))]
        if "sequence" in wanted.containers and items:
            ranked += items
        elif "optional" in wanted.containers and feed.get(name) is None:
            optionals.append(name)
            tensors.pop(name, None)
        elif name not in feed:
            feeds.check_names({name: wanted}, {})
        elif "sequence" not in wanted.containers:
            ranked.append(name)
        elif isinstance(given := tensors.pop(name), list | tuple):
            tensors |= (named := {item_name(name, i): x for i, x in enumerate(given)})
            ranked += named
            sequences += [name] * (not given)
        else:
            kind = type(given).__name__
            raise InputError(f"input {name!r} is a sequence, so it takes a list, not {kind}")
    ranks = tuple((name, feeds.as_array(name, tensors[name]).ndim) for name in ranked)
    return _Key(ranks, tuple(optionals), tuple(sequences)), tensors


class Variants:
    """A `Runner` that finds, for each call, the least pinned build that takes it."""

    def __init__(self, origin: Origin, first: Executable | ValueNeededError) -> None:
        self._first = _Variant(origin, origin.pins, first)
        self._search = _Search(origin, self._first)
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

    def _run(self, variant: _Variant, arrays: _Arrays) -> dict[str, Array]:
        built = variant.executable(arrays)
        found, manifest = built.model_runner, built.manifest
        if not self._usual:  # Only a build knows a classifier's labels.
            found = FeatureRunner.around(found, manifest.features, manifest.inputs)
        return found.run(variant.own(arrays))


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
