"""Small ONNX models, and ONNX Runtime as their oracle."""

import gzip

import numpy as np
import onnx
import onnxruntime
from onnx import compose, helper, numpy_helper

from netkiln.ir.types import is_float
from netkiln.verification.tolerances import compare

node = helper.make_node


def make_model(nodes, inputs, outputs=("y",), weights=None, opset=20, functions=()):
    """`inputs` maps names to arrays, to shapes of float32, or to `(dtype, shape)`."""
    declared = []
    for name, spec in inputs.items():
        if isinstance(spec, np.ndarray | np.generic):
            spec = (spec.dtype, spec.shape)
        typed = len(spec) == 2 and isinstance(spec[1], tuple | list)
        dtype, shape = spec if typed else (np.float32, spec)
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        declared.append(helper.make_tensor_value_info(name, code, shape))
    stored = [numpy_helper.from_array(np.asarray(v), name) for name, v in (weights or {}).items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(nodes, "test", declared, results, stored)
    opsets = {"": opset} | {n.domain: 1 for n in nodes if n.domain}
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10, functions=functions)


def one_operator(op_type, x, *constants, opset=20, outputs=("y",), **attributes):
    """A model of one node whose input is "x". A constant of None is an input left out."""
    weights = {f"c{i}": value for i, value in enumerate(constants) if value is not None}
    names = [f"c{i}" if value is not None else "" for i, value in enumerate(constants)]
    nodes = [node(op_type, ["x", *names], outputs, **attributes)]
    return make_model(nodes, {"x": x}, outputs, weights, opset)


def side_by_side(models):
    """One model, which costs one compiler run. The names of model `i` start with "i/"."""
    whole, *others = (compose.add_prefix(model, f"{i}/") for i, model in enumerate(models))
    for other in others:
        whole.graph.MergeFrom(other.graph)
    return whole


def run_onnxruntime(model, feed, exact_bytes=False):
    """The outputs by name, from a path or a `ModelProto`, with no graph optimisation.

    Without VNNI, its products of uint8 by int8 saturate. `exact_bytes` turns on the optimisations,
    one of which avoids that.
    """
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    level = levels.ORT_ENABLE_EXTENDED if exact_bytes else levels.ORT_DISABLE_ALL
    options.graph_optimization_level = level
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def unpacked(path, folder):
    """A shared model's file. One that is stored gzipped is written into `folder`."""
    if path.exists():
        return path
    made = folder / path.name
    made.write_bytes(gzip.decompress(path.with_name(f"{path.name}.gz").read_bytes()))
    return made


def normal(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), np.float32)


def assert_close(actual, expected, tolerance=1e-4):
    """The numerical contract, for arrays or for mappings from names to arrays."""
    for name, got, want in _pairs(actual, expected):
        distance = compare(got, want, tolerance)
        assert distance.ok, f"{name} {distance.detail}"


def assert_close_to_largest(actual, expected, share):
    """Within a share of the largest value, which suits a rounding tie or lowered precision."""
    for name, got, want in _pairs(actual, expected):
        largest = np.abs(want[np.isfinite(want)].astype(np.float64)).max(initial=0)
        distance = compare(got, want, 0, share * largest * is_float(want.dtype))
        assert distance.ok, f"{name} {distance.detail}"


def _pairs(actual, expected):
    if not isinstance(expected, dict):
        actual, expected = {"it": actual}, {"it": expected}
    assert list(actual) == list(expected)
    return [(name, np.asarray(actual[name]), np.asarray(expected[name])) for name in expected]
