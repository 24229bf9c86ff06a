import subprocess
from pathlib import Path

import numpy as np
import pytest

import netkiln
from netkiln.ir import Graph
from netkiln.ops import build
from netkiln.runtime import toolchain
from netkiln.targets.cpu.export import export
from netkiln.targets.cpu.isa import GENERIC
from tests.onnx_models import make_model, node, normal


@pytest.mark.parametrize(
    ("threads", "flags"),
    [(2, []), (5, []), pytest.param(3, ["-fsanitize=thread"], marks=pytest.mark.slow)],
)
def test_concurrent_callers_have_every_index_visited_once(tmp_path, threads, flags):
    x = build.placeholder("x", np.float32, [3])
    graph = Graph({"x": x}, {"y": x})
    files, _ = export(
        graph, {GENERIC: {"plan.c": ""}}, b"", threads=threads, statuses=[], kernels=0
    )
    for name, text in files.items():
        if name.endswith((".c", ".h")) and "/" not in name:
            (tmp_path / name).write_text(text)
    sources = [Path(__file__).with_name("pool_stress.c"), "threads.c", "nk_model.c"]
    options = ["-O2", "-Wall", "-Wextra", "-Werror", "-pthread", "-I.", *flags]
    toolchain.run_tool([*toolchain.c_compiler(), *options, *sources, "-o", "stress"], cwd=tmp_path)
    subprocess.run([tmp_path / "stress"], check=True, timeout=120)


def test_a_small_model_shares_its_samples_among_threads():
    table, index = normal(50, 3), np.random.default_rng(0).integers(0, 50, (400_000, 2))
    model = make_model(
        [node("Gather", ["table", "i"], ["y"])], {"i": index[0]}, weights={"table": table}
    )
    program = netkiln.compile(model, threads=3)
    np.testing.assert_array_equal(program.run_many({"i": index})["y"], table[index])
    index[[390_001, 399_999]] = 50
    with pytest.raises(netkiln.Error, match="in sample 390001"):
        program.run_many({"i": index})
