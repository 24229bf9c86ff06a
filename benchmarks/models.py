"""The benchmark models: fetched or made on first use, then kept under build/models."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import exports, synthetic

FOLDER = Path(__file__).parent.parent / "build" / "models"
#: Third-party models, which lie beside the checkout.
SHARED = Path(__file__).resolve().parents[2] / "shared" / "models" / "onnx"

Feed = dict[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Case:
    """`values` are the inputs that are not random float32."""

    make: Callable[[Path], None]
    shapes: Shapes
    tolerance: float = 1e-4
    values: Feed = field(default_factory=dict)

    def feed(self) -> Feed:
        rng = np.random.default_rng(0)
        if "input_ids" not in self.shapes:
            drawn = {name: rng.standard_normal(s, np.float32) for name, s in self.shapes.items()}
            return drawn | self.values
        drawn = tokens(self.shapes["input_ids"], rng)
        return {name: drawn[name] for name in self.shapes}


def tokens(shape: tuple[int, ...], rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Random BERT inputs, with the last eighth of each sequence masked out."""
    mask = np.ones(shape, np.int64)
    mask[:, shape[1] - shape[1] // 8 :] = 0
    ids, types = rng.integers(0, 30000, shape), rng.integers(0, 2, shape)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}


def _export(network: Any, path: Path) -> None:
    import torch

    example = (torch.randn(1, 3, 224, 224),)
    torch.onnx.export(network.eval(), example, path, input_names=["x"], verbose=False)


def _resnet(repository: str, depths: tuple[int, ...], bottleneck: bool) -> Callable[[Path], None]:
    def make(path: Path) -> None:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        from benchmarks.networks import ResNet

        network = ResNet(depths, bottleneck)
        network.load_state_dict(load_file(hf_hub_download(repository, "model.safetensors")))
        _export(network, path)

    return make


def _mobilenet(path: Path) -> None:
    from benchmarks.networks import mobilenet_v2

    _export(mobilenet_v2(), path)


def _minilm(file: str) -> Case:
    def make(path: Path) -> None:
        from huggingface_hub import hf_hub_download

        path.write_bytes(Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", file)).read_bytes())

    names = ("input_ids", "attention_mask", "token_type_ids")
    return Case(make, dict.fromkeys(names, (1, 128)))


def _synthetic(write: Callable[..., None], shape: tuple[int, ...], *arguments: Any) -> Case:
    def make(path: Path) -> None:
        write(network := synthetic.Network(), *arguments)
        network.save(path, shape)

    return Case(make, {"x": shape})


def _shared(name: str, shapes: Shapes, tolerance: float = 1e-4, values: Feed | None = None) -> Case:
    def make(path: Path) -> None:
        path.symlink_to(SHARED / f"{name}.onnx")

    return Case(make, shapes, tolerance, values or {})


_IMAGE = {"x": (1, 3, 224, 224)}
_HALF_PICTURE = np.random.default_rng(0).standard_normal((1, 3, 32, 32)).astype(np.float16)
_REAL = {
    "basic_pitch": ({"serving_default_input_2:0": (1, 43844, 1)}, 5e-3),
    "dtln": ({"input_2": (1, 1, 257), "input_3": (1, 2, 128, 2)},),
    "kws_int8_qdq": ({"serving_default_input:0": (1, 1960)}, 6e-2),
    "kws_int8_qoperator": ({"serving_default_input:0": (1, 1960)}, 6e-2),
    "mnist_conv": ({"Input3": (1, 1, 28, 28)},),
    "mnist_mlp_sparse80": ({"input": (1, 1, 28, 28)},),
    "resnet8_fp16": ({"x": (1, 3, 32, 32)}, 2e-2, {"x": _HALF_PICTURE}),
    "silero_vad": ({"input": (1, 576), "state": (2, 1, 128)}, 1e-4, {"sr": np.array(16000)}),
    "super_resolution": ({"input": (1, 1, 224, 224)},),
    "ultraface": ({"input": (1, 3, 240, 320)},),
    "vww_mobilenet": ({"actual_input_1": (1, 3, 96, 96)},),
}
SUITES = {
    "dense": {
        "resnet18": Case(_resnet("timm/resnet18.a1_in1k", (2, 2, 2, 2), False), _IMAGE),
        "resnet50": Case(_resnet("timm/resnet50.a1_in1k", (3, 4, 6, 3), True), _IMAGE),
        "mobilenet_v2": Case(_mobilenet, _IMAGE),
        "minilm": _minilm("onnx/model.onnx"),
        "mlp": _synthetic(synthetic.mlp, (1, 16)),
        "small_conv": _synthetic(synthetic.small_conv, (4, 2, 5, 5)),
    },
    "pruned": {
        "pruned_1x1_nchw": _synthetic(synthetic.pruned_layer, (1, 64, 32, 32), 1, 8, False),
        "pruned_1x1_nhwc": _synthetic(synthetic.pruned_layer, (1, 32, 32, 64), 1, 8, True),
        "pruned_3x3_nchw": _synthetic(synthetic.pruned_layer, (1, 64, 32, 32), 3, 16, False),
        "pruned_3x3_nhwc": _synthetic(synthetic.pruned_layer, (1, 32, 32, 64), 3, 16, True),
        "resnet56_blocks": _synthetic(synthetic.pruned_resnet56, (1, 3, 32, 32), 4),
        "resnet56_unstructured": _synthetic(synthetic.pruned_resnet56, (1, 3, 32, 32), 1),
    },
    "varied": {
        "cnn3d": _synthetic(synthetic.cnn3d, (1, 3, 16, 32, 32)),
        "cifar_batch64": _synthetic(synthetic.cifar, (64, 3, 32, 32)),
        "vgg16": _synthetic(synthetic.vgg, (1, 3, 224, 224)),
        "to_nhwc": _synthetic(synthetic.channels_last, (1, 64, 56, 56)),
        "generator": _synthetic(synthetic.generator, (1, 100, 1, 1)),
        "lstm": _synthetic(synthetic.lstm, (64, 1, 128)),
    },
    "real": {name: _shared(name, *row) for name, row in _REAL.items() if SHARED.is_dir()},
    "exports": {
        f"{name}_{exporter}": Case(partial(exports.write, export, exporter), export.shapes)
        for name, export in exports.EXPORTS.items()
        for exporter in exports.EXPORTERS
    }
    | {"minilm_dynamic": _minilm("onnx/model_quantized.onnx")},
}
CASES = {name: case for suite in SUITES.values() for name, case in suite.items()}


def model_path(name: str) -> Path:
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        CASES[name].make(path)
    return path
