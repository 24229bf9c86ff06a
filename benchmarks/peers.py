"""The rival engines, each opened on an ONNX file in float32 with its sizes pinned."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx

from benchmarks.models import FOLDER, Feed

Call = Callable[[], Sequence[np.ndarray]]

_PNNX_TYPES = {"float32": "f32", "float16": "f16", "int64": "i64"}


class CannotRun(Exception):
    pass


def hold_to(isa: str) -> list[str]:
    """Limits the peers that allow it to `isa`, and names them. Call it before opening any."""
    limits = {"avx2": "AVX2", "avx512": "AVX512_CORE"}
    if isa not in limits:
        return []
    os.environ["ONEDNN_MAX_CPU_ISA"] = limits[isa]
    return ["openvino"]


def open_onnxruntime(path: Path, feed: Feed, threads: int, exact_bytes: bool = False) -> Call:
    """Without VNNI its int8 products saturate, unless it takes the slower path of `exact_bytes`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 3
    graph = onnx.load(path, load_external_data=False).graph
    # That path makes the weights unsigned, for which signed activations have no kernel.
    signed = {x.name for x in graph.initializer if x.data_type == onnx.TensorProto.INT8}
    if any(x.op_type.startswith("QLinear") and x.input[2] in signed for x in graph.node):
        exact_bytes = False
    options.add_session_config_entry("session.x64quantprecision", str(int(exact_bytes)))
    for declared in graph.input:
        shape = feed[declared.name].shape if declared.name in feed else ()
        for dim, value in zip(declared.type.tensor_type.shape.dim, shape, strict=False):
            if dim.dim_param:
                options.add_free_dimension_override_by_name(dim.dim_param, value)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda: session.run(names, feed)


def open_openvino(path: Path, feed: Feed, threads: int, exact_bytes: bool = False) -> Call:
    """Without VNNI its int8 products saturate. With `exact_bytes` it multiplies them as floats."""
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    } | ({"LP_TRANSFORMS_MODE": False} if exact_bytes else {})
    core = openvino.Core()
    try:
        model = core.read_model(path)
        model.reshape({name: list(x.shape) for name, x in feed.items() if x.shape})
        request = core.compile_model(model, "CPU", settings).create_infer_request()
    except RuntimeError:
        raise CannotRun("does not load") from None
    return lambda: request.infer(feed, share_inputs=True).to_tuple()


def open_ncnn(path: Path, feed: Feed, threads: int) -> Call:
    """Its converter runs once, and so does a trial in a process of its own: either may crash."""
    folder = FOLDER / "ncnn" / path.stem
    verdict = folder / "verdict"
    if not verdict.exists():
        folder.mkdir(parents=True, exist_ok=True)
        verdict.write_text(_convert(path, feed, folder))
    if problem := verdict.read_text():
        raise CannotRun(problem)
    return _ncnn_call(folder, list(feed.values()), threads)


def _convert(path: Path, feed: Feed, folder: Path) -> str:
    """What went wrong, if anything."""
    package = importlib.util.find_spec("pnnx")
    assert package, "install pnnx"
    shapes = ",".join(f"{list(x.shape)}{_PNNX_TYPES[x.dtype.name]}" for x in feed.values())
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(onnx.load(path), f"{scratch}/model.onnx")
        command = [
            Path(package.origin or "").with_name("pnnx"),
            "model.onnx",
            f"inputshape={shapes.replace(' ', '')}",
            "fp16=0",
            f"ncnnparam={folder / 'model.param'}",
            f"ncnnbin={folder / 'model.bin'}",
        ]
        if subprocess.run(command, cwd=scratch, capture_output=True).returncode:
            return "does not convert"
    np.savez(folder / "feed.npz", *feed.values())
    trial = subprocess.run([sys.executable, "-m", __name__, folder], capture_output=True)
    return "does not run" if trial.returncode else ""


def _ncnn_call(folder: Path, arrays: list[np.ndarray], threads: int) -> Call:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = threads, False
    for switch in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{switch}", False)
    if net.load_param(str(folder / "model.param")) or net.load_model(str(folder / "model.bin")):
        raise CannotRun("does not load")
    # Its tensors have no batch axis, and its integers 32 bits.
    arrays = [x.squeeze(x.shape.index(1)) if 1 in x.shape[:-1][:2] else x for x in arrays]
    arrays = [np.atleast_1d(x).astype("i4" if x.dtype.kind == "i" else "f4") for x in arrays]
    inputs = {f"in{i}": ncnn.Mat(x).clone() for i, x in enumerate(arrays)}
    outputs = sorted(name for name in net.output_names() if name.startswith("out"))

    def call() -> list[np.ndarray]:
        with net.create_extractor() as extractor:
            for name, x in inputs.items():
                extractor.input(name, x)
            results = [extractor.extract(name) for name in outputs]
        if any(status for status, _ in results):
            raise CannotRun("does not run")
        return [np.asarray(y) for _, y in results]

    return call


PEERS = {"onnxruntime": open_onnxruntime, "openvino": open_openvino, "ncnn": open_ncnn}

if __name__ == "__main__":
    with np.load(Path(sys.argv[1]) / "feed.npz") as stored:
        _ncnn_call(Path(sys.argv[1]), list(stored.values()), 1)()
