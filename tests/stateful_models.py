"""Small models that keep a state, and ONNX Runtime feeding their outputs back as the oracle."""

import numpy as np

from tests.onnx_models import make_model, node, normal, run_onnxruntime

WORDS, HEADS, SHARED_HEADS, FEATURES = 23, 4, 2, 16
CACHES = {f"past_key_values.0.{x}": f"present.0.{x}" for x in ("key", "value")}


def decoder(kind, dtype=np.float32, past="past"):
    """One layer of attention: "GroupQueryAttention", ONNX's "Attention", or "Concat" spelled out.

    The last node looks up `after`, so a call can fail when it has written the caches already.
    """
    heads = HEADS if kind == "Concat" else SHARED_HEADS
    width = HEADS * FEATURES
    weights = {"table": normal(WORDS, width), "wq": normal(width, width) / 8}
    weights |= {f"w{x}": normal(width, heads * FEATURES, seed=ord(x)) / 8 for x in "kv"}
    angles = np.outer(np.arange(1024), 0.5 ** np.arange(FEATURES // 2))
    weights |= {"cos": np.cos(angles), "sin": np.sin(angles)} if kind[0] == "G" else {}
    weights = {name: x.astype(dtype) for name, x in weights.items()}
    inputs = {"ids": (np.int64, ["batch", "tokens"]), "after": (np.int64, [1])}
    nodes = [node("Gather", ["table", "ids"], ["x"])]
    nodes += [node("MatMul", ["x", f"w{x}"], [x]) for x in "qkv"]
    pasts, presents = list(CACHES), list(CACHES.values())
    if kind == "GroupQueryAttention":
        inputs["mask"], weights["one"] = (np.int64, ["batch", "total"]), np.int64([1])
        operands = ["q", "k", "v", *pasts, "lasts", "longest", "cos", "sin"]
        counts = {"num_heads": HEADS, "kv_num_heads": heads, "do_rotary": 1}
        nodes += [
            node("ReduceSum", ["mask", "one"], ["counts"], keepdims=0),
            node("Sub", ["counts", "one"], ["wide_lasts"]),
            node("Cast", ["wide_lasts"], ["lasts"], to=6),
            node("Shape", ["mask"], ["total"], start=1),
            node("Cast", ["total"], ["longest"], to=6),
            node(kind, operands, ["mixed", *presents], domain="com.microsoft", **counts),
        ]
    elif kind == "Attention":
        counts = {"q_num_heads": HEADS, "kv_num_heads": heads, "is_causal": 1}
        nodes.append(node(kind, ["q", "k", "v", "", *pasts], ["mixed", *presents], **counts))
    else:
        weights |= {"apart": np.int64([0, 0, HEADS, FEATURES]), "joined": np.int64([0, 0, width])}
        for x in "qkv":
            nodes.append(node("Reshape", [x, "apart"], [f"{x}4"]))
            nodes.append(node("Transpose", [f"{x}4"], [f"{x}h"], perm=[0, 2, 1, 3]))
        nodes += [
            node("Concat", [pasts[0], "kh"], presents[:1], axis=-2),
            node("Concat", [pasts[1], "vh"], presents[1:], axis=-2),
            node("Transpose", presents[:1], ["kt"], perm=[0, 1, 3, 2]),
            node("MatMul", ["qh", "kt"], ["scores"]),
            node("Softmax", ["scores"], ["shares"]),
            node("MatMul", ["shares", presents[1]], ["yh"]),
            node("Transpose", ["yh"], ["y4"], perm=[0, 2, 1, 3]),
            node("Reshape", ["y4", "joined"], ["mixed"]),
        ]
    nodes.append(node("Gather", ["mixed", "after"], ["last"], axis=1))
    inputs |= dict.fromkeys(CACHES, (dtype, ["batch", heads, past, "features"]))
    return make_model(nodes, inputs, ["mixed", "last", *presents], weights, opset=23)


def turns(model, lengths, batch=1, padding=0):
    """A feed for each length. The last sequence's prompt ends in `padding` tokens."""
    rng, mask = np.random.default_rng(0), np.ones((batch, sum(lengths)), np.int64)
    mask[-1, lengths[0] - padding : lengths[0]] = 0
    names = {x.name for x in model.graph.input}
    for count, total in zip(lengths, np.cumsum(lengths), strict=True):
        ids = rng.integers(0, WORDS, (batch, count))
        feed = {"ids": ids, "after": np.int64([-1]), "mask": mask[:, :total]}
        yield {name: x for name, x in feed.items() if name in names}


def empty_caches(model, batch=1, dtype=np.float32, room=0):
    heads = model.graph.input[-1].type.tensor_type.shape.dim[1].dim_value
    return dict.fromkeys(CACHES, np.zeros((batch, heads, room, FEATURES), dtype))


def fed_back(model, feeds, first, pairs=CACHES):
    """What each call should give."""
    expected, state = [], first
    for feed in feeds:
        expected.append(outputs := run_onnxruntime(model, feed | state))
        state = {x: outputs.pop(y) for x, y in pairs.items()}
    return expected


def recurrent():
    """`h` is replaced, and `past` is a window over the last 4 steps, which first grows."""
    nodes = [
        node("MatMul", ["h", "w"], ["mixed"]),
        node("Add", ["mixed", "x"], ["sum"]),
        node("Tanh", ["sum"], ["hn"]),
        node("Unsqueeze", ["hn", "one"], ["step"]),
        node("Concat", ["past", "step"], ["all"], axis=1),
        node("Slice", ["all", "start", "end", "one"], ["present"]),
        node("ReduceSum", ["present", "one"], ["total"], keepdims=0),
        node("Gather", ["total", "pick"], ["y"], axis=1),
    ]
    weights = {"w": normal(5, 5), "one": [1], "start": [-4], "end": [1 << 40]}
    inputs = {"h": ["n", 5], "x": ["batch", 5], "past": ["batch", "steps", 5]}
    return make_model(nodes, inputs | {"pick": (np.int64, [3])}, ["hn", "y", "present"], weights)
