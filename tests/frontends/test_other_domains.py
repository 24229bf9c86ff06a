"""The operators that ONNX Runtime's tools and scikit-learn's converter write."""

import numpy as np
import pytest

import netkiln
from tests.frontends.draws import Draw, check_compiled, check_on_the_reference
from tests.onnx_models import node, normal

MICROSOFT, ML = {"domain": "com.microsoft"}, {"domain": "ai.onnx.ml"}


def gelus(d):
    kind = d.rng.choice(["Gelu", "QuickGelu", "FastGelu", "BiasGelu"])
    bias = [d.stored(normal(5))] * (kind in ("FastGelu", "BiasGelu"))
    return d.finish(kind, [d.given("rows", 5), *bias], **MICROSOFT)


def fused_conv(d):
    inputs = [d.given("batch", 3, "height", 5), d.stored(normal(4, 3, 3, 3)), d.stored(normal(4))]
    inputs += [d.given("batch", 4, "height", 5)] * d.rng.randint(0, 1)
    activations = {"Relu": None, "LeakyRelu": [0.3], "Clip": [-1.0, 2.0], "HardSigmoid": [0.3, 0.4]}
    name, parameters = d.rng.choice(list(activations.items()))
    choices = {"activation": [name], "activation_params": [parameters], "pads": [[1] * 4]}
    return d.finish("FusedConv", inputs, **choices, **MICROSOFT)


def fused_gemm(d):
    inputs = d.given("rows", 5), d.stored(normal(5, 5)), d.stored(normal(5))
    name, alpha = d.rng.choice([("Tanh", None), ("LeakyRelu", 0.3), ("Elu", 0.5)])
    choices = {"activation": [name], "activation_alpha": [alpha], "transB": [0, 1]}
    return d.finish("FusedGemm", inputs, **choices, **MICROSOFT)


def fused_matmul(d):
    choices = {name: [0, 1] for name in ("transA", "transB", "transBatchA", "transBatchB")}
    inputs = [d.given(*["size"] * 4) for _ in range(2)]
    return d.finish("FusedMatMul", inputs, alpha=[0.5], **choices, **MICROSOFT)


def skip_norm(d):
    simplified = d.rng.choice(["", "Simplified"])
    inputs = [d.given("batch", "tokens", 6), d.given("batch", "tokens", 6), d.given(6)]
    inputs += [d.maybe(lambda: d.given(6)) for _ in range(1 if simplified else 2)]
    return d.finish(f"Skip{simplified}LayerNormalization", inputs, ["y", "", "", "s"], **MICROSOFT)


def simplified_norm(d):
    return d.finish("SimplifiedLayerNormalization", [d.given("rows", 6), d.given(6)], axis=[-1])


def embed_norm(d):
    def numbers(count):
        return d.integers(0, count, "batch", "tokens", dtype=np.int32)

    segments = d.maybe(lambda: numbers(2))
    tables = [d.stored(normal(9, 6)), d.stored(normal(8, 6)), segments and d.stored(normal(2, 6))]
    inputs = [numbers(9), segments, *tables, d.given(6), d.given(6)]
    inputs += [d.maybe(lambda: numbers(2)), d.maybe(lambda: numbers(8))]
    return d.finish("EmbedLayerNormalization", inputs, "yms", **MICROSOFT)


def cache(d):
    """Whether there is one. It may be empty."""
    d.sizes["past"] = d.rng.choice([0, 0, 1, 3])
    d.sizes["tokens"] = d.rng.choice([1, 2, 5])
    d.sizes["total"] = d.sizes["past"] + d.sizes["tokens"]
    return d.sizes["past"] > 0 or d.rng.random() < 0.5


def key_mask(d):
    def flags(shape):
        return np.int32((d.numbers.random(shape) < 0.7) | (np.arange(shape[-1]) == 0))

    return d.rng.choice([
        lambda: "",
        lambda: d.integers(1, d.size("total") + 1, "batch", dtype=np.int32),
        lambda: d.given("batch", "total", make=flags),
        lambda: d.given("batch", "tokens", "total", make=flags),
    ])()  # fmt: skip


def attention(d):
    cached = cache(d)
    inputs = [d.given("batch", "tokens", 5), d.stored(normal(5, 24) / 2), d.stored(normal(24))]
    inputs += [key_mask(d), d.given(2, "batch", 2, "past", 4) if cached else ""]
    inputs.append("" if cached else d.maybe(lambda: d.given(1, 2, "tokens", "total")))
    choices = {"num_heads": [2], "unidirectional": [0, 1], "scale": [None, 0.3]}
    return d.finish("Attention", inputs, "yp"[: 1 + cached], **choices, **MICROSOFT)


def multi_head(d):
    cached = cache(d)
    inputs = [d.given("batch", "tokens", 8) for _ in range(3)]
    inputs += [d.maybe(lambda: d.given(24)), key_mask(d)]
    inputs.append(d.maybe(lambda: d.given("batch", 1, "tokens", "total")))
    inputs += [d.given("batch", 2, "past", 4) for _ in range(2 * cached)]
    choices = {"num_heads": [2], "unidirectional": [0, 1]}
    return d.finish("MultiHeadAttention", inputs, "ykv"[: 1 + 2 * cached], **choices, **MICROSOFT)


def rotary(d):
    shape = d.rng.choice([("batch", "tokens", 16), ("batch", 2, "tokens", 8)])
    places = d.maybe(lambda: d.integers(0, 9, "batch", "tokens")) or d.integers(0, 3, 1)
    width = d.rng.choice([4, 8])
    tables = [d.stored(normal(12, width // 2, seed=seed)) for seed in (0, 1)]
    partly = {"rotary_embedding_dim": [4], "num_heads": [2]} if width == 4 else {}
    inputs = [d.given(*shape), places, *tables]
    return d.finish("RotaryEmbedding", inputs, interleaved=[0, 1], **partly, **MICROSOFT)


def group_query(d):
    cache(d)
    past, tokens, total = (d.sizes[name] for name in ("past", "tokens", "total"))
    d.sizes["batch"] = 1 if past and tokens > 1 else 3
    d.sizes["held"] = d.rng.choice([past, total + 2])
    widths = d.rng.choice([[128], [64, 32, 32]])
    inputs = [*(d.given("batch", "tokens", n) for n in widths), "", ""][:3]
    inputs += [d.given("batch", 2, "held", 16) for _ in range(2)]
    shorter = np.arange(d.sizes["batch"]) % 2 * (past > 1)
    inputs.append(d.given("batch", make=lambda _: np.int32(total - 1 - shorter)))
    inputs.append(d.given(make=lambda _: np.array(total, np.int32)))
    rotates = d.rng.randint(0, 1)
    inputs += [d.stored(normal(12, 8, seed=seed)) for seed in range(2 * rotates)]
    choices = {"num_heads": [4], "kv_num_heads": [2], "do_rotary": [rotates], "softcap": [0.0, 2.0]}
    choices |= {"rotary_interleaved": [0, 1], "local_window_size": [-1, 2]}
    return d.finish("GroupQueryAttention", inputs, "ykv", **choices, **MICROSOFT)


def packed(d, *shape):
    return d.stored(d.numbers.integers(0, 256, shape, np.uint8))


def quantized_attention(d):
    cached = cache(d)
    inputs = [d.integers(0, 256, "batch", "tokens", 5, dtype=np.uint8), packed(d, 5, 24)]
    inputs += [d.stored(normal(24)), *(d.stored(np.float32(scale)) for scale in (0.01, 0.005))]
    inputs += [key_mask(d), d.integers(99, 150, dtype=np.uint8), d.stored(np.uint8(120))]
    inputs += [d.given(2, "batch", 2, "past", 4) for _ in range(cached)]
    choices = {"num_heads": [2], "unidirectional": [0, 1]}
    return d.finish("QAttention", inputs, "yp"[: 1 + cached], **choices, **MICROSOFT)


def quantized_embed_norm(d):
    ids, segments, mask = (d.integers(0, n, "batch", "tokens", dtype=np.int32) for n in (9, 2, 2))
    inputs = [
        ids,
        segments,
        *(packed(d, n, 6) for n in (9, 8, 2)),
        packed(d, 6),
        packed(d, 6),
        mask,
    ]
    inputs += (d.stored(np.float32(d.rng.random())) for _ in range(5))
    inputs += (d.stored(np.uint8(d.rng.randrange(256))) for _ in range(5))
    return d.finish("QEmbedLayerNormalization", inputs, "ym", **MICROSOFT)


def matmul_n_bits(d):
    bits, depth = d.rng.choice([4, 8]), d.rng.choice([40, 48])
    inputs = [d.given("rows", depth), packed(d, 5, 3, 2 * bits), d.stored(normal(5, 3))]
    inputs += [d.maybe(lambda: packed(d, 5, -(-3 * bits // 8))), "", d.maybe(lambda: d.given(5))]
    choices = {"K": [depth], "N": [5], "bits": [bits], "block_size": [16]}
    return d.finish("MatMulNBits", inputs, **choices, **MICROSOFT)


def gather_blocks(d):
    bits = d.rng.choice([4, 8])
    inputs = [packed(d, 7, 8 * bits), d.integers(-7, 7, "rows", 2), d.stored(normal(7, 4))]
    inputs.append(d.maybe(lambda: packed(d, 7, bits // 2)))
    return d.finish("GatherBlockQuantized", inputs, bits=[bits], block_size=[16], **MICROSOFT)


def scaler(d):
    count = d.rng.choice([1, 3])
    choices = {"offset": [normal(count).tolist()], "scale": [normal(count, seed=1).tolist()]}
    return d.finish("Scaler", [d.given("rows", 3)], **choices, **ML)


def normalizer(d):
    return d.finish("Normalizer", [d.given("rows", 3)], norm=["MAX", "L1", "L2"], **ML)


def extractor(d):
    table = d.given(*d.rng.choice([(5,), ("rows", 5)]))
    return d.finish("ArrayFeatureExtractor", [table, d.integers(0, 5, "picks", 1)], **ML)


FAMILIES = [
    *(gelus, fused_conv, fused_gemm, fused_matmul, skip_norm, simplified_norm, embed_norm),
    *(attention, multi_head, rotary, group_query, matmul_n_bits, gather_blocks),
    *(quantized_attention, quantized_embed_norm, scaler, normalizer, extractor),
]


@pytest.mark.parametrize("family", FAMILIES)
def test_one_graph_serves_the_open_sizes(family):
    check_on_the_reference(family)


def test_compiled_attention():
    check_compiled([attention, group_query])


def test_a_variant_that_is_not_supported_is_named():
    model = Draw(attention, 0).model
    model.graph.node[0].attribute.extend(node("", [], [], do_rotary=1).attribute)
    with pytest.raises(netkiln.Error, match="Attention: 'do_rotary' is not supported"):
        netkiln.read(model)
