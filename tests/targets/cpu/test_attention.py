"""The attention kernel, from each way that a model may spell attention."""

import subprocess

import ml_dtypes
import numpy as np
import pytest

import netkiln
from netkiln.targets.cpu import isa
from tests.onnx_models import assert_close, make_model, node, normal, run_onnxruntime, side_by_side
from tests.targets.cpu.toolchains import ARM

LEAST = np.finfo(np.float32).min


def attentions(program):
    return sum(layer["kind"] == "attention" for layer in program.report["layers"])


def grouped(depth=16, *, sinks=False, **attributes):
    """Six heads in two groups, with rotary positions and a cache."""
    inputs = {"q": (1, "t", 6 * depth), "k": (1, "t", 2 * depth), "v": (1, "t", 2 * depth)}
    inputs |= dict.fromkeys(("past_k", "past_v"), (1, 2, "past", depth))
    inputs |= {"lasts": (np.int32, (1,)), "total": (np.int32, ())}
    angles = normal(700, depth // 2)
    weights = {"cos": np.cos(angles), "sin": np.sin(angles), "sinks": 3 * normal(6)}
    names = [*inputs, "cos", "sin", *["", "", "sinks"] * sinks]
    attributes |= {"num_heads": 6, "kv_num_heads": 2, "do_rotary": 1, "domain": "com.microsoft"}
    attend = node("GroupQueryAttention", names, ["y", "all_k", "all_v"], **attributes)
    return make_model([attend], inputs, ["y", "all_k", "all_v"], weights)


def grouped_feed(tokens, past, depth=16):
    feed = {
        name: 2 * normal(1, tokens, n * depth, seed=ord(name))
        for name, n in zip("qkv", (6, 2, 2), strict=True)
    }
    feed |= {f"past_{name}": normal(1, 2, past, depth, seed=ord(name)) for name in "kv"}
    return feed | {
        "lasts": np.int32([tokens + past - 1]),
        "total": np.array(tokens + past, np.int32),
    }


@pytest.mark.parametrize(
    "attributes",
    [
        {"sinks": True, "local_window_size": 70},
        pytest.param({"softcap": 3.0, "smooth_softmax": 1}, marks=pytest.mark.slow),
        pytest.param({}, marks=pytest.mark.slow),
    ],
)
def test_grouped_heads_take_prompts_and_single_tokens(attributes):
    model = grouped(**attributes)
    program = netkiln.compile(model, threads=2)
    assert attentions(program) == 1
    for tokens, past in [(1, 1), (1, 300), (5, 128), (6, 1), (65, 200), (333, 3)]:
        feed = grouped_feed(tokens, past)
        assert_close(program.run(feed), run_onnxruntime(model, feed))


def spelled(shapes, steps, guard=False):
    """`steps` are (operator, inputs), where "" stands for the scores so far."""
    nodes = [
        node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
        node("MatMul", ["q", "kt"], ["s0"]),
    ]
    for i, (kind, inputs) in enumerate([*steps, ("Softmax", [""])]):
        nodes.append(node(kind, [name or f"s{i}" for name in inputs], [last := f"s{i + 1}"]))
    if guard:
        nodes += [node("IsNaN", [last], ["nan"]), node("Where", ["nan", "zero", last], ["p"])]
    nodes.append(node("MatMul", ["p" if guard else last, "v"], ["y"]))
    numbers = {"zero": 0, "root": 4.5, "least": LEAST, "never": -np.inf}
    return make_model(nodes, shapes, weights={k: np.float32(x) for k, x in numbers.items()})


#: Scores under a mask of floats, under one of bools with either fill, and under both.
MASKINGS = {
    "added": ([("Div", ["", "root"]), ("Add", ["bias", ""])], False),
    "guarded": ([("Where", ["kept", "", "never"])], True),
    "filled": ([("Where", ["kept", "", "least"]), ("Add", ["", "bias"])], False),
}


def masked_feed(rng, tokens, keys, depth, features):
    """A band, with a hole in it, and a query that has no key."""
    age = np.arange(tokens)[:, None] + keys - tokens - np.arange(keys)
    kept = (age >= 0) & (age < rng.integers(1, 2 * keys)) & (np.arange(keys) // 40 != 1)
    kept[rng.integers(tokens)] &= rng.random() < 0.5
    hidden = rng.choice([-np.inf, LEAST])
    bias = np.where(kept, rng.standard_normal((2, 1, tokens, keys)), hidden).astype(np.float32)
    shapes = {"q": (tokens, depth), "k": (keys, depth), "v": (keys, features)}
    feed = {name: rng.standard_normal((2, 2, *shape), np.float32) for name, shape in shapes.items()}
    return feed | {"kept": kept, "bias": bias}


def in_numpy(feed, steps, guard):
    values = feed | {"root": np.float32(4.5), "least": LEAST, "never": np.float32(-np.inf)}
    functions = {"Div": np.divide, "Add": np.add, "Where": np.where}
    with np.errstate(all="ignore"):
        s = np.float32(np.einsum("bhqd,bhkd->bhqk", feed["q"], feed["k"], dtype=np.float64))
        for kind, inputs in steps:
            s = functions[kind](*(values[name] if name else s for name in inputs))
        powers = np.exp(np.float64(s) - s.max(-1, keepdims=True))
        p = np.float32(powers / powers.sum(-1, keepdims=True))
        p = np.where(np.isnan(p) & guard, 0, p)
        return np.float32(np.einsum("bhqk,bhkf->bhqf", p, feed["v"], dtype=np.float64))


def check_masks_on_hard_data(depth, features, seeds, **options):
    shapes = {"q": (2, 2, "t", depth), "k": (2, 2, "s", depth), "v": (2, 2, "s", features)}
    shapes |= {"kept": (bool, ("t", "s")), "bias": (2, 1, "t", "s")}
    model = side_by_side(spelled(shapes, *masking) for masking in MASKINGS.values())
    program = netkiln.compile(model, **options)
    assert attentions(program) == len(MASKINGS)
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        tokens, keys = rng.choice([2, 7, 40, 200]), rng.choice([3, 50, 129, 290])
        feed = masked_feed(rng, tokens, keys, depth, features)
        x = feed["qkv"[seed % 3]]
        if seed % 5 < 3:
            x.flat[rng.integers(x.size)] = [np.nan, np.inf, -np.inf][seed % 5]
        elif seed % 5 == 3:
            feed["v"] = abs(feed["v"]) * np.float32(rng.choice([1e37, 1e-35]))
        named = {f"{i}/{name}": x for i in range(len(MASKINGS)) for name, x in feed.items()}
        expected = {f"{i}/y": in_numpy(feed, *x) for i, x in enumerate(MASKINGS.values())}
        assert_close(program.run(named), expected)


def test_skipping_masked_keys_keeps_nan_and_infinities_in_place():
    check_masks_on_hard_data(16, 16, 30, threads=1)


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "features"), [(5, 3), (20, 41), (64, 48)])
@pytest.mark.parametrize("name", isa.runnable())
def test_any_width_on_each_instruction_set(name, depth, features):
    check_masks_on_hard_data(depth, features, 45, isa=name, threads=2)


def test_a_masked_key_with_a_large_enough_score_still_counts():
    feed = {name: normal(1, 1, 150, 8, seed=i) for i, name in enumerate("qkv")}
    feed["bias"] = np.float32(np.where(np.arange(150) < 20, 0, -200))
    feed["k"][0, 0, 140] = 100
    model = spelled(feed, [("Add", ["", "bias"])])
    assert_close(netkiln.compile(model).run(feed), run_onnxruntime(model, feed))


def test_scores_under_a_soft_cap_that_the_model_spells_out():
    feed = {name: 2 * normal(1, 2, 150, 8, seed=i) for i, name in enumerate("qkv")}
    feed["bias"] = np.triu(np.full((150, 150), LEAST), 1)
    feed["k"][0, 0, 70, 0] = np.inf
    cap = [("Div", ["", "root"]), ("Tanh", [""]), ("Mul", ["", "root"])]
    model = spelled(feed, [("Div", ["", "root"]), *cap, ("Add", ["", "bias"])])
    program = netkiln.compile(model)
    assert attentions(program) == 1
    assert_close(program.run(feed), run_onnxruntime(model, feed))


@pytest.mark.neon
def test_16_bit_caches_pass_their_check_on_arm_with_no_warning(tmp_path):
    nodes = [node("Cast", [x], [f"wide_{x}"], to=1) for x in "kv"]
    nodes.append(node("Attention", ["q", "wide_k", "wide_v"], ["y"], is_causal=1))
    inputs = {"k": (np.float16, (1, 2, 131, 12)), "v": (ml_dtypes.bfloat16, (1, 2, 131, 20))}
    model = make_model(nodes, inputs | {"q": (1, 4, "t", 12)}, opset=23)
    netkiln.compile(model, isa="neon", threads=1).save(folder := tmp_path / "build")
    subprocess.run(["make", "-C", folder, "check", "CFLAGS=-O1 -Werror", *ARM], check=True)


def test_memory_is_linear_in_the_sequence():
    nodes = [
        node("Attention", ["x", "x", "x"], ["a"], is_causal=1),
        node("Attention", ["a", "a", "a"], ["y"], is_causal=1),
    ]
    feed = {"x": normal(1, 1, 2000, 8)}
    model = make_model(nodes, feed, opset=23)
    program = netkiln.compile(model, threads=1)
    assert program.report["workspace_bytes"] + program.report["weight_bytes"] < 4 * feed["x"].nbytes
    assert_close(program.run(feed), run_onnxruntime(model, feed))


def test_heads_that_a_model_repeats_are_not_copied():
    nodes = [
        node("Unsqueeze", ["x", "axis"], ["thin"]),
        node("Expand", ["thin", "spread"], ["copies"]),
        node("Reshape", ["copies", "joined"], ["v"]),
        node("Transpose", ["v"], ["k"], perm=[0, 1, 3, 2]),
        node("MatMul", ["q", "k"], ["s"]),
        node("Softmax", ["s"], ["p"]),
        node("MatMul", ["p", "v"], ["y"]),
    ]
    feed = {"q": normal(2, 6, 3, 16), "x": normal(2, 2, 37, 16)}
    shapes = {"axis": [2], "spread": [2, 2, 3, 37, 16], "joined": [2, 6, 37, 16]}
    model = make_model(nodes, feed, weights=shapes)
    program = netkiln.compile(model)
    assert [layer["kind"] for layer in program.report["layers"]] == ["attention"]
    assert_close(program.run(feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize("name", [pytest.param(x, marks=pytest.mark.slow) for x in isa.runnable()])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_keys_and_values_are_read_where_they_lie(dtype, name):
    """The keys are dense, and the values' heads are interleaved."""
    nodes = [node("Cast", [x], [f"wide_{x}"], to=1) for x in ("k", "by_head")]
    nodes.insert(0, node("Transpose", ["v"], ["by_head"], perm=[0, 2, 1, 3]))
    nodes.append(node("Attention", ["q", "wide_k", "wide_by_head"], ["y"]))

    def model(kind):
        inputs = {"q": (1, 4, "t", 16), "k": (kind, (1, 2, "n", 16)), "v": (kind, (1, "n", 2, 48))}
        return make_model(nodes, inputs, opset=23)

    program = netkiln.compile(model(dtype), isa=name)
    assert [layer["kind"] for layer in program.report["layers"]] == ["attention"]
    for tokens, keys in [(1, 1), (1, 77), (3, 128), (50, 301)]:
        feed = {"q": normal(1, 4, tokens, 16), "k": normal(1, 2, keys, 16).astype(dtype)}
        feed["v"] = normal(1, keys, 2, 48).astype(dtype)
        wide = {key: x.astype(np.float32) for key, x in feed.items()}
        assert_close(program.run(feed), run_onnxruntime(model(np.float32), wide))
