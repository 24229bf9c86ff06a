"""The cuda target beside PyTorch with cuDNN under CUDA graphs, at the same precision.

Inputs are on the GPU, weights are seeded, and outputs are checked. PyTorch has its batch norms
folded, cuDNN's own tuning on, and the faster of its two memory formats. A ratio is its time over
ours, so above 1 we are faster; its quartiles are in brackets.
"""

import argparse
import copy
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.fx.experimental.optimization import fuse

import netkiln
from benchmarks import networks, timing
from netkiln.report.terminal import duration
from netkiln.runtime import toolchain
from netkiln.verification import conditioning, tolerances

NETWORKS = {
    "resnet18": lambda: networks.ResNet((2, 2, 2, 2), False),
    "resnet50": lambda: networks.ResNet((3, 4, 6, 3), True),
    "mobilenet_v2": networks.mobilenet_v2,
}
#: Calls are queued this many at a time, and then waited for.
CALLS = 10
#: A batch repeats this many images, so that the CPU soon has the right answer. It divides no tile.
IMAGES = 3
ROW = "{:<14}{:>6}{:>11}{:>11}{:>11}{:>19}{:>8}"


class Race(NamedTuple):
    name: str
    batch: int
    precision: str
    side: int

    def network(self) -> torch.nn.Module:
        torch.manual_seed(0)
        return fuse(NETWORKS[self.name]().eval()).requires_grad_(False)

    def images(self) -> np.ndarray:
        shape = (min(self.batch, IMAGES), 3, self.side, self.side)
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    def filled(self, rows: np.ndarray) -> np.ndarray:
        return np.resize(rows, (self.batch, *rows.shape[1:]))

    def compile(self, folder: Path) -> netkiln.Program:
        shapes = {"x": (self.batch, 3, self.side, self.side)}
        path = folder / f"{self.name}.onnx"
        return netkiln.compile(path, "cuda", shapes=shapes, precision=self.precision)


def export(race: Race, folder: Path) -> None:
    example, path = (torch.zeros(2, 3, race.side, race.side),), folder / f"{race.name}.onnx"
    options = {"input_names": ["x"], "dynamic_shapes": ({0: "batch"},), "verbose": False}
    torch.onnx.export(race.network(), example, path, **options)


def build(race: Race, folder: Path) -> None:
    """Leaves the library in the cache."""
    race.compile(folder)(race.filled(race.images()))


def answer(race: Race, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """PyTorch's output on the CPU, and the margin that the network's conditioning gives it."""
    x, graph = race.images(), netkiln.read(folder / f"{race.name}.onnx")
    [margin] = conditioning.margins(graph, {"x": x}, race.precision).values()
    return race.filled(race.network()(torch.from_numpy(x)).numpy()), race.filled(margin)


def prepare(races: list[Race], folder: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """All that takes long and is not timed, on every core."""
    context, folders = multiprocessing.get_context("spawn"), [folder] * len(races)
    with ProcessPoolExecutor(toolchain.cores(), context, torch.set_num_threads, (1,)) as pool:
        list(pool.map(export, {race.name: race for race in races}.values(), folders))
        answers = pool.map(answer, races, folders)
        list(pool.map(build, races, folders))
        return list(answers)


def queued(call: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        for _ in range(CALLS):
            call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    return run


def graphed(network: torch.nn.Module, x: torch.Tensor) -> Callable[[], object]:
    if not x.is_cuda:
        return lambda: network(x)
    for _ in range(3):
        network(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        network(x)
    return lambda: (graph.replay(), network, x)  # The graph holds only their addresses.


def peers(race: Race, x: torch.Tensor) -> dict[str, Callable[[], object]]:
    torch.backends.cudnn.benchmark = True
    is_tf32 = race.precision == "tf32"
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = is_tf32
    dtype, network = torch.float16 if race.precision == "f16" else torch.float32, race.network()
    return {
        str(layout): graphed(
            copy.deepcopy(network).to(x.device, dtype, memory_format=layout),
            x.to(dtype, memory_format=layout),
        )
        for layout in (torch.contiguous_format, torch.channels_last)
    }


def row(
    race: Race, folder: Path, expected: np.ndarray, margin: np.ndarray, seconds: float
) -> list[object]:
    """Exits if our output and PyTorch's disagree."""
    program, x = race.compile(folder), torch.from_numpy(race.filled(race.images()))
    x = x.cuda() if torch.cuda.is_available() else x
    feed = {"x": x if x.is_cuda else x.numpy()}
    for _ in range(4):  # The last is a replay of the graph.
        [ours] = map(np.asarray, program.run(feed, stream=0).values())
        distance = tolerances.compare(ours, expected, program.report["tolerance"], margin)
        if not distance.ok:
            sys.exit(f"{race}: the output {distance.detail}")
    calls = peers(race, x) | {"netkiln": lambda: program.run(feed, stream=0)}
    times = timing.interleave({name: queued(call) for name, call in calls.items()}, seconds)
    own, best = times.pop("netkiln"), min(times.values(), key=statistics.median)
    medians = (duration(statistics.median(x) / CALLS) for x in (own, best))
    return [*race[:3], *medians, timing.ratio(best, own), f"{distance.error:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(NETWORKS), default=list(NETWORKS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 64])
    parser.add_argument("--precisions", nargs="+", default=["f32", "f16"])
    parser.add_argument("--side", type=int, default=224, help="of an image, in pixels")
    parser.add_argument("--seconds", type=float, default=1, help="of timing, for each row")
    parser.add_argument("--rehearse", action="store_true", help="accept PyTorch on the CPU")
    given = parser.parse_args()
    if not (torch.cuda.is_available() or given.rehearse):
        sys.exit("this benchmark needs an NVIDIA GPU, and a build of PyTorch with CUDA")
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    print(f"{__doc__}\n{card}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    races = [Race(*x, given.side) for x in product(given.models, given.batches, given.precisions)]
    with tempfile.TemporaryDirectory() as scratch:
        answers = prepare(races, Path(scratch))
        print(ROW.format("model", "batch", "precision", "netkiln", "PyTorch", "ratio", "error"))
        for race, right in zip(races, answers, strict=True):
            print(ROW.format(*row(race, Path(scratch), *right, given.seconds)), flush=True)


if __name__ == "__main__":
    main()
