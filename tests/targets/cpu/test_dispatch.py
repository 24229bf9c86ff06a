"""Builds for a list of instruction sets."""

import platform
import re

import pytest

import netkiln
from netkiln import passes
from netkiln.targets import cpu
from netkiln.targets.cpu import isa
from tests.onnx_models import make_model, node, normal, run_onnxruntime
from tests.random_graphs import assert_close
from tests.targets.cpu.test_export import lookup, make, saved
from tests.targets.cpu.test_integer import mobile_block
from tests.targets.cpu.test_toolchains import WARNINGS, float_network
from tests.targets.cpu.toolchains import ARM

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates x86 processors")


def product():
    nodes = [node("MatMul", ["x", "w"], ["y"], name="head")]
    return make_model(nodes, {"x": [7, 90]}, weights={"w": normal(90, 200)})


def levels_run(folder, processor, *variables):
    """Passes the check on an emulated processor, and names the levels whose code it ran."""
    log = folder / "translated.log"
    make(folder, "check", *variables, WARNINGS, f"RUN={processor} -d in_asm -D {log}")
    return set(re.findall(r"IN: \w+_nk_(\w+)_execute", log.read_text()))


@on_x86
def test_exported_c_runs_the_best_level_that_the_processor_has(tmp_path):
    folder = saved(lookup(), tmp_path / "build", isa="generic, avx512,avx2", threads=2)
    assert levels_run(folder, "qemu-x86_64 -cpu Haswell") == {"avx2"}
    assert levels_run(folder, "qemu-x86_64 -cpu Nehalem") == {"generic"}


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize("variable", ["CC=clang", "CC=gcc -flto"])
def test_other_compilers_keep_the_levels_apart(variable, tmp_path):
    folder = saved(float_network(), tmp_path / "build", isa=["avx512", "avx2", "generic"])
    for processor in ("Haswell", "Nehalem"):
        make(folder, "check", variable, f"RUN=qemu-x86_64 -cpu {processor}")


@pytest.mark.neon
def test_each_arm_processor_runs_its_own_level(tmp_path):
    graph, feed = mobile_block()
    netkiln.compile(graph, isa=["neon", "neon_dot", "neon_i8mm"]).save(tmp_path / "build", feed)
    for processor, level in {
        "max": "neon_i8mm",
        "neoverse-n1": "neon_dot",
        "cortex-a53": "neon",
    }.items():
        assert levels_run(tmp_path / "build", f"qemu-aarch64 -cpu {processor}", *ARM) == {level}


def test_python_opens_and_reports_the_level_of_the_processor_that_loads(tmp_path, monkeypatch):
    model, feed = product(), {"x": normal(7, 90, seed=1)}
    programs = {isa.runnable()[0]: netkiln.compile(model, isa=("generic", "native"))}
    programs[isa.runnable()[0]].save(tmp_path / "build")
    monkeypatch.setattr(isa, "cpu_features", frozenset)
    programs["generic"] = netkiln.load(tmp_path / "build")
    for name, program in programs.items():
        assert program.report["isa"] == name
        assert program.report["layers"] == program.report["levels"][name]
        assert len(program.profile(feed)) == len(program.report["layers"])
        assert_close(program.run(feed), run_onnxruntime(model, feed))


def test_levels_that_pack_alike_share_their_weights():
    def size(*names):
        graph = passes.optimize(netkiln.read(product()))
        return cpu.compile(graph, cpu.Options(isa=names)).report["weight_bytes"]

    assert size("avx512_vnni", "avx512") == size("avx512") >= 4 * 90 * 200
    assert size("avx512_bf16", "avx512", "avx_vnni", "avx2") == size("avx512") + size("avx2")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"isa": ["avx2", "sse"]}, "one of native, .*not 'sse'"),
        ({"isa": "avx2,"}, "one of native, .*not ''"),
        ({"isa": []}, "one of native"),
        ({"isa": [["avx2"]]}, "one of native"),
        ({"isa": 2}, "one of native"),
        ({"isa": ["avx512", "generic", "neon_dot"]}, "both avx2 and neon"),
        ({"isa": "avx512_bf16,avx2", "precision": "bf16"}, "needs a single isa"),
    ],
)
def test_a_bad_list_is_refused(options, message):
    with pytest.raises(netkiln.Error, match=message):
        netkiln.compile(product(), **options)
