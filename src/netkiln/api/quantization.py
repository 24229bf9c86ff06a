"""`netkiln.quantize`."""

from collections.abc import Mapping, Sequence
from typing import Any

from netkiln import frontends
from netkiln.api.compiler import compile
from netkiln.ir import Graph
from netkiln.passes.pre_post_processing import PrePostProcessing
from netkiln.quantization.calibration import Quantization


def quantize(
    model: Any,
    samples: Mapping[str, Any],
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    divide: float | None = None,
    mean: str | Sequence[float] | None = None,
    std: str | Sequence[float] | None = None,
) -> Graph:
    """`model` with int8 weights, and uint8 activations whose ranges come from `samples`.

    `samples` are as for `run_many`. If they are raw bytes, `divide`, `mean` and `std` scale them;
    the result takes the same inputs as `model`. Its `save` writes a Q/DQ ONNX file.
    """
    graph = frontends.read(model, shapes)
    return Quantization(graph, samples, PrePostProcessing(divide, mean, std), compile).graph
