"""What ONNX Runtime's optimisers fuse, taken apart again. Its attention has a file of its own."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from netkiln.frontends.layers import activations, arithmetic, norms
from netkiln.frontends.onnx.operators import products
from netkiln.frontends.onnx.operators.int8 import MICROSOFT, dequantize_linear
from netkiln.frontends.onnx.operators.norms import layer_normalization, rms_normalization
from netkiln.frontends.onnx.registry import OPERATORS, operator, standard
from netkiln.ir import Node
from netkiln.ir.errors import ModelError, UnsupportedError
from netkiln.ir.types import INT32
from netkiln.ops import Gather, Iota, build
from netkiln.ops.composites import deviation, mean_square

operator("Gelu", domains=MICROSOFT)(activations.gelu)
operator("SimplifiedLayerNormalization")(rms_normalization)


def _sum(*terms: Node | None) -> Node:
    return reduce(build.add, filter(None, terms))


@operator("BiasGelu", domains=MICROSOFT)
def bias_gelu(x: Node, bias: Node) -> Node:
    return activations.gelu(build.add(x, bias))


@operator("FastGelu", domains=MICROSOFT)
def fast_gelu(x: Node, bias: Node | None = None) -> Node:
    return activations.gelu_tanh(_sum(x, bias))


@operator("QuickGelu", domains=MICROSOFT)
def quick_gelu(x: Node, *, alpha: float = 1.702) -> Node:
    return activations.swish(x, alpha)


def _activated(x: Node, name: str, parameters: dict[str, float], opset: int) -> Node:
    if name and ("", name) not in OPERATORS:
        raise UnsupportedError(f"the activation {name!r} is not supported")
    return standard(name, [x], parameters, opset) if name else x


@operator("FusedConv", domains=MICROSOFT)
def fused_conv(
    x: Node,
    w: Node,
    bias: Node | None = None,
    residual: Node | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    opset: int,
    **attributes: Any,
) -> Node:
    y = _sum(standard("Conv", [x, w, bias], attributes, opset), residual)
    names = ("min", "max") if activation == "Clip" else ("alpha", "beta")
    return _activated(y, activation, dict(zip(names, activation_params, strict=False)), opset)


@operator("FusedGemm", domains=MICROSOFT)
def fused_gemm(*operands: Node, activation: str = "", opset: int, **attributes: Any) -> Node:
    own = [name for name in attributes if name.startswith("activation_")]
    parameters = {name.removeprefix("activation_"): attributes.pop(name) for name in own}
    return _activated(standard("Gemm", operands, attributes, opset), activation, parameters, opset)


@operator("FusedMatMul", "TransposeMatMul", domains=MICROSOFT)
def fused_matmul(
    a: Node,
    b: Node,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Node:
    def operand(x: Node, rows_first: int, transposed: int) -> Node:
        x = build.move_axis(x, 0, -2) if rows_first else x
        return build.move_axis(x, -1, -2) if transposed and x.rank > 1 else x

    y = products.matmul(operand(a, transBatchA, transA), operand(b, transBatchB, transB))
    return arithmetic.scaled(y, alpha)


@operator("SkipLayerNormalization", domains=MICROSOFT)
def skip_layer_normalization(
    x: Node,
    skip: Node,
    gain: Node,
    shift: Node | None = None,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Node]:
    total = _sum(x, bias, skip)
    return [*layer_normalization(total, gain, shift, epsilon=epsilon), total]


@operator("SkipSimplifiedLayerNormalization", domains=MICROSOFT)
def skip_rms_normalization(
    x: Node, skip: Node, gain: Node, bias: Node | None = None, *, epsilon: float = 1e-12
) -> list[Node]:
    total = _sum(x, bias, skip)
    stash = arithmetic.widened(total).dtype
    factor = build.div(1, deviation(mean_square(total, [-1]), epsilon, stash))
    mean = build.broadcast(build.like(0, factor), factor.shape)
    return [build.mul(norms.rms_normalize(total, [-1], epsilon), gain), mean, factor, total]


@operator("EmbedLayerNormalization", domains=MICROSOFT)
def embed_layer_normalization(
    ids: Node,
    segment_ids: Node | None = None,
    words: Node | None = None,
    places: Node | None = None,
    segments: Node | None = None,
    gain: Node | None = None,
    shift: Node | None = None,
    mask: Node | None = None,
    place_ids: Node | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Node]:
    """The second result is how many tokens of each sequence the mask keeps."""
    if not (words and places and gain and ids.rank == 2):
        raise ModelError("it takes a matrix of tokens, their tables and a gain")
    tables = [(words, ids), (places, place_ids or Iota(ids.shape[1])()), (segments, segment_ids)]
    total = _sum(*(Gather(0)(table, index) for table, index in tables if table and index))
    kept = build.apply("eq", mask, 1) if mask else build.broadcast(build.constant(False), ids.shape)
    lengths = build.reshape(build.reduce("add", build.cast(kept, INT32), [1]), ids.shape[:1])
    return [layer_normalization(total, gain, shift, epsilon=epsilon)[0], lengths, total]


@operator("QEmbedLayerNormalization", domains=MICROSOFT, any_values=True)
def quantized_embed_layer_normalization(*operands: Any, epsilon: float = 1e-12) -> list[Node]:
    """The three tables, the gain and the shift are bytes. Scales and zero points come last."""
    ids, segment_ids, *levels, mask = operands[:8]
    stored = zip(levels, operands[8:13], operands[13:], strict=True)
    real = [x and dequantize_linear(x, scale, zero_point) for x, scale, zero_point in stored]
    given = [ids, segment_ids, *real, mask]
    return embed_layer_normalization(*given, epsilon=epsilon)[:2]
