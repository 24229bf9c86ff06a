"""Seeded models of just over 100 MB, each of a kind that is hard to compile in little memory."""

from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

#: Filters, channels and window, as in the last stage of a ResNet. They have 4.5 million weights.
_BLOCK = ((512, 2048, 1, 1), (512, 512, 3, 3), (2048, 512, 1, 1))
_IMAGE = (1, 2048, 7, 7)


def _filters(blocks: int) -> list[np.ndarray]:
    """Uniform weights that keep the size of what passes through them and a Relu."""
    rng, shapes = np.random.default_rng(0), islice(cycle(_BLOCK), len(_BLOCK) * blocks)
    return [(rng.random(s, np.float32) - 0.5) * (24 / np.prod(s[1:]).item()) ** 0.5 for s in shapes]


class _Chain:
    """An ONNX graph in which each node reads the one before."""

    def __init__(self, kind: int, shape: tuple[int, ...]) -> None:
        self.x = helper.make_tensor_value_info("x", kind, shape)
        self.last, self.nodes, self.stored = "x", [], []

    def node(self, kind: str, *operands: Any, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._constant(x) for x in operands]
        self.nodes.append(helper.make_node(kind, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def then(self, kind: str, *operands: Any, **attributes: Any) -> None:
        self.last = self.node(kind, self.last, *operands, **attributes)

    def save(self, path: Path, kind: int = onnx.TensorProto.FLOAT) -> None:
        y = helper.make_tensor_value_info(self.last, kind, None)
        graph = helper.make_graph(self.nodes, path.stem, [self.x], [y], self.stored)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)

    def _constant(self, value: Any) -> str:
        self.stored.append(numpy_helper.from_array(np.asarray(value), f"w{len(self.stored)}"))
        return self.stored[-1].name


def _int8_convolutions(path: Path) -> None:
    """The weights fill int8's range, so AVX2 needs them as int16."""
    chain, quantizer = _Chain(onnx.TensorProto.FLOAT, _IMAGE), (np.float32(0.03), np.uint8(0))
    for w in _filters(23):
        chain.then("QuantizeLinear", *quantizer)
        chain.then("DequantizeLinear", *quantizer)
        scale = w.max() / 127
        weights = chain.node("DequantizeLinear", np.rint(w / scale).astype(np.int8), scale)
        chain.then("Conv", weights, pads=[w.shape[-1] // 2] * 4)
    chain.save(path)


def _float16_convolutions(path: Path) -> None:
    chain = _Chain(onnx.TensorProto.FLOAT16, _IMAGE)
    for w in _filters(12):
        chain.then("Conv", w.astype(np.float16), pads=[w.shape[-1] // 2] * 4)
        chain.then("Relu")
    chain.save(path, onnx.TensorProto.FLOAT16)


def _embeddings(path: Path) -> None:
    """One table of 4 bits is nearly the whole model."""
    rng, chain = np.random.default_rng(0), _Chain(onnx.TensorProto.INT64, (1, 16))
    levels = rng.integers(0, 256, (160_000, 512), np.uint8)
    scales = rng.random((160_000, 32), np.float32)
    how = {"domain": "com.microsoft", "block_size": 32}
    chain.last = chain.node("GatherBlockQuantized", levels, "x", scales, **how)
    chain.then("MatMul", rng.standard_normal((1024, 64), np.float32))
    chain.save(path)


def _int8_weights(path: Path) -> None:
    """A table and products, with a scale for each row or column and float activations."""
    rng, chain = np.random.default_rng(0), _Chain(onnx.TensorProto.INT64, (1, 16))

    def matrix(rows: int, axis: int) -> str:
        levels = rng.integers(-127, 128, (rows, 2048), np.int8)
        scales = (1 + rng.random(levels.shape[axis], np.float32)) / 5000
        return chain.node("DequantizeLinear", levels, scales, axis=axis)

    chain.last = chain.node("Gather", matrix(25_000, 0), "x")
    for _ in range(12):
        chain.then("MatMul", matrix(2048, 1))
    chain.save(path)


def _ml_program(path: Path) -> None:
    import coremltools as ct
    from coremltools.converters.mil import Builder as mb

    @mb.program([mb.TensorSpec(_IMAGE)])
    def network(x: Any) -> Any:
        for w in _filters(12):
            x = mb.relu(x=mb.conv(x=x, weight=w, pad_type="same"))
        return x

    ct.convert(network, skip_model_load=True).save(str(path))


def _neural_network(path: Path) -> None:
    """Its weights lie inside the specification, which a saved build carries."""
    from coremltools.models import datatypes, neural_network

    builder = neural_network.NeuralNetworkBuilder(
        [("t0", datatypes.Array(*_IMAGE[1:]))], [("y", None)]
    )
    for i, w in enumerate(filters := _filters(12)):
        names = {"input": [f"t{i}"], "output": [f"t{i + 1}" if i + 1 < len(filters) else "y"]}
        layer = builder.nn_spec.layers.add(name=f"conv{i}", **names).convolution
        layer.outputChannels, layer.kernelChannels, *size = w.shape
        layer.kernelSize.extend(size)
        layer.same.SetInParent()
        layer.weights.float16Value = (w / 2**0.5).astype(np.float16).tobytes()
    path.write_bytes(builder.spec.SerializeToString())


#: By the name of the file. Both Core ML models are convolutions in float16.
LARGE_MODELS = {
    "int8_convolutions.onnx": _int8_convolutions,
    "float16_convolutions.onnx": _float16_convolutions,
    "int8_weights.onnx": _int8_weights,
    "embeddings.onnx": _embeddings,
    "ml_program.mlpackage": _ml_program,
    "neural_network.mlmodel": _neural_network,
}
