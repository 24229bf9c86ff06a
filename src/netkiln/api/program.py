"""Compiled models: calling, saving and loading them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

from netkiln import passes
from netkiln.driver import outline, profiling, targets, variants
from netkiln.driver.executable import Executable, cached
from netkiln.driver.hardware_runner import HardwareRunner
from netkiln.driver.origin import Origin
from netkiln.frontends.known import ValueNeededError
from netkiln.hardware import parts, synthesis
from netkiln.ir import Array, TensorType
from netkiln.ir.errors import BuildError, InputError, OptionError
from netkiln.ir.files import as_path
from netkiln.passes.streamline import is_quantized
from netkiln.report import build_page, summary
from netkiln.runtime import cache, folder, progress
from netkiln.runtime.build import CALLERS_STREAM, Runner
from netkiln.runtime.features import FeatureRunner
from netkiln.verification import samples, vectors
from netkiln.verification.differences import Row
from netkiln.verification.stages import Verification, checked

_PROFILE_SECONDS = 0.05


class Program:
    """A compiled model, made by `compile` or `load`. Several threads may call it at once.

    `inputs` and `outputs` map the model's own names, in its order, to tensor types.
    """

    def __init__(self, built: Executable, origin: Origin | None = None) -> None:
        self._origin = origin
        self._entry, self._graph, self._parts = built.entry, built.graph, built.parts
        self._manifest = built.manifest
        self.target: str = self._manifest.target
        self.inputs: Mapping[str, TensorType] = self._manifest.inputs
        self.outputs: Mapping[str, TensorType] = self._manifest.outputs
        self.features = self._manifest.features
        self.report: dict[str, Any] = built.report
        #: Takes and gives plain tensors, as the C interface does: no pictures and no labels.
        self.runner: Runner = built.runner
        runner = variants.runner(origin, built) if origin else self.runner
        self._runner = FeatureRunner.around(runner, self.features, self.inputs)

    @property
    def labels(self) -> tuple[str, ...] | tuple[int, ...]:
        """A classifier's labels, in the order of its probabilities. Other models have none."""
        return self.features.classifier.labels if self.features.classifier else ()

    def run(self, feed: Mapping[str, Any], stream: int | None = None) -> dict[str, Array]:
        """The outputs by name, for the inputs by name. The arrays belong to the caller.

        A cuda build queues its work on `stream`, the number of a CUDA stream, and need not wait.
        """
        if stream is None:
            return self._runner.run(feed)
        if self.target != "cuda" or type(stream) is not int or not 0 <= stream < 1 << 64:
            raise OptionError("stream must be the number of a CUDA stream, for the cuda target")
        context = copy_context()
        context.run(CALLERS_STREAM.set, stream)
        return context.run(self._runner.run, feed)

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """The one output, or a tuple of several, for the inputs in the model's order or by name."""
        feed = dict(zip(self.inputs, arrays, strict=False), **named)
        if len(feed) != len(arrays) + len(named):
            names = ", ".join(map(repr, self.inputs)) or "none"
            given = len(arrays) + len(named)
            raise InputError(f"given {given} arrays, but the model takes one for each of: {names}")
        outputs = tuple(self._runner.run(feed).values())
        return outputs[0] if len(outputs) == 1 else outputs

    def run_many(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """Like `run`, with one more leading axis, of samples, on every input and output."""
        return self._runner.run_many(feed)

    def profile(self, feed: Mapping[str, Any]) -> list[float]:
        """The seconds that each row of `report["layers"]` takes in one call."""
        return self._runner.profile(feed)

    def save(
        self,
        path: str | PathLike[str],
        feed: Mapping[str, Any] | None = None,
        *,
        verification: Verification | None = None,
    ) -> None:
        """Write a build folder. Its `make check` runs `feed`, or else a seeded sample.

        `verification` is what `verify` found for the same model and options, for `build_page.html`.
        """
        place = as_path(path)
        if feed is not None and self._graph is None:
            raise InputError("a loaded build keeps its check vectors, so it takes no feed")
        with progress.task("Saving"):
            stored = self._vectors if feed is None else self._encode(feed)
            kept = verification is None and build_page.PATH in self._manifest.files
            page = {} if kept else {build_page.PATH: self._page(stored, verification)}
            folder.publish(place, self._files(stored, page))

    def synthesize(self, part: str | None = None, *, route: bool = True) -> dict[str, Any]:
        """What a hardware build takes of `part`, by default its own, as Yosys counts it.

        With `route`, a design for an ECP5 is also placed and routed, which gives `fmax_mhz`.
        """
        if self.target not in targets.HARDWARE:
            choices = " or ".join(targets.HARDWARE)
            raise OptionError(f"a {self.target} build has no RTL to synthesise; use {choices}")
        design = self._manifest.recipe["design"]
        found = synthesis.synthesize(
            self._entry.path, design, parts.find(part or design["part"]), route
        )
        own_part = found["part"] == design["part"]
        return found | {"estimated": self.report.get("resources") if own_part else None}

    def __reduce__(self) -> tuple[Any, ...]:
        stored = None
        with suppress(InputError):  # Running needs no vectors, so do without if none can be made.
            stored = self._vectors
        return _from_files, (self._files(stored, {}),)

    def __repr__(self) -> str:
        sides = (self.inputs, self.outputs)
        given, made = (", ".join(f"{k}: {type_}" for k, type_ in side.items()) for side in sides)
        return f"<Program for {self.target}: ({given}) -> ({made})>"

    @cached_property
    def _vectors(self) -> bytes | None:
        if self._graph is not None:
            return self._encode(None)
        path = self._entry.path / vectors.PATH
        return path.read_bytes() if path.exists() else None

    def _encode(self, feed: Mapping[str, Any] | None) -> bytes:
        assert self._graph is not None
        inputs = {name: node.type for name, node in self._graph.inputs.items()}
        # Only the integer graph settles a quantised model's near-ties as every target does.
        graph = passes.optimize(self._graph) if is_quantized(self._graph) else self._graph
        return vectors.encode(inputs, samples.take(graph, feed))

    def _page(self, stored: bytes | None, verification: Verification | None) -> str:
        """Saving needs no GPU and no simulator, so it uses only one that has worked already."""
        found, rows = build_page.Findings(), () if verification is None else verification.rows
        if stored and (self.target in targets.ON_THE_CPU or rows or "measured" in self.report):
            sample = vectors.decode(self.inputs, self.outputs, stored)
            found = self._findings(sample, rows)
        path = self._entry.path / outline.PATH
        signature = summary.of_signature(self.inputs, self.outputs)
        drawn = json.loads(path.read_bytes()) if path.exists() else None
        return build_page.page(self.report, signature, drawn, found)

    def _findings(self, sample: samples.Sample, earlier: Sequence[Row]) -> build_page.Findings:
        rows = [*earlier, checked("check vectors", self.runner, sample, self.report["tolerance"])]
        checks = [(x.stage, x.error, x.ok, str(x.difference or x.ties or "")) for x in rows]
        if self.target in targets.HARDWARE:
            return build_page.Findings(checks)
        seconds = profiling.layer_seconds(self.runner.profile, sample.feed, _PROFILE_SECONDS)
        return build_page.Findings(checks, seconds, {k: x.shape for k, x in sample.feed.items()})

    def _files(self, stored: bytes | None, more: Mapping[str, str]) -> dict[str, str | bytes]:
        extra: dict[str, str | bytes] = {**more}
        if self._graph and self._origin and not self._origin.has_changed:
            extra |= self._origin.files(self._graph)
        if stored is not None:
            extra[vectors.PATH] = stored
        if stored is not None and self._parts and isinstance(self.runner, HardwareRunner):
            feed = vectors.decode(self.inputs, self.outputs, stored).feed
            extra |= vectors.segment_files(self.runner, self._parts(), feed)
        manifest = self._manifest.including(extra).encode()
        return {**folder.read(self._entry.path), **extra, folder.MANIFEST: manifest}


class Deferred(Program):
    """A model that is built when a call shows the values or shapes that it needs.

    Its `outputs` are as the model declares them, and its report has no layers.
    """

    def __init__(self, origin: Origin, need: ValueNeededError) -> None:
        self._origin: Origin = origin
        self.inputs, self.outputs = need.signature
        self.target, self.features = origin.target, need.features
        name = origin.model.stem if isinstance(origin.model, Path) else "model"
        self.report = {"model": name, "target": self.target, "layers": []}
        self.runner, self._need = variants.Variants(origin, need), need
        self._runner = FeatureRunner.around(self.runner, self.features, self.inputs)

    def save(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise self._need.unmet()

    @property
    def _vectors(self) -> NoReturn:
        raise self._need.unmet()

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_origin, (self._origin.files(None),)


def load(path: str | PathLike[str]) -> Program:
    """Open a build folder. A build is native code: load only one that you trust."""
    # The files' bytes are freed before the program reads its weights, which halves the peak.
    return _open(cached(folder.read(as_path(path))))


def stored_sample(program: Program) -> samples.Sample:
    """The sample that `make check` runs for this program. Its outputs are flat."""
    if program._vectors is None:
        raise BuildError(f"this build has no {vectors.PATH}")
    return vectors.decode(program.inputs, program.outputs, program._vectors)


def verify_build(program: Program) -> Verification:
    """Check a loaded build against the reference outputs that were stored with it."""
    sample, allowed = stored_sample(program), program.report["tolerance"]
    row = checked(program.target, program.runner, sample, allowed)
    return Verification((row,), allowed)


def _from_files(files: Mapping[str, bytes]) -> Program:
    return _open(cached(files))


def _open(entry: cache.Entry) -> Program:
    return Program(Executable(entry), Origin.stored_in(entry))


def _from_origin(files: Mapping[str, bytes]) -> Program:
    origin = Origin.stored_in(cached(files))
    assert origin is not None
    try:
        return Program(origin.build(origin.pins), origin)
    except ValueNeededError as need:
        return Deferred(origin, need)
