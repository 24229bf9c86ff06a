"""Models of one operator each, on a 64 x 56 x 56 image or a 256 x 1,000 matrix.

Operators that only make constants or shapes, draw random numbers, or hold other operators have no
case, nor have those that ONNX Runtime cannot run.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_RNG = np.random.default_rng(0)


@dataclass(frozen=True)
class Fed:
    """An operand that is an input of the model. Any other is a constant, or None if left out."""

    value: np.ndarray


class Case:
    def __init__(
        self, kind: str, *operands: Any, outputs: int = 1, opset: int = 21, **attributes: Any
    ) -> None:
        self.kind, self.opset, self.attributes = kind, opset, attributes
        self.names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
        given = {name: x for name, x in zip(self.names, operands, strict=True) if name}
        self.feed = {name: x.value for name, x in given.items() if isinstance(x, Fed)}
        self.constants = {name: x for name, x in given.items() if name not in self.feed}
        self.outputs = [f"y{i}" for i in range(outputs)]

    def model(self) -> onnx.ModelProto:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feed.items()
        ]
        graph = helper.make_graph(
            [helper.make_node(self.kind, self.names, self.outputs, **self.attributes)],
            self.kind,
            inputs,
            [helper.make_empty_tensor_value_info(name) for name in self.outputs],
            [numpy_helper.from_array(np.asarray(x), name) for name, x in self.constants.items()],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _normal(*shape: int) -> np.ndarray:
    return _RNG.standard_normal(shape, np.float32)


def _uniform(low: float, high: float, *shape: int) -> np.ndarray:
    return _RNG.uniform(low, high, shape).astype(np.float32)


def _integers(high: int, *shape: int, dtype: Any = np.int64) -> np.ndarray:
    return _RNG.integers(0, high, shape).astype(dtype)


def _boxes(count: int, side: float) -> np.ndarray:
    corners = _uniform(0, 0.75 * side, count, 2)
    return np.hstack([corners, corners + _uniform(0.05 * side, 0.25 * side, count, 2)])


_SHAPE, _IMAGE_SHAPE = (256, 1000), (1, 64, 56, 56)
IMAGE, MATRIX, OTHER = Fed(_normal(*_IMAGE_SHAPE)), Fed(_normal(*_SHAPE)), Fed(_normal(*_SHAPE))
POSITIVE, FRACTIONS = Fed(_uniform(1, 4, *_SHAPE)), Fed(_uniform(-0.99, 0.99, *_SHAPE))
NEAR_ONE, DOUBLES = Fed(_uniform(0.95, 1.05, *_SHAPE)), Fed(np.float64(MATRIX.value))
FLAGS = [Fed(_integers(2, *_SHAPE, dtype=bool)) for _ in range(2)]
WORDS = [Fed(1 + _integers(n, *_SHAPE, dtype=np.int32)) for n in (1 << 20, 30)]
BYTES, BYTE_IMAGE = (Fed(_integers(256, *x, dtype=np.uint8)) for x in (_SHAPE, _IMAGE_SHAPE))
STEPS = Fed(_normal(256, 1, 1000))
_CHANNELS, _COLUMNS = _uniform(0.5, 2, 64), _normal(1000)
_PADDED = {"kernel_shape": [3, 3], "pads": [1] * 4}
_HALVING = {"kernel_shape": [2, 2], "strides": [2, 2]}
_BORDER, _SCALE, _ZERO = [0, 0, 1, 1] * 2, np.float32(0.05), np.uint8(128)
_LEVELS = (_SCALE, _ZERO)


def _resize(factor: float, **attributes: Any) -> Case:
    return Case("Resize", IMAGE, None, np.float32([1, 1, factor, factor]), **attributes)


def _suppression(classes: int, most: int, least_score: float) -> Case:
    boxes, scores = Fed(_boxes(1000, 1)[None]), Fed(_uniform(0, 1, 1, classes, 1000))
    return Case("NonMaxSuppression", boxes, scores, [most], *np.float32([[0.5], [least_score]]))


def _recurrent(kind: str, gates: int) -> Case:
    weights = (_normal(1, gates * 64, depth) / 30 for depth in (1000, 64))
    return Case(kind, STEPS, *weights, hidden_size=64)


#: The operators that have been tuned to be level with ONNX Runtime or ahead of it.
TUNED = {
    "MaxPool padded": Case("MaxPool", IMAGE, **_PADDED),
    "MaxPool padded stride 2": Case("MaxPool", IMAGE, **_PADDED, strides=[2, 2]),
    "AveragePool padded": Case("AveragePool", IMAGE, **_PADDED),
    "AveragePool padded stride 2": Case("AveragePool", IMAGE, **_PADDED, strides=[2, 2]),
    "MaxPool padded 5x5": Case("MaxPool", IMAGE, kernel_shape=[5, 5], pads=[2] * 4),
    "AveragePool padded 7x7": Case(
        "AveragePool", IMAGE, kernel_shape=[7, 7], pads=[3] * 4, count_include_pad=1
    ),
    "AveragePool padded stride 3": Case("AveragePool", IMAGE, **_PADDED, strides=[3, 3]),
    "MaxPool padded stride 4": Case("MaxPool", IMAGE, **_PADDED, strides=[4, 4]),
    "Pad reflect by 4": Case("Pad", IMAGE, [0, 0, 4, 4] * 2, mode="reflect"),
    "Pad reflect matrix": Case("Pad", MATRIX, [2] * 4, mode="reflect"),
    "Pad reflect": Case("Pad", IMAGE, _BORDER, mode="reflect"),
    "Resize nearest": _resize(2),
    "Resize nearest by 1.5": _resize(1.5),
    "Resize nearest down": _resize(0.5),
    "Resize nearest floor": _resize(
        2, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    ),
    "Resize linear by 1.5": _resize(
        1.5, mode="linear", coordinate_transformation_mode="align_corners"
    ),
    "Resize linear antialias": _resize(0.5, mode="linear", antialias=1),
    "Resize linear": _resize(2, mode="linear"),
    "Resize linear down": _resize(0.5, mode="linear"),
    "Resize cubic": _resize(2, mode="cubic"),
    "InstanceNormalization": Case("InstanceNormalization", IMAGE, _CHANNELS, _CHANNELS),
    "DepthToSpace": Case("DepthToSpace", IMAGE, blocksize=2),
    "DepthToSpace CRD": Case("DepthToSpace", IMAGE, blocksize=4, mode="CRD"),
    "Softmax channels": Case("Softmax", IMAGE, axis=1),
    "LogSoftmax": Case("LogSoftmax", MATRIX),
    "LogSoftmax lines": Case("LogSoftmax", IMAGE),
    "LogSoftmax columns": Case("LogSoftmax", MATRIX, axis=0),
    "LogSoftmax channels": Case("LogSoftmax", IMAGE, axis=1),
    "ArgMax rows": Case("ArgMax", MATRIX, axis=1),
    "ArgMax lines": Case("ArgMax", IMAGE, axis=3),
    "ArgMax last of ties": Case("ArgMax", MATRIX, axis=1, select_last_index=1),
    "ArgMax columns": Case("ArgMax", MATRIX, axis=0),
    "ArgMax channels": Case("ArgMax", IMAGE, axis=1),
    "CumSum rows": Case("CumSum", MATRIX, 1),
    "CumSum columns": Case("CumSum", MATRIX, 0),
    "CumSum channels": Case("CumSum", IMAGE, 1),
    "CumSum reversed": Case("CumSum", MATRIX, 0, exclusive=1, reverse=1),
    "ReduceSum lines": Case("ReduceSum", IMAGE, [2]),
    "ReduceSum columns": Case("ReduceSum", MATRIX, [0]),
    "ReduceSum channels": Case("ReduceSum", IMAGE, [1]),
    "MatMul float64": Case("MatMul", DOUBLES, np.float64(_normal(1000, 256))),
    "MatMul float64 of inputs": Case("MatMul", DOUBLES, Fed(np.float64(_normal(1000, 256)))),
    "MatMul float64 by a vector": Case("MatMul", DOUBLES, np.float64(_COLUMNS)),
    "MatMul float64 of a vector": Case("MatMul", Fed(DOUBLES.value[:1, :256]), DOUBLES.value),
    "Gemm float64": Case("Gemm", DOUBLES, DOUBLES, transB=1),
    "NonMaxSuppression": _suppression(256, 100, 0.5),
    "NonMaxSuppression few": _suppression(256, 10, 0.95),
    "NonMaxSuppression one class": _suppression(1, 1000, 0),
}

_ON_ANY_FLOAT = """Abs Asinh Atan Ceil Celu Cos Cosh Dropout Elu Erf Exp Flatten Floor Gelu
    HardSigmoid HardSwish Hardmax Identity IsInf IsNaN LeakyRelu LpNormalization Mish Neg Relu Round
    Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Tan Tanh ThresholdedRelu Transpose
    Trilu"""
_ON_TWO = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Sub Sum"
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_PICKS = Fed(_RNG.permuted(np.tile(np.arange(1000), (256, 1)), axis=1))
_ROWS = Fed(_RNG.permutation(256))
_REGIONS = _boxes(32, 56)

OTHERS = {
    **{kind: Case(kind, MATRIX) for kind in _ON_ANY_FLOAT.split()},
    **{kind: Case(kind, POSITIVE) for kind in ("Acosh", "Log", "Reciprocal", "Sqrt")},
    **{kind: Case(kind, FRACTIONS) for kind in ("Acos", "Asin", "Atanh")},
    **{kind: Case(kind, MATRIX, OTHER) for kind in _ON_TWO.split()},
    **{kind: Case(kind, *FLAGS) for kind in ("And", "Or", "Xor")},
    **{kind: Case(kind, *WORDS) for kind in ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Mod")},
    **{f"Reduce{how}": Case(f"Reduce{how}", NEAR_ONE, [1]) for how in _REDUCTIONS.split()},
    **{f"Global{how}Pool": Case(f"Global{how}Pool", IMAGE) for how in ("Average", "Lp", "Max")},
    "AffineGrid": Case("AffineGrid", Fed(_normal(32, 2, 3)), [32, 1, 56, 56]),
    **{f"Reduce{x} columns": Case(f"Reduce{x}", MATRIX, [0]) for x in ("Max", "Mean")},
    **{f"Reduce{x} of all": Case(f"Reduce{x}", NEAR_ONE) for x in ("Max", "Mean", "Sum")},
    "ArgMin": Case("ArgMin", MATRIX, axis=1),
    "Attention": Case("Attention", IMAGE, IMAGE, IMAGE, opset=23),
    "AveragePool": Case("AveragePool", IMAGE, **_HALVING),
    "BatchNormalization": Case("BatchNormalization", IMAGE, *[_CHANNELS] * 4),
    "BitShift": Case("BitShift", *(Fed(np.uint32(x.value)) for x in WORDS), direction="LEFT"),
    "BitwiseNot": Case("BitwiseNot", WORDS[0]),
    "Cast to float16": Case("Cast", MATRIX, to=TensorProto.FLOAT16),
    "Cast from float16": Case("Cast", Fed(np.float16(MATRIX.value)), to=TensorProto.FLOAT),
    "Cast to int32": Case("Cast", MATRIX, to=TensorProto.INT32),
    "Cast to int64": Case("Cast", MATRIX, to=TensorProto.INT64),
    "CenterCropPad": Case("CenterCropPad", IMAGE, [48, 64], axes=[2, 3]),
    "Clip": Case("Clip", MATRIX, *np.float32([-1, 1])),
    "Col2Im": Case("Col2Im", Fed(IMAGE.value.reshape(1, 64, -1)), [57, 57], [2, 2]),
    "Compress": Case("Compress", MATRIX, Fed(FLAGS[0].value[0]), axis=1),
    "Concat": Case("Concat", MATRIX, OTHER, axis=1),
    "Conv": Case("Conv", IMAGE, _normal(64, 64, 3, 3), **_PADDED),
    "Conv 1x1": Case("Conv", IMAGE, _normal(64, 64, 1, 1)),
    "Conv depthwise": Case("Conv", IMAGE, _normal(64, 1, 3, 3), **_PADDED, group=64),
    "ConvInteger": Case("ConvInteger", BYTE_IMAGE, _integers(64, 64, 64, 3, 3, dtype=np.uint8)),
    "ConvTranspose": Case("ConvTranspose", IMAGE, _normal(64, 64, 2, 2), **_HALVING),
    "ConvTranspose 4x4": Case(
        "ConvTranspose", IMAGE, _normal(64, 64, 4, 4), strides=[2, 2], pads=[1] * 4
    ),
    "DFT": Case("DFT", Fed(MATRIX.value.reshape(250, 1024, 1))),
    "DeformConv": Case(
        "DeformConv", IMAGE, _normal(64, 64, 3, 3), Fed(_normal(1, 18, 56, 56)), **_PADDED
    ),
    "DequantizeLinear": Case("DequantizeLinear", BYTES, *_LEVELS),
    "Det": Case("Det", Fed(IMAGE.value[0] / 50 + np.eye(56, dtype=np.float32))),
    "DynamicQuantizeLinear": Case("DynamicQuantizeLinear", MATRIX, outputs=3),
    "Einsum": Case("Einsum", MATRIX, OTHER, equation="ik,jk->ij"),
    "Expand": Case("Expand", Fed(_COLUMNS), _SHAPE),
    "GRU": _recurrent("GRU", 3),
    "Gather rows": Case("Gather", MATRIX, _ROWS),
    "Gather columns": Case("Gather", MATRIX, Fed(_PICKS.value[0]), axis=1),
    "GatherElements": Case("GatherElements", MATRIX, _PICKS, axis=1),
    "GatherND": Case("GatherND", MATRIX, Fed(_ROWS.value[:, None])),
    "Gemm": Case("Gemm", MATRIX, _normal(256, 1000), _normal(256), transB=1),
    "GridSample": Case("GridSample", IMAGE, Fed(_uniform(-1, 1, 1, 56, 56, 2))),
    "GroupNormalization": Case("GroupNormalization", IMAGE, _CHANNELS, _CHANNELS, num_groups=8),
    "LRN": Case("LRN", IMAGE, size=5),
    "LSTM": _recurrent("LSTM", 4),
    "LayerNormalization": Case("LayerNormalization", MATRIX, _COLUMNS, _COLUMNS),
    "LpPool": Case("LpPool", IMAGE, **_HALVING),
    "MatMul": Case("MatMul", MATRIX, _normal(1000, 256)),
    "MatMul by a vector": Case("MatMul", MATRIX, _COLUMNS),
    "MatMulInteger": Case("MatMulInteger", BYTES, _integers(64, 1000, 256, dtype=np.int8)),
    "MaxPool": Case("MaxPool", IMAGE, **_HALVING),
    "MaxPool with indices": Case("MaxPool", IMAGE, **_HALVING, outputs=2),
    "MaxRoiPool": Case(
        "MaxRoiPool", IMAGE, Fed(np.pad(_REGIONS, [(0, 0), (1, 0)])), pooled_shape=[7, 7]
    ),
    "MaxUnpool": Case(
        "MaxUnpool", IMAGE, Fed(4 * np.arange(IMAGE.value.size).reshape(_IMAGE_SHAPE)), **_HALVING
    ),
    "MeanVarianceNormalization": Case("MeanVarianceNormalization", IMAGE),
    "Mod of floats": Case("Mod", MATRIX, POSITIVE, fmod=1),
    "NegativeLogLikelihoodLoss": Case("NegativeLogLikelihoodLoss", MATRIX, _ROWS),
    "NonZero": Case("NonZero", FLAGS[0]),
    "Not": Case("Not", FLAGS[0]),
    "OneHot": Case("OneHot", _ROWS, 1000, np.float32([0, 1])),
    "PRelu": Case("PRelu", IMAGE, _CHANNELS.reshape(64, 1, 1)),
    "Pad": Case("Pad", IMAGE, _BORDER),
    "Pad edge": Case("Pad", IMAGE, _BORDER, mode="edge"),
    "Pow": Case("Pow", POSITIVE, MATRIX),
    "QLinearConv": Case(
        "QLinearConv", BYTE_IMAGE, *_LEVELS, _integers(64, 64, 64, 3, 3, dtype=np.int8),
        np.float32(2**-11), np.int8(0), *_LEVELS,
    ),
    "QLinearMatMul": Case(
        "QLinearMatMul", BYTES, *_LEVELS, _integers(64, 1000, 256, dtype=np.int8),
        np.float32(2**-11), np.int8(0), *_LEVELS,
    ),
    "QuantizeLinear": Case("QuantizeLinear", MATRIX, *_LEVELS),
    "RMSNormalization": Case("RMSNormalization", MATRIX, _COLUMNS, opset=23),
    "RNN": _recurrent("RNN", 1),
    "Reshape": Case("Reshape", MATRIX, [1000, 256]),
    "ReverseSequence": Case("ReverseSequence", MATRIX, Fed(1 + _integers(256, 1000))),
    "RoiAlign": Case(
        "RoiAlign", IMAGE, Fed(_REGIONS), np.zeros(32, np.int64),
        output_height=7, output_width=7, sampling_ratio=2,
    ),
    "RotaryEmbedding": Case("RotaryEmbedding", IMAGE, *_normal(2, 1, 56, 28), opset=23),
    "STFT": Case("STFT", Fed(MATRIX.value.reshape(1, -1, 1)), 256, np.float32(np.hanning(512))),
    "ScatterElements": Case("ScatterElements", MATRIX, _PICKS, OTHER, axis=1),
    "ScatterND": Case("ScatterND", MATRIX, Fed(_ROWS.value[:, None]), OTHER),
    "Slice": Case("Slice", IMAGE, [1, 1], [55, 55], [2, 3], [2, 2]),
    "SoftmaxCrossEntropyLoss": Case("SoftmaxCrossEntropyLoss", MATRIX, _ROWS),
    "SpaceToDepth": Case("SpaceToDepth", IMAGE, blocksize=2),
    "Split": Case("Split", MATRIX, axis=1, num_outputs=2, outputs=2),
    "Swish": Case("Swish", MATRIX, opset=24),
    "TensorScatter": Case(
        "TensorScatter", IMAGE, Fed(_normal(1, 64, 4, 56)), Fed(np.int64([9])), opset=24
    ),
    "CumProd": Case("CumProd", NEAR_ONE, 1, opset=26),
    "BitCast": Case("BitCast", MATRIX, to=TensorProto.INT32, opset=26),
    "Tile": Case("Tile", MATRIX, [1, 2]),
    "TopK": Case("TopK", MATRIX, [5], outputs=2),
    "TopK all": Case("TopK", MATRIX, [1000], outputs=2),
    "Transpose image": Case("Transpose", IMAGE, perm=[0, 2, 3, 1]),
    "Transpose bytes": Case("Transpose", BYTE_IMAGE, perm=[0, 2, 3, 1]),
    "Unique": Case("Unique", Fed(np.float32(BYTES.value))),
    "Where": Case("Where", FLAGS[0], MATRIX, OTHER),
}  # fmt: skip
