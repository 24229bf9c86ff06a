import copy
import json
import pickle
import re
import subprocess
import sys
from functools import cache

import numpy as np
import onnx
import pytest

import netkiln
from netkiln.ir.errors import InputError, OptionError, UnsupportedError
from tests.onnx_models import assert_close, make_model, node, normal
from tests.stateful_models import CACHES, decoder, empty_caches, fed_back, recurrent, turns

GQA = "GroupQueryAttention"
KINDS = [GQA, "Attention", "Concat"]
slow = pytest.mark.slow
BUILDS = [(GQA, "cpu"), *((kind, "reference") for kind in KINDS)]
BUILDS += [pytest.param(kind, "cpu", marks=slow) for kind in KINDS[1:]]


@cache
def compiled(kind, target="cpu"):
    return netkiln.compile(decoder(kind), target, state="auto")


def conversation(kind, lengths, batch=1, padding=0):
    model = decoder(kind)
    feeds = [*turns(model, lengths, batch, padding)]
    return [*zip(feeds, fed_back(model, feeds, empty_caches(model, batch)), strict=True)]


def follow(program, state, calls):
    for feed, expected in calls:
        assert_close(program.run(feed, state=state), expected)


@pytest.mark.parametrize(("kind", "target"), BUILDS)
def test_a_state_gives_what_feeding_the_caches_back_does(kind, target):
    program = compiled(kind, target)
    assert not {*program.inputs, *program.outputs} & {*CACHES, *CACHES.values()}
    follow(program, state := program.make_state(19), conversation(kind, [7, 1, 1, 9, 1]))
    assert state.length == 19
    state.reset()
    follow(program, state, conversation(kind, [5, 1, 1], batch=3))


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_the_tokens_after_a_padded_prompt_replace_its_padding(target):
    program, calls = compiled(GQA, target), conversation(GQA, [6, 1, 1, 1, 1], batch=2, padding=2)
    program.run(calls[0][0], state=(state := program.make_state(11)))
    follow(program, state, calls[1:])


@pytest.mark.parametrize("kind", [GQA, *(pytest.param(x, marks=slow) for x in KINDS[1:])])
def test_a_call_touches_no_cache_but_for_its_own_tokens(kind):
    program, calls = compiled(kind), conversation(kind, [7, 1])
    follow(program, state := program.make_state(1 << 17), calls[:1])
    caches = [state._tensors[name] for name in CACHES]
    follow(program, state, calls[1:])
    assert all(state._tensors[name] is x for name, x in zip(CACHES, caches, strict=True))
    plan = (program._built.entry.path / "nk_plan.c").read_text()
    # Of each cache, the part before the new tokens and the part after them.
    assert len(re.findall(r"if \(call->inputs\[\d\] != call->outputs\[\d\]\)", plan)) == 4


@pytest.mark.parametrize(("kind", "target"), BUILDS)
def test_a_failed_call_leaves_the_state_whole(kind, target):
    program, calls = compiled(kind, target), conversation(kind, [4, 2, 1])
    follow(program, state := program.make_state(7), calls[:1])
    feed = calls[1][0]
    wrong = [
        ([*turns(decoder(kind), [4, 4])][1], "no room for this call: it holds 4, .* capacity is 7"),
        (feed | {"ids": feed["ids"][:, ::-1], "after": [2]}, "out of range"),
        ([*turns(decoder(kind), [4, 1], batch=2)][1], "batch = 2"),
    ]
    if kind == GQA:
        wrong.append((feed | {"mask": feed["mask"][:, :2]}, "must cover the tokens in the state"))
        wrong.append((feed | {"mask": 2 * feed["mask"]}, "out of range"))
    for given, message in wrong:
        with pytest.raises(InputError, match=message):
            program.run(given, state=state)
    follow(program, state, calls[1:])


def test_a_state_with_no_capacity_keeps_growing():
    program = compiled(GQA)
    follow(program, program.make_state(), conversation(GQA, [255, 1, 1, 300, 1]))


def test_a_state_does_not_write_into_the_read_only_memory_that_it_was_loaded_from():
    program, calls, buffers = compiled(GQA), conversation(GQA, [5, 1]), []
    follow(program, state := program.make_state(8), calls[:1])
    pickled = pickle.dumps(state, 5, buffer_callback=buffers.append)
    lent = [x.raw().tobytes() for x in buffers]
    follow(program, pickle.loads(pickled, buffers=lent), calls[1:])
    assert lent == [x.raw().tobytes() for x in buffers]


GROWTHS = {
    "in front": [node("Concat", ["x", "past"], ["present"], axis=0)],
    "after a step": [
        node("Neg", ["past"], ["old"]),
        node("Concat", ["old", "x"], ["present"], axis=0),
    ],
    "after a window": [
        node("Slice", ["past", "start", "end"], ["old"]),
        node("Concat", ["old", "x"], ["present"], axis=0),
    ],
}


@pytest.mark.parametrize("target", ["reference", pytest.param("cpu", marks=slow)])
@pytest.mark.parametrize("growth", GROWTHS)
def test_an_axis_grows_however_the_model_adds_to_it(growth, target):
    nodes, limits = [*GROWTHS[growth], node("Abs", ["present"], ["y"])], {"start": [-3], "end": [9]}
    model = make_model(nodes, {"x": ["n", 2], "past": ["t", 2]}, ["y", "present"], limits)
    program, feeds = netkiln.compile(model, target, state="auto"), [{"x": normal(2, 2)}] * 4
    expected = fed_back(model, feeds, {"past": normal(0, 2)}, {"past": "present"})
    follow(program, program.make_state(), zip(feeds, expected, strict=True))


@slow
def test_programs_and_states_survive_saving_and_copying(tmp_path):
    program, calls = compiled(GQA), conversation(GQA, [5, 1, 1])
    follow(program, state := program.make_state(8), calls[:1])
    program.save(tmp_path / "build", calls[0][0])
    follow(netkiln.load(tmp_path / "build"), copy.copy(state), calls[1:])
    follow(*pickle.loads(pickle.dumps((program, state))), calls[1:])
    program.profile(calls[1][0], state=state)
    follow(program, state, calls[1:])


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_verify_checks_a_model_with_a_state(kind):
    first = next(turns(decoder(kind), [5]))
    assert netkiln.verify(decoder(kind), state="auto").ok
    assert netkiln.verify(decoder(kind), feed=first, state="auto").ok


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_float16_caches_grow_in_place(kind):
    model = decoder(kind, np.float16)
    program, feeds = netkiln.compile(model, state="auto"), [*turns(model, [5, 1, 1])]
    assert [x.kind for x in program.features.state] == ["in place", "in place", "length"]
    state, expected = program.make_state(9), fed_back(model, feeds, empty_caches(model, 1, "f2"))
    for feed, outputs in zip(feeds, expected, strict=True):
        assert_close(program.run(feed, state=state), outputs, 2e-2)
    made = (row["output"] for row in program.report["layers"])
    assert not [y for y in made if re.match(r"float32.*past.*, 16]", y)], "a cache is widened whole"


@slow
def test_a_cache_of_fixed_size_is_updated_in_place():
    model, calls = decoder(GQA, past=12), conversation(GQA, [5, 1, 1])
    program = netkiln.compile(model, state="auto", shapes={"mask": (1, 12)})
    assert [x.kind for x in program.features.state] == ["in place"] * 2
    state = program.make_state()
    for feed, expected in calls:
        mask = np.pad(feed["mask"], [(0, 0), (0, 12 - feed["mask"].shape[1])])
        assert_close(program.run(feed | {"mask": mask}, state=state), expected)


@slow
def test_the_total_length_may_be_an_input():
    model = decoder(GQA)
    kept = [x for x in model.graph.node if x.output[0] not in ("total", "longest")]
    del model.graph.node[:]
    model.graph.node.extend(kept)
    model.graph.input.insert(0, onnx.helper.make_tensor_value_info("longest", 6, [1]))
    program = netkiln.compile(model, state="auto")
    calls = [(x | {"longest": x["mask"].shape[1:]}, y) for x, y in conversation(GQA, [5, 1, 1])]
    follow(program, state := program.make_state(6), calls[:2])
    with pytest.raises(InputError, match="no room"):
        program.run(calls[2][0], state=state)
    assert state.length == 6


def steps(count):
    feeds = [{"x": normal(2, 5, seed=i), "pick": np.int64([4, 0, 2])} for i in range(count)]
    first = {"h": np.zeros((2, 5), np.float32), "past": np.zeros((2, 0, 5), np.float32)}
    return feeds, fed_back(recurrent(), feeds, first, {"h": "hn", "past": "present"})


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_the_samples_of_run_many_are_calls_in_turn(target):
    program, (feeds, expected) = netkiln.compile(recurrent(), target, state="auto"), steps(8)
    assert_close(program(**feeds[0], state=(state := program.make_state(4))), expected[0]["y"])
    program, state = pickle.loads(pickle.dumps((program, state)))
    many = {name: np.stack([feed[name] for feed in feeds[1:]]) for name in feeds[0]}
    with pytest.raises(InputError, match="out of range"):
        program.run_many(many | {"pick": many["pick"] + (np.arange(7) == 6)[:, None]}, state=state)
    assert_close(program.run_many(many, state=state)["y"], np.stack([x["y"] for x in expected[1:]]))


@slow
def test_the_commands_take_a_state(tmp_path):
    def command(*arguments):
        whole = [sys.executable, "-m", "netkiln", *arguments]
        return subprocess.run(whole, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout

    (feeds, expected), flags = steps(6), ["net.onnx", "--state", "h=hn,past=present"]
    onnx.save(recurrent(), tmp_path / "net.onnx")
    np.savez(tmp_path / "one.npz", **feeds[0])
    np.savez(tmp_path / "all.npz", **{k: np.stack([x[k] for x in feeds]) for k in feeds[0]})
    command("build", *flags, "one.npz", "--verify", "-o", "built")
    command("verify", *flags, "all.npz")
    command("verify", "built")
    for inputs in ([], ["one.npz"]):
        assert json.loads(command("bench", "built", *inputs, "--seconds=0", "--json"))["calls"]
    command("run", "built", "all.npz", "-o", "y.npy")
    assert_close(np.load(tmp_path / "y.npy"), np.stack([x["y"] for x in expected]))


PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include "net.h"

static int call(void *state, int64_t batch, int64_t tokens, int64_t total, int64_t after) {
    int64_t ids[64], mask[64];
    for (int i = 0; i < 64; i++) ids[i] = (total - tokens + i) * 7 % 23, mask[i] = 1;
    float mixed[4096], last[128];
    net_shape shapes[NET_OUTPUTS];
    size_t bytes = net_workspace_size(batch, tokens, total, state);
    void *workspace = malloc(bytes);
    int status = net_run(batch, tokens, total, ids, &after, mask, mixed, last,
                         state, workspace, bytes, shapes);
    free(workspace);
    if (status) fprintf(stderr, "%s\n", net_status_text(status));
    else fwrite(last, sizeof *last, shapes[NET_OUT_LAST_INDEX].count, stdout);
    return status;
}

int main(void) {
    size_t bytes = net_state_size(1, 7);
    void *state = malloc(bytes);
    if (net_reset_state(1, 7, state, bytes - 1) != NET_STATE_TOO_SMALL) return 1;
    if (net_reset_state(1, 7, state, bytes) || call(state, 1, 5, 5, -1)) return 2;
    if (!call(state, 1, 3, 8, -1) || !call(state, 1, 1, 6, 9)) return 3;
    if (call(state, 2, 1, 6, -1) != NET_STATE_MISMATCH) return 4;
    int status = call(state, 1, 1, 6, -1) || call(state, 1, 1, 7, -1);
    free(state);
    return status;
}
"""
RECURRENT = r"""
#include <stdio.h>
#include <stdlib.h>
#include "net.h"

int main(void) {
    static char workspace[1 << 16];
    void *state = malloc(net_state_size(2, 4));
    net_reset_state(2, 4, state, net_state_size(2, 4));
    float x[10], y[6];
    while (fread(x, sizeof x, 1, stdin)) {
        if (!net_run(2, x, (int64_t[]){4, 0, 5}, y, state, workspace, sizeof workspace, NULL))
            return 1;
        if (net_run(2, x, (int64_t[]){4, 0, 2}, y, state, workspace, sizeof workspace, NULL))
            return 2;
        fwrite(y, sizeof y, 1, stdout);
    }
    free(state);
    return 0;
}
"""


def run_in_c(model, source, folder, given=b""):
    netkiln.compile(model, state="auto", name="net", threads=1).save(folder)
    (folder / "main.c").write_text(source)
    flags = [
        "-fsanitize=address,undefined",
        "-Wall",
        "-Werror",
        "-Wno-unused",
        "-Wno-unknown-pragmas",
    ]
    subprocess.run(["make", "-C", folder, "check", f"CFLAGS={' '.join(flags)}"], check=True)
    subprocess.run(["cc", *flags, "main.c", "libnet.a", "-lm"], cwd=folder, check=True)
    return subprocess.run(folder / "a.out", input=given, capture_output=True, check=True)


@slow
def test_in_c_caches_lie_in_one_buffer_of_the_callers(tmp_path):
    model, feeds = decoder(GQA), [*turns(decoder(GQA), [5, 1, 1])]
    ids = np.split(np.arange(7)[None] * 7 % 23, [5, 6], 1)
    feeds = [feed | {"ids": x} for feed, x in zip(feeds, ids, strict=True)]
    expected = np.ravel([x["last"] for x in fed_back(model, feeds, empty_caches(model))])
    done = run_in_c(model, PROGRAM, tmp_path / "build")
    assert_close(np.frombuffer(done.stdout, np.float32), expected)
    assert b"the state has no room" in done.stderr


def test_in_c_a_failed_call_leaves_a_replaced_state_whole(tmp_path):
    feeds, expected = steps(7)
    given = b"".join(feed["x"].tobytes() for feed in feeds)
    done = run_in_c(recurrent(), RECURRENT, tmp_path / "build", given)
    assert_close(np.frombuffer(done.stdout, np.float32), np.ravel([x["y"] for x in expected]))


@slow
@pytest.mark.parametrize(
    ("name", "option", "pairs", "shapes", "more"),
    [
        ("silero_vad", "auto", {"state": "stateN"}, [(1, 576), (2, 1, 128)], {"sr": 16000}),
        ("dtln", "input_3=tf_op_layer_stack_2", None, [(1, 1, 257), (1, 2, 128, 2)], {}),
    ],
)
def test_streaming_audio_models(shared, name, option, pairs, shapes, more):
    path, pairs = shared / f"models/onnx/{name}.onnx", pairs or dict([option.split("=")])
    program = netkiln.compile(path, state=option)
    more = {key: np.array(x) for key, x in more.items()}
    feeds = [{next(iter(program.inputs)): normal(*shapes[0], seed=i)} | more for i in range(9)]
    expected = fed_back(path, feeds, dict.fromkeys(pairs, np.zeros(shapes[1], np.float32)), pairs)
    follow(program, program.make_state(), zip(feeds, expected, strict=True))


def two_outputs(x, y, shape=(3,)):
    nodes = [node("Add", ["data", x], [y]), node("Neg", [y], ["result"])]
    return make_model(nodes, {"data": [3], x: list(shape)}, ["result", y])


@pytest.mark.parametrize(
    "names",
    ["h0 hn", "state stateN", "lstm_1_c_in lstm_1_c_out", "cache new_cache", "past_0 present_0"],
)
def test_auto_knows_the_usual_names(names):
    program = netkiln.compile(two_outputs(*names.split()), "reference", state="auto")
    state = program.make_state()
    assert [program([1, 2, 3], state=state)[2] for _ in range(3)] == [-3, -6, -9]


def test_top_k_and_divide_leave_the_state_alone():
    program = netkiln.compile(two_outputs("h", "hn"), "reference", state="auto", top_k=1, divide=2)
    state, frames = program.make_state(), np.uint8([[1, 9, 9], [5, 1, 2], [9, 1, 2]])
    assert [program(x, state=state).item() for x in frames] == [0, 0, 1]


@pytest.mark.parametrize(
    ("model", "state", "message"),
    [
        (two_outputs("audio_in", "audio_out"), "auto", "no names tell the state"),
        (two_outputs("h", "hn"), {"h": "y"}, "pairs 'h' with 'y', but model has the inputs"),
        (two_outputs("h", "hn"), True, 'must be "auto", or pair'),
        (two_outputs("h", "hn"), "h=hn,data=hn", "one output with two inputs"),
        (two_outputs("h", "hn", [1]), "auto", r"cannot feed 'hn' float32\[3\] back to 'h'"),
        (two_outputs("h", "hn", ["n", 3]), "auto", "nothing tells n, so pin its shape"),
    ],
)
def test_a_wrong_option_is_explained(model, state, message):
    with pytest.raises(OptionError, match=message):
        netkiln.compile(model, "reference", state=state)


def test_hardware_refuses_a_state_that_grows():
    with pytest.raises(UnsupportedError, match="needs fixed sizes, but the state of model grows"):
        netkiln.compile(recurrent(), "accel", state="auto")


def test_a_missing_or_foreign_state_is_refused():
    program, feed = compiled(GQA, "reference"), next(turns(decoder(GQA), [2]))
    with pytest.raises(InputError, match=r"give it state=program.make_state\(\)"):
        program.run(feed)
    with pytest.raises(InputError, match="another model"):
        program.run(feed, state=compiled("Concat", "reference").make_state())
    with pytest.raises(OptionError, match="capacity must be from 1"):
        program.make_state(0)
    with pytest.raises(OptionError, match="keeps no state"):
        netkiln.compile(recurrent(), "reference").make_state()
