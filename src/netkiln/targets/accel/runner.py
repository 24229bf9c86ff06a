"""Running a build on either of the simulators whose sources it holds."""

import json
import tempfile
from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from netkiln.hardware import verilator
from netkiln.hardware.packing import Place
from netkiln.ir import Array
from netkiln.runtime import cache, progress, toolchain
from netkiln.runtime.folder import read_file

BENCH = ("sim/testbench.cpp",)
_MODEL = "sim/model.c"
#: Only its dot products matter, and a higher level doubles the wait before a first run.
_MODEL_FLAGS = ("-O1", "-ftree-vectorize")
INPUTS, EXPECTED = "check/inputs.bin", "check/expected.bin"


def arguments(recipe: Mapping[str, Any], folder: str) -> list[str]:
    """The simulators' flags that describe the build in `folder`."""
    memory = recipe["memory"]
    flags = ["--bytes", memory["bytes"], "--program", memory["program"], *recipe["flags"]]
    for image in memory["images"]:
        flags += "--image", image["offset"], f"{folder}/{image['file']}"
    for side in ("input", "output"):
        for place in (Place(**fields) for fields in memory[f"{side}s"]):
            flags += f"--{side}", place.offset, place.nbytes
    return list(map(str, flags))


class Core:
    """`measured` is what the RTL's testbench counted for the latest sample."""

    def __init__(self, folder: Path, recipe: Mapping[str, Any]) -> None:
        self._folder, self._recipe = folder, recipe
        self._inputs, self._outputs = (
            [Place(**fields) for fields in recipe["memory"][side]] for side in ("inputs", "outputs")
        )
        self.measured: dict[str, Any] = {}

    def run_many(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        samples, ends = _packed(self._inputs, feed), np.cumsum([x.nbytes for x in self._outputs])
        with tempfile.TemporaryDirectory(prefix="netkiln-") as scratch:
            given, made = Path(scratch, "inputs"), Path(scratch, "outputs")
            samples.tofile(given)
            total = len(samples) if len(samples) > 1 else None
            with progress.task("Simulating", total, lambda: made.stat().st_size // ends[-1]):
                printed = self._simulate("--inputs", str(given), "--outputs", str(made))
            data = np.split(np.fromfile(made, np.uint8).reshape(-1, ends[-1]), ends[:-1], 1)
        if self._recipe["simulator"] == "rtl":
            counts = json.loads(printed.splitlines()[-1])
            self.measured = {
                "cycles": counts["cycles"],
                "dram_bytes": counts["read_bytes"] + counts["written_bytes"],
                "layer_cycles": [end - start for start, end in pairwise([0, *counts["marks"]])],
            }
        return {x.name: x.unpack(part) for x, part in zip(self._outputs, data, strict=True)}

    def check_files(self, tensors: Mapping[str, Array]) -> Mapping[str, bytes]:
        mask = {x.name: np.full(tensors[x.name].shape, -1) for x in self._outputs}
        expected = np.concatenate([_packed(self._outputs, x) for x in (tensors, mask)], 1)
        return {INPUTS: _packed(self._inputs, tensors).tobytes(), EXPECTED: expected.tobytes()}

    def _simulate(self, *files: str) -> str:
        recipe = self._recipe
        flags = [*arguments(recipe, str(self._folder)), *files]
        flags += (word for mark in recipe["marks"] for word in ("--mark", str(mark)))
        if recipe["simulator"] == "model":
            return toolchain.run_tool([self._model.path / "model", *flags])
        return self._rtl.run(*flags, *(["--trace", recipe["trace"]] if recipe["trace"] else []))

    @cached_property
    def _rtl(self) -> verilator.Simulator:
        top, trace = self._recipe["design"]["top"], bool(self._recipe["trace"])
        return verilator.build(self._folder, top, BENCH, trace=trace)

    @cached_property
    def _model(self) -> cache.Entry:
        compiler = toolchain.c_compiler()
        paths = [self._folder / _MODEL, *sorted(self._folder.glob("sim/*.h"))]
        texts = map(read_file, paths)

        def fill(entry: Path) -> None:
            toolchain.run_tool([*compiler, *_MODEL_FLAGS, paths[0], "-o", entry / "model"])

        key = cache.key(repr(compiler), toolchain.version(*compiler), toolchain.machine(), *texts)
        return cache.entry("model", key, fill)


def _packed(places: list[Place], arrays: Mapping[str, Array]) -> Array:
    return np.concatenate([place.pack(arrays[place.name]) for place in places], 1)
