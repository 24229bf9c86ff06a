"""Models that one build cannot serve: a build for each value or shape that makes a difference.

An input's value may decide a shape. An open size may turn out to be 0, or to be 1 and broadcast.
Either way the model is read again with those pinned, and the result is kept.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import numpy as np

from netkiln.api.program import Program
from netkiln.frontends.known import ValueNeededError
from netkiln.frontends.pins import Pins, sizes_seen
from netkiln.ir import Array, DType, TensorType, feeds
from netkiln.ir.errors import ModelError, SizeError
from netkiln.runtime.build import Runner
from netkiln.runtime.features import FeatureRunner

_BUILDS_KEPT = 64

_Values: TypeAlias = tuple[tuple[str, DType, tuple[int, ...], bytes], ...]
_Sizes: TypeAlias = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Recipe:
    """How to compile a model again. It holds a copy of one in memory, and a file's stamp."""

    compile: Callable[[Any, Pins], Program]
    model: Any
    pins: Pins
    stamp: tuple[int, int] | None

    @staticmethod
    def of(compile: Callable[[Any, Pins], Program], model: Any, pins: Pins) -> Recipe:
        if isinstance(model, str | PathLike):
            return Recipe(compile, Path(model).absolute(), copy.deepcopy(pins), _stamp(Path(model)))
        return Recipe(compile, copy.deepcopy(model), copy.deepcopy(pins), None)

    def carrying_model(self) -> Recipe:
        """For another machine, which needs a Core ML file at the same path, but no ONNX file."""
        if not isinstance(self.model, Path) or self.model.suffix.lower() != ".onnx":
            return self
        import onnx

        self._check_stamp()
        return replace(self, model=onnx.load(self.model.resolve(), "protobuf"), stamp=None)

    def _check_stamp(self) -> None:
        if self.stamp and _stamp(self.model) != self.stamp:
            raise ModelError(f"{self.model} has changed, and these inputs need it built again")

    def build(self, values: _Values, sizes: _Sizes) -> Program | ValueNeededError:
        self._check_stamp()
        arrays = {k: np.frombuffer(data, dtype).reshape(shape) for k, dtype, shape, data in values}
        pins = replace(self.pins, values={**self.pins.values, **arrays}, sizes=dict(sizes))
        try:
            return self.compile(self.model, pins)
        except ValueNeededError as need:
            return need.with_traceback(None)


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return path.stat().st_size, path.stat().st_mtime_ns
    return None


class Variants:
    """A `Runner` that finds, for each call, the least pinned build that takes it."""

    def __init__(self, recipe: Recipe, first: Program | ValueNeededError) -> None:
        # Holding `first`, which holds this, would keep its weights until a garbage collection.
        self._built = lru_cache(_BUILDS_KEPT)(recipe.build)
        self._inputs = first.inputs if isinstance(first, Program) else first.signature[0]
        self._usual = first.runner if isinstance(first, Program) else None
        self._need = None if isinstance(first, Program) else first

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
        feeds.check_names(self._inputs, feed)
        arrays = {name: feeds.convert(name, feed[name], x) for name, x in self._inputs.items()}
        seen = sizes_seen(self._inputs, {name: x.shape for name, x in arrays.items()})
        small = {name: size for name, size in seen.items() if size <= 1}
        for sizes in dict.fromkeys(tuple(some.items()) for some in ({}, small, seen)):
            if self._usual and not sizes:
                continue
            try:
                program = self._find(arrays, sizes, seen)
                # Unless there is a usual build, nothing after this names a classifier's choice.
                run = program.runner.run if self._usual else program.run
                return run({name: arrays[name] for name in program.inputs})
            except SizeError as error:
                first = first or error
            except ModelError as error:
                first = first or SizeError(f"the model cannot take these inputs: {error}")
        assert first is not None
        raise first

    def _find(self, arrays: Mapping[str, Array], sizes: _Sizes, seen: dict[str, int]) -> Program:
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

    def __init__(self, recipe: Recipe, first: Program) -> None:
        self._recipe, self._usual, self._built = (
            recipe,
            first.runner,
            lru_cache(_BUILDS_KEPT)(self._build),
        )
        self._ranks = {name: len(first.inputs[name].shape) for name in first.features.stackable}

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
        return self._built(larger) if larger else self._usual

    def _build(self, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> Runner:
        pins = replace(self._recipe.pins, shapes={**self._recipe.pins.shapes, **dict(shapes)})
        found = replace(self._recipe, pins=pins).build((), ())
        if isinstance(found, ValueNeededError):
            raise found
        return found.runner


class Deferred(Program):
    """A model that is built when a call shows the values or shapes that it needs.

    Its `outputs` are as the model declares them, and its report has no layers.
    """

    def __init__(self, recipe: Recipe, need: ValueNeededError, target: str) -> None:
        self.inputs: Mapping[str, TensorType]
        self.inputs, self.outputs = need.signature
        self.target, self.features, self._recipe = target, need.features, recipe
        name = recipe.model.stem if isinstance(recipe.model, Path) else "model"
        self.report = {"model": name, "target": target, "layers": []}
        self.runner, self._need = Variants(recipe, need), need
        self._runner = FeatureRunner.around(self.runner, self.features, self.inputs)

    def save(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise self._need.unmet()

    @property
    def _vectors(self) -> NoReturn:
        raise self._need.unmet()

    def __reduce__(self) -> tuple[Any, ...]:
        return _deferred, (self._recipe.carrying_model(), self.target)


def _deferred(recipe: Recipe, target: str) -> Program:
    found = recipe.build((), ())
    return found if isinstance(found, Program) else Deferred(recipe, found, target)
