"""Writing the graph after each stage of a compilation."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from netkiln.ir import Graph
from netkiln.ir.errors import BuildError


def dump(stages: Iterable[tuple[str, Graph]], folder: Path) -> Iterator[tuple[str, Graph]]:
    """Pass `stages` on, writing each to `folder` as `NN-NAME.txt` and `NN-NAME.onnx`."""
    for number, (name, graph) in enumerate(stages):
        stem = f"{number:02}-{name.replace(' ', '-')}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{stem}.txt").write_text(str(graph), encoding="utf-8")
            graph.save(folder / f"{stem}.onnx")
        except OSError as error:
            raise BuildError(f"cannot write stages to {folder}: {error.strerror}") from None
        yield name, graph
