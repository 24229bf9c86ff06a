"""The builds that faults are planted in, and the inputs that tell whether a fault changes answers.

Those inputs are real data where there is any, and owe nothing to the product's own check vectors.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import netkiln
from tests.example import ROOT
from tests.onnx_models import make_model, node

SHARED = ROOT.parent / "shared"
PICTURES = 500
WORDS, WIDTH, LENGTH, CLASSES = 96, 16, 24, 21


@dataclass(frozen=True)
class Subject:
    """`model` makes what `compile` takes. `data` gives feeds, for the program's inputs."""

    name: str
    target: str
    model: Callable
    data: Callable
    options: dict = field(default_factory=dict)
    needs_shared: bool = False

    def __str__(self):
        return f"{self.target} {self.name}"


def masked_model():
    """An attention layer over padded sentences. A third of its logits are masked with -1e9."""
    rng = np.random.default_rng(0)
    shapes = {"words": (WORDS, WIDTH), "gain": (WIDTH,), "head": (WIDTH, CLASSES)}
    shapes |= dict.fromkeys(("wq", "wk", "wv", "wf"), (WIDTH, WIDTH))
    weights = {name: np.float32(rng.normal(0, 0.4, shape)) for name, shape in shapes.items()}
    weights["banned"] = np.float32(np.where(np.arange(CLASSES) % 3, rng.normal(size=CLASSES), -1e9))
    weights |= {"one": np.float32(1), "huge": np.float32(-1e9), "axis": np.int64([1])}
    steps = [
        ("Gather", "words ids", "x", {}),
        *(("MatMul", f"x w{name}", name, {}) for name in "qkv"),
        ("Transpose", "k", "kt", {"perm": [0, 2, 1]}),
        ("MatMul", "q kt", "scores", {}),
        ("Cast", "mask", "kept", {"to": 1}),
        ("Sub", "one kept", "padding", {}),
        ("Mul", "padding huge", "penalty", {}),
        ("Unsqueeze", "penalty axis", "penalties", {}),
        ("Add", "scores penalties", "masked", {}),
        ("Softmax", "masked", "shares", {}),
        ("MatMul", "shares v", "mixed", {}),
        ("Add", "mixed x", "residual", {}),
        ("LayerNormalization", "residual gain", "normed", {}),
        ("MatMul", "normed wf", "hidden", {}),
        ("Relu", "hidden", "active", {}),
        ("MatMul", "active head", "raw", {}),
        ("Add", "raw banned", "logits", {}),
    ]
    nodes = [node(kind, given.split(), [made], **more) for kind, given, made, more in steps]
    inputs = dict.fromkeys(("ids", "mask"), (np.int64, ["batch", "length"]))
    return make_model(nodes, inputs, ["logits"], weights)


def sentences(inputs):
    rng = np.random.default_rng(1)
    for batch, length in ((1, 1), (1, 9), (3, LENGTH), (8, 16), (4, 45)):
        mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
        yield {"ids": rng.integers(0, WORDS, (1, batch, length)), "mask": np.int64(mask)[None]}


def _pictures(path):
    def data(inputs):
        [(name, wanted)] = inputs.items()
        x = np.load(path)["x"][:PICTURES]
        x = x.reshape(len(x), 1, *wanted.shape[1:])
        yield {name: x if wanted.dtype == np.uint8 else x / np.float32(255)}

    return data


def _int8_mnist():
    path = SHARED / "models/onnx/mnist_conv.onnx"
    return netkiln.quantize(path, next(DIGITS(netkiln.read(path).inputs)))


def _shared(path, target, suffix="", **options):
    model = SHARED / "models" / path
    return Subject(Path(path).stem + suffix, target, lambda: model, DIGITS, options, True)


DIGITS = _pictures(SHARED / "data/mnist_test.npz")
SHAPES = _pictures(ROOT / "examples/shapes_test.npz")
TFC, EXAMPLE = "qonnx/tfc_w2a2.onnx", ROOT / "examples/shapes_w2a2.onnx"
SUBJECTS = [
    *(
        subject
        for target, options in (("cpu", {"threads": 1}), ("cuda", {}))
        for subject in (
            Subject("masked", target, masked_model, sentences, options),
            _shared("onnx/mnist_conv.onnx", target, " top-1", top_k=1, **options),
            _shared(TFC, target, **options),
        )
    ),
    Subject("shapes_w2a2", "cpu", lambda: EXAMPLE, SHAPES, {"threads": 1}),
    _shared(TFC, "dataflow", divide=255, target_fps=1e6),
    _shared(TFC, "dataflow", " top-1", divide=255, top_k=1, target_fps=1e6),
    Subject("shapes_w2a2", "dataflow", lambda: EXAMPLE, SHAPES, {"divide": 255, "target_fps": 1e5}),
    _shared(TFC, "accel", divide=255),
    Subject("mnist_conv int8 top-1", "accel", _int8_mnist, DIGITS, {"top_k": 1}, True),
    Subject("shapes_w2a2", "accel", lambda: EXAMPLE, SHAPES, {"divide": 255}),
]
