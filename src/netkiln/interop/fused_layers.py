"""The fused kernels that `nn.Transformer`'s layers call in inference, which ONNX does not have."""

from typing import Any

import torch
from torch.nn import functional

#: The kind of mask that has a row for each sample. The others broadcast as they are.
_KEY_PADDING = 1


def unfuse(module: Any) -> None:
    """Have one of Dynamo's graphs call the functions below."""
    plain = {
        torch._native_multi_head_attention: _attention,
        torch._transformer_encoder_layer_fwd: _encoder_layer,
    }
    for node in module.graph.nodes:
        node.target = plain.get(node.target, node.target)
    module.recompile()


def _attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    qkv_weight: Any,
    qkv_bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    projections = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (
        functional.linear(*x).unflatten(-1, (heads, -1)).transpose(1, 2) for x in projections
    )
    scores = q @ k.transpose(2, 3) * (width // heads) ** -0.5
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _KEY_PADDING else mask
        scores = scores.masked_fill(hidden.bool(), -torch.inf)
    weights = scores.softmax(-1)
    y = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return y, (weights.mean(1) if average_weights else weights) if need_weights else None


def _encoder_layer(x: Any, width: int, heads: int, *others: Any) -> Any:
    projections, (use_gelu, norm_first, epsilon) = others[:4], others[4:7]
    norms, up, down = (others[7:9], others[9:11]), others[11:13], others[13:15]
    mask, mask_type = others[15:]

    def attend(y: Any) -> Any:
        arguments: list[Any] = [y, y, y, width, heads, *projections, mask, False, False, mask_type]
        return _attention(*arguments)[0]

    def feed_forward(y: Any) -> Any:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(y, *up)), *down)

    for block, norm in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), *norm, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), *norm, epsilon)
    return x
