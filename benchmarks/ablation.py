"""What the cpu target's special kernels earn: a model's cost without one, over its cost with it.

Memory is the weights and the arena. A kernel that this instruction set does not use has no row.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import netkiln
from benchmarks import timing
from benchmarks.models import CASES, Feed, model_path
from benchmarks.quantized import RACES
from netkiln.report.terminal import show_table
from netkiln.targets.cpu.kernels import winograd_tiling


def _nothing(*_: Any) -> tuple[()]:
    return ()


def _unchanged(first: Any, *_: Any) -> Any:
    return first


#: For each kernel: the name in `targets.cpu` to replace, what turns it off, and the models to try.
KERNELS: dict[str, tuple[str, Any, str]] = {
    "winograd": ("kernels.winograd.offers", _nothing, "resnet18"),
    "winograd_late": ("kernels.winograd_tiling._late_cuts", _nothing, "resnet18"),
    "winograd_staged": ("kernels.winograd_tiling._LEAST_STAGED", 1 << 30, "vgg16"),
    "winograd_prefetch": ("kernels.winograd_loops._FAR_CACHES", 1 << 30, "cifar_batch64"),
    "zero_skipping": ("kernels.zero_skipping.offers", _nothing, "resnet50 mobilenet_v2"),
    "planar": ("kernels.planar_lowering.offers", _nothing, "pruned_3x3_nchw basic_pitch"),
    "block_sparse": ("kernels.block_sparse.offers", _nothing, "pruned_1x1_nhwc mnist_mlp_sparse80"),
    "bands": ("bands.grouped", _unchanged, "mobilenet_v2 minilm super_resolution"),
    "transpose": ("kernels.transpose.lower", _unchanged, "to_nhwc"),
    "panel_order": ("gemm.driver.Driver._order", _nothing, "lstm"),
    "bits": ("integer.dots._suits_bits", _nothing, "cnv_w1a1"),
    "depthwise_pairs": ("integer.dots.in_pairs", _nothing, "mobilenet_v2_int8"),
    "integer_winograd": ("integer.winograd._suits", _nothing, "resnet18_int8"),
    "outliers": ("integer.outliers.pays", _nothing, "resnet50_int8"),
    "pooled_sums": ("integer.lowering._MAX_POOLED", 0, "cnv_w1a1"),
}


class Built(NamedTuple):
    sources: list[str]
    nbytes: int
    call: Callable[[], Any]


@cache
def _case(model: str) -> tuple[Path, Feed]:
    if model in RACES:
        race = RACES[model]()
        return race.ours, race.feed
    return model_path(model), CASES[model].feed()


def _build(model: str, kernel: str | None, isa: str) -> Built:
    """In a cache of its own, because the usual one knows nothing of what is turned off."""
    path, feed = _case(model)
    shapes = {name: x.shape for name, x in feed.items()}
    name, stand_in, _ = KERNELS.get(kernel or "", ("", None, ""))
    off = mock.patch(f"netkiln.targets.cpu.{name}", stand_in) if kernel else nullcontext()
    winograd_tiling.best.cache_clear()
    scratch = tempfile.TemporaryDirectory()
    with off, mock.patch.dict(os.environ, NETKILN_CACHE=scratch.name):
        program = netkiln.compile(path, shapes=shapes, threads=1, isa=isa)
        program.run(feed)
    sources = sorted(Path(scratch.name).glob("*/build/*/nk_*.c"))
    nbytes = program.report["weight_bytes"] + program.report["workspace_bytes"]
    return Built([x.read_text() for x in sources], nbytes, lambda: (scratch, program.run(feed)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", help=f"any of {', '.join(KERNELS)}; all by default")
    parser.add_argument("--isa", default="native")
    parser.add_argument("--seconds", type=float, default=1, help="of timing, for each figure")
    arguments = parser.parse_args()
    rows, usual = [], cache(_build)
    for kernel in arguments.kernels or KERNELS:
        for model in KERNELS[kernel][2].split():
            whole, without = usual(model, None, arguments.isa), _build(model, kernel, arguments.isa)
            if without.sources != whole.sources:
                calls = {"without": without.call, "with": whole.call}
                ratio = timing.ratio(*timing.interleave(calls, arguments.seconds).values())
                rows.append([kernel, model, ratio, f"{without.nbytes / whole.nbytes:.2f}"])
    show_table(("kernel", "model", ">time", ">memory"), rows)


if __name__ == "__main__":
    main()
