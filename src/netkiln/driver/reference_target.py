"""The NumPy executor as a target. Its build is a stage file."""

import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from netkiln import frontends, reference
from netkiln.ir import Array, Graph, Node
from netkiln.ir.feeds import convert_all, run_each
from netkiln.runtime.build import Build, Runner

_STAGE_FILE = "graph.onnx"


@dataclass(frozen=True)
class Options:
    pass


def supports(node: Node) -> str | None:
    return None


def compile(graph: Graph, options: Options) -> Build:
    with tempfile.TemporaryDirectory() as scratch:
        graph.save(Path(scratch, _STAGE_FILE))
        files = {path.name: path.read_bytes() for path in Path(scratch).iterdir()}
    layers = [_row(node) for node in graph.nodes if node.inputs]
    return Build(files, {"graph": _STAGE_FILE}, {"layers": layers})


def open(folder: Path, recipe: Mapping[str, Any]) -> Runner:
    return _Interpreter(frontends.read(folder / recipe["graph"]))


def _row(node: Node) -> dict[str, Any]:
    kind, sources = type(node.op).__name__.lower(), [source.name for source in node.sources]
    return {"name": node.name or kind, "kind": kind, "sources": sources, "output": str(node.type)}


@dataclass(frozen=True)
class _Interpreter:
    graph: Graph

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        return reference.run(self.graph, feed)

    def run_many(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        return run_each(self.run, convert_all(self.graph.input_types, feed))

    def profile(self, feed: Mapping[str, Any]) -> list[float]:
        seconds, start = [], time.perf_counter()
        for node, _ in reference.trace(self.graph, feed):
            if node.inputs:
                seconds.append(time.perf_counter() - start)
            start = time.perf_counter()
        return seconds
