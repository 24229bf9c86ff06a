"""Benchmark models with seeded weights, written straight to ONNX."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

#: The share of each stage's weights that pruning keeps: 20% of all, and 30% of the multiplies.
RESNET56_DENSITIES = (0.44, 0.31, 0.155)


@dataclass
class Network:
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    weights: list[onnx.TensorProto] = field(default_factory=list)
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def add(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._stored(x) for x in inputs]
        result = f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [result], result, **attributes))
        return result

    def random(self, *shape: int, scale: float = 0.25) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32) * np.float32(scale)

    def conv(
        self, x: str, shape: Sequence[int], stride: int = 1, density: float = 1, block: int = 1
    ) -> str:
        """`shape` is the weights'. A `density` share of its blocks of `block` filters is kept."""
        count, rank = prod(shape) // block, len(shape) - 2
        kept = self.rng.permutation(count) < round(density * count)
        w = self.random(*shape, scale=(prod(shape[1:]) * density) ** -0.5)
        w *= np.repeat(kept.reshape(-1, *shape[1:]), block, 0)
        pads = [shape[-1] // 2] * 2 * rank
        window = {"kernel_shape": shape[2:], "pads": pads, "strides": [stride] * rank}
        return self.add("Conv", x, w, self.random(shape[0]), **window)

    def dense(self, x: str, inputs: int, outputs: int) -> str:
        return self.add("Gemm", x, self.random(outputs, inputs), self.random(outputs), transB=1)

    def save(self, path: Path, shape: Sequence[int]) -> None:
        """The input is "x", and the last node's result is the output, "y"."""
        self.nodes[-1].output[0] = "y"
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
        y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, path.stem, [x], [y], self.weights)
        opsets = [helper.make_opsetid("", 17)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
        onnx.save(onnx.shape_inference.infer_shapes(model), path)

    def _stored(self, value: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(value, f"w{len(self.weights)}"))
        return self.weights[-1].name


def mlp(net: Network) -> None:
    x = "x"
    for inputs, outputs in ((16, 64), (64, 32), (32, 32)):
        x = net.add("Relu", net.dense(x, inputs, outputs))
    net.add("Softmax", net.dense(x, 32, 5))


def small_conv(net: Network) -> None:
    net.conv("x", (3, 2, 3, 3))


def pruned_layer(net: Network, size: int, block: int, channels_last: bool) -> None:
    x = net.add("Relu", "x")
    x = net.add("Transpose", x, perm=[0, 3, 1, 2]) if channels_last else x
    x = net.conv(x, (128, 64, size, size), density=0.1, block=block)
    net.add("Relu", net.add("Transpose", x, perm=[0, 2, 3, 1]) if channels_last else x)


def pruned_resnet56(net: Network, block: int) -> None:
    x, inputs = net.add("Relu", net.conv("x", (16, 3, 3, 3))), 16
    for width, density in zip((16, 32, 64), RESNET56_DENSITIES, strict=True):
        for _ in range(9):
            stride = width // inputs
            y = net.add("Relu", net.conv(x, (width, inputs, 3, 3), stride, density, block))
            y = net.conv(y, (width, width, 3, 3), 1, density, block)
            shortcut = x if stride == 1 else net.conv(x, (width, inputs, 1, 1), stride)
            x, inputs = net.add("Relu", net.add("Add", y, shortcut)), width
    net.dense(net.add("Flatten", net.add("GlobalAveragePool", x)), 64, 10)


def cifar(net: Network) -> None:
    x, inputs = "x", 3
    for stage, width in enumerate((32, 64, 128, 256)):
        x = net.add("Relu", net.conv(x, (width, inputs, 3, 3), 2 if stage else 1))
        x, inputs = net.add("Relu", net.conv(x, (width, width, 3, 3))), width
    net.dense(net.add("Flatten", net.add("GlobalAveragePool", x)), 256, 10)


def vgg(net: Network) -> None:
    """VGG-16's convolutions."""
    x, inputs = "x", 3
    for width, count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(count):
            x, inputs = net.add("Relu", net.conv(x, (width, inputs, 3, 3))), width
        x = net.add("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])


def channels_last(net: Network) -> None:
    net.add("Transpose", "x", perm=[0, 2, 3, 1])


def cnn3d(net: Network) -> None:
    x = "x"
    for inputs, outputs in ((3, 32), (32, 64), (64, 128)):
        x = net.add("Relu", net.conv(x, (outputs, inputs, 3, 3, 3)))
        x = net.add("MaxPool", x, kernel_shape=[2, 2, 2], strides=[2, 2, 2])
    net.dense(net.add("Flatten", x), 128 * 2 * 4 * 4, 10)


def generator(net: Network) -> None:
    """DCGAN's, from 100 numbers to a 64 x 64 picture."""
    x, widths = "x", (100, 512, 256, 128, 64, 3)
    for inputs, outputs in pairwise(widths):
        w = net.random(inputs, outputs, 4, 4, scale=(2 * inputs) ** -0.5)
        step = {} if x == "x" else {"strides": [2, 2], "pads": [1] * 4}
        x = net.add("ConvTranspose", x, w, net.random(outputs), kernel_shape=[4, 4], **step)
        x = net.add("Tanh" if outputs == 3 else "Relu", x)


def lstm(net: Network) -> None:
    """Two layers of 256 units."""
    x = "x"
    for inputs in (128, 256):
        shapes = ((1, 1024, inputs), (1, 1024, 256), (1, 2048))
        x = net.add("LSTM", x, *(net.random(*s, scale=1 / 16) for s in shapes), hidden_size=256)
        x = net.add("Squeeze", x, np.array([1]))
