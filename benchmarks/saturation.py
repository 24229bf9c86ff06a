"""Whether a peer's int8 sums saturate, as those of `vpmaddubsw` do on x86 without VNNI."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from benchmarks.models import Feed
from benchmarks.peers import PEERS, Call, open_onnxruntime

#: Two products of a byte with weights up to this size fit 16 bits.
_SAFE_WEIGHT = 64
_CHANNELS, _BRIGHTEST, _LARGEST_WEIGHT, _OUTPUT_STEP = 32, 255, 127, 8192
_PROBE = f"""
    <ir_version: 8, opset_import: ["" : 13]>
    probe (float[1, {_CHANNELS}, 8, 8] x) => (float[1, {_CHANNELS}, 8, 8] y)
    <float one = {{1}}, float step = {{{_OUTPUT_STEP}}}, uint8 zero = {{0}}, int8 middle = {{0}}> {{
        levels = QuantizeLinear(x, one, zero)
        input = DequantizeLinear(levels, one, zero)
        weights = DequantizeLinear(w, one, middle)
        sums = Conv(input, weights)
        rounded = QuantizeLinear(sums, step, zero)
        y = DequantizeLinear(rounded, step, zero)
    }}
"""


@cache
def on_probe(peer: str, exact_bytes: bool = False) -> bool:
    """Whether it gets a convolution of the largest bytes wrong on this processor."""
    model = onnx.parser.parse_model(_PROBE)
    w = np.full((_CHANNELS, _CHANNELS, 1, 1), _LARGEST_WEIGHT, np.int8)
    model.graph.initializer.append(numpy_helper.from_array(w, "w"))
    feed = {"x": np.full((1, _CHANNELS, 8, 8), _BRIGHTEST, np.float32)}
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "probe.onnx"))
        [y] = PEERS[peer](path, feed, 1, exact_bytes=exact_bytes)()
    return bool(abs(y - _CHANNELS * _BRIGHTEST * _LARGEST_WEIGHT).max() > _OUTPUT_STEP)


def happens(peer: str, call: Call, path: Path, feed: Feed) -> bool:
    """Whether the peer can saturate, the model's weights allow it, and its outputs have moved."""
    tensors = onnx.load(path).graph.initializer
    weights = (numpy_helper.to_array(x) for x in tensors if x.data_type == onnx.TensorProto.INT8)
    if not on_probe(peer) or not any(
        w.ndim > 1 and abs(np.int16(w)).max() > _SAFE_WEIGHT for w in weights
    ):
        return False
    exact = open_onnxruntime(path, feed, 1, exact_bytes=True)()
    return not all(map(np.array_equal, call(), exact))
