"""Slips that a user can make, each of which gets a `netkiln.Error` or is put right."""

import numpy as np
import onnx
import pytest

import netkiln
from netkiln.cli.main import main
from netkiln.driver import targets
from tests.example import MODEL, assert_right, pictures
from tests.onnx_models import make_model, node, normal, one_operator

HUGE, NONE = [10**8] * 2, {"tensor_bytes": 1e18}


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda p: netkiln.load(None), "path of a folder"),
        (lambda p: netkiln.load(MODEL), "it is a file"),
        (lambda p: netkiln.load("a" * 300), "no such folder"),
        (lambda p: netkiln.read(MODEL.parent), "is a directory, not a model file"),
        (lambda p: p(pictures(1), image=pictures(1)), "given 2 arrays"),
        (lambda p: p(picture=pictures(1)), "has no input 'picture'"),
        (lambda p: p.save(None), "path of a folder"),
        (lambda p: netkiln.compile(MODEL, dump_stages=True), "path of a folder"),
        (lambda p: netkiln.read(MODEL, np.array([1, 1, 16, 16])), "must map input names"),
        (lambda p: p.run_many({"image": [[1], [1, 2]]}), "is not an array"),
        (lambda p: netkiln.read(one_operator("Gather", [3], -4)), "index -4 is out of range"),
        (lambda p: netkiln.read(one_operator("Expand", [1], [10**12] * 2)), "any memory"),
        (lambda p: netkiln.verify(one_operator("Expand", [1], HUGE), limits=NONE), "enough memory"),
        (lambda p: netkiln.verify(one_operator("Relu", HUGE), limits=NONE), "enough memory"),
        (lambda p: netkiln.read("a\0.onnx"), "null byte"),
        (lambda p: p.save("a\0"), "null byte"),
        (lambda p: netkiln.load("a\0"), "null byte"),
        (lambda p: netkiln.read(MODEL).save("a\0"), "null byte"),
    ],
)
def test_a_slip_gets_a_message(slip, message):
    with pytest.raises(netkiln.Error, match=message):
        slip(netkiln.compile(MODEL, "reference"))


def test_options_may_be_numpy_scalars_and_inputs_keywords():
    program = netkiln.compile(MODEL, threads=np.int64(1))
    assert_right(program(image=pictures(2)), pictures(2))
    assert program.report["threads"] == 1


@pytest.mark.parametrize("target", targets.HARDWARE)
def test_a_trace_may_be_switched_on_or_off(target):
    assert targets.options(target, {"trace": False}) == targets.options(target, {})
    on, named = (targets.options(target, {"trace": x}) for x in (True, "trace.vcd"))
    assert on == named


@pytest.mark.parametrize("damage", [lambda file: file.unlink(), lambda file: file.write_bytes(b"")])
@pytest.mark.parametrize("pattern", ["manifest.json", "graph.onnx", "*"])
def test_a_cache_that_lost_files_builds_again(damage, pattern, tmp_path, monkeypatch):
    monkeypatch.setenv("NETKILN_CACHE", str(tmp_path))
    netkiln.compile(MODEL, "reference")
    files = list(tmp_path.glob(f"*/build/*/{pattern}"))
    assert files
    for file in files:
        damage(file)
    assert_right(netkiln.compile(MODEL, "reference")(pictures(2)), pictures(2))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--top-k 99", "netkiln: --top-k must be from 1"),
        ("--threads 0", "netkiln: --threads must be from 1"),
        ("--target reference --isa avx2", "has no option --isa; its options: --divide, --mean"),
    ],
)
def test_the_command_line_spells_an_option_as_its_flag(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", str(MODEL), *flags.split()])
    assert message in capsys.readouterr().err


def test_a_model_that_must_be_pinned_names_the_input_and_the_keyword():
    nodes = [node("ReduceSum", ["x", "axes"], ["y"])]
    model = make_model(nodes, {"x": [2, 3], "axes": (np.int64, [1])})
    for use in (netkiln.read, netkiln.verify, lambda x: netkiln.compile(x, "accel")):
        with pytest.raises(netkiln.Error, match="Pin the value of 'axes' with `values=`"):
            use(model)


def test_quantize_takes_the_pin_that_its_refusal_names(tmp_path, monkeypatch):
    nodes = [node("MatMul", ["x", "w"], ["t"]), node("ReduceSum", ["t", "axes"], ["y"])]
    model = make_model(nodes, {"x": [2, 3], "axes": (np.int64, [1])}, weights={"w": normal(3, 4)})
    assert list(netkiln.quantize(model, {"x": normal(5, 2, 3)}, values={"axes": [1]}).inputs) == [
        "x"
    ]
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "m.onnx")
    np.save("x.npy", normal(5, 2, 3))
    with pytest.raises(SystemExit, match="0"):
        main(["quantize", "m.onnx", "x.npy", "--value", "axes=[1]"])


def test_a_nameless_shape_pins_a_model_that_cannot_be_read_without_one(tmp_path, capsys):
    model, path = one_operator("Relu", [1]), tmp_path / "m.onnx"
    model.graph.input[0].type.tensor_type.ClearField("shape")
    onnx.save(model, path)
    with pytest.raises(SystemExit, match="0"):
        main(["inspect", str(path), "--shape", "2,3"])
    assert "[2, 3]" in capsys.readouterr().out
