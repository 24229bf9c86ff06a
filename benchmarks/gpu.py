"""The cuda target beside PyTorch with cuDNN: inputs on the GPU, seeded weights, outputs checked.

PyTorch has its batch norms folded and the faster of its two memory formats. A ratio is its time
over ours, so above 1 we are faster; its quartiles are in brackets.
"""

import argparse
import copy
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch.fx.experimental.optimization import fuse

import netkiln
from benchmarks import networks, timing
from netkiln.report.terminal import duration, show_table
from netkiln.verification import conditioning, tolerances

NETWORKS = {
    "resnet18": lambda: networks.ResNet((2, 2, 2, 2), False),
    "resnet50": lambda: networks.ResNet((3, 4, 6, 3), True),
    "mobilenet_v2": networks.mobilenet_v2,
}
#: Calls are queued this many at a time, and then waited for.
CALLS = 20


def queued(call: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()

    return run


def graphed(network: torch.nn.Module, x: torch.Tensor) -> Callable[[], None]:
    for _ in range(3):
        network(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        network(x)
    return lambda: (graph.replay(), network, x)[0]  # The graph holds only their addresses.


def peers(network: torch.nn.Module, x: torch.Tensor, precision: str) -> dict[str, Callable]:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    dtype, calls = torch.float16 if precision == "f16" else torch.float32, {}
    for layout in (torch.contiguous_format, torch.channels_last):
        own = copy.deepcopy(network).to("cuda", dtype, memory_format=layout)
        given = x.to("cuda", dtype, memory_format=layout)
        calls[f"eager {layout}"] = queued(lambda own=own, given=given: own(given))
        calls[f"graphed {layout}"] = queued(graphed(own, given))
    return calls


def race(name: str, batch: int, precision: str, seconds: float) -> list[str]:
    """One row of the table. Exits if our output and PyTorch's, on the CPU, disagree."""
    torch.manual_seed(0)
    network, x = fuse(NETWORKS[name]().eval()), torch.randn(batch, 3, 224, 224)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, f"{name}.onnx")
        torch.onnx.export(network, (x,), path, input_names=["x"], verbose=False)
        program = netkiln.compile(path, "cuda", precision=precision)
        [margin] = conditioning.margins(netkiln.read(path), {"x": x.numpy()}, precision).values()
    feed, stream = {"x": x.cuda()}, torch.cuda.current_stream().cuda_stream
    expected = network(x).numpy()
    for _ in range(3):  # The last is a replay of the graph.
        [ours] = map(np.asarray, program.run(feed, stream=stream).values())
        distance = tolerances.compare(ours, expected, program.report["tolerance"], margin)
        if not distance.ok:
            sys.exit(f"{name}, batch {batch}, {precision}: the output {distance.detail}")
    calls = peers(network, x, precision)
    calls["netkiln"] = queued(lambda: program.run(feed, stream=stream))
    times = timing.interleave(calls, seconds)
    row = [name, str(batch), precision, duration(statistics.median(times["netkiln"]) / CALLS)]
    for mode in ("eager", "graphed"):
        best = min((t for key, t in times.items() if key.startswith(mode)), key=statistics.median)
        row += duration(statistics.median(best) / CALLS), timing.ratio(best, times["netkiln"])
    return [*row, f"{distance.error:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(NETWORKS), default=list(NETWORKS))
    parser.add_argument("--seconds", type=float, default=2, help="of timing, for each row")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs an NVIDIA GPU, and a build of PyTorch with CUDA")
    torch.backends.cudnn.benchmark = True
    print(f"{__doc__}\n{torch.cuda.get_device_name()}\n", flush=True)
    cases = [(1, "f32"), (1, "f16"), (64, "f16")]
    with torch.no_grad():
        rows = [race(x, *case, arguments.seconds) for x in arguments.models for case in cases]
    peer_columns = (">eager", ">ratio", ">graphed", ">ratio")
    show_table(("model", ">batch", "precision", ">netkiln", *peer_columns, ">error"), rows)


if __name__ == "__main__":
    main()
