"""A saved build as its users meet it: the RTL, the testbench, the driver, and what goes wrong."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import netkiln
from netkiln.hardware import packing
from netkiln.targets.dataflow.layers import products
from tests.hardware import boards
from tests.random_quantized import run_qonnx
from tests.targets.dataflow import models
from tests.targets.dataflow.bench import lint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

MODEL = models.dense(15, 12, 6)
FOLDING = {"matrix_0": {"PE": 3, "SIMD": 5, "ram_style": "ultra"}, "matrix_1": {"PE": 2, "SIMD": 3}}
OPTIONS = {"folding": FOLDING, "part": "xczu7ev"}
SAMPLES = (np.random.default_rng(0).integers(-8, 8, (7, 1, 15)) / 4).astype(np.float32)


@pytest.fixture(scope="module")
def expected():
    return np.stack([run_qonnx(MODEL, {"x": x})[0] for x in SAMPLES])


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    path = tmp_path_factory.mktemp("dataflow") / "a build"
    netkiln.compile(MODEL, "dataflow", **OPTIONS).save(path, {"x": SAMPLES[0]})
    return path


def outputs(program):
    return next(iter(program.run_many({"x": SAMPLES}).values()))


def test_the_rtl_is_clean_and_has_finns_ports_and_packing(build):
    assert lint(build) == ""
    top = (build / "rtl/netkiln_dataflow.sv").read_text()
    for port in (
        "ap_clk",
        "ap_rst_n",
        "[23:0] s_axis_0_tdata",
        "s_axis_0_tready",
        "m_axis_0_tvalid",
    ):
        assert f"logic {port}" in top
    beats = np.frombuffer((build / "check/s_axis_0.bin").read_bytes(), np.uint8, 9).reshape(3, 3)
    np.testing.assert_array_equal(packing.unpack(beats, 5, 4, True).ravel(), 4 * SAMPLES[0, 0])


def test_make_check_passes_and_notices_a_changed_weight(build, tmp_path):
    copy = shutil.copytree(build, tmp_path / "copy")
    command = ["make", "-s", "-C", copy, "check", "MORE=-GBEHAVIOURAL=0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "PASS" in done.stdout, done.stdout + done.stderr
    image = copy / "rtl/matrix_1.mem"
    image.write_text("".join(reversed(image.read_text().splitlines(keepends=True))))
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and "m_axis_0 differs" in done.stdout


def test_a_loaded_build_runs_and_stalls_change_only_its_cycles(build, expected):
    program, stalled = netkiln.load(build), netkiln.compile(MODEL, "dataflow", stall=90, **OPTIONS)
    np.testing.assert_array_equal(outputs(program), expected)
    np.testing.assert_array_equal(outputs(stalled), expected)
    assert program.report["measured"]["interval_cycles"] == 12
    assert stalled.report["measured"]["interval_cycles"] > 20


def test_a_waveform_shows_the_streams(tmp_path):
    netkiln.compile(MODEL, "dataflow", trace=tmp_path / "run.vcd", **OPTIONS)(SAMPLES[0])
    waves = (tmp_path / "run.vcd").read_text()
    assert "s_axis_0_tvalid" in waves and "matrix_1_data" in waves and "\n#100\n" in waves


def test_a_hang_stops_and_names_the_stalled_stream(tmp_path):
    folding = {"matrix_1": {"PE": 1, "SIMD": 1}}
    program = netkiln.compile(models.residual(), "dataflow", folding=folding)
    program.save(tmp_path / "build")
    skip = max(
        (x for x in program.report["buffers"] if "fifo" in x["name"]), key=lambda x: x["depth"]
    )
    top = tmp_path / "build/rtl/netkiln_dataflow.sv"
    depth = rf"DEPTH\({skip['depth']}\)(?=[^;]*u_{skip['name']} )"
    top.write_text(re.sub(depth, "DEPTH(2)", top.read_text()))
    with pytest.raises(netkiln.Error, match=r"hung before m_axis_0 .* the stream \w+ is stalled"):
        netkiln.load(tmp_path / "build")(np.ones((1, 3, 10, 10), np.float32))


def test_only_running_needs_verilator(monkeypatch, tmp_path):
    monkeypatch.setenv("VERILATOR", str(tmp_path / "absent"))
    program = netkiln.compile(MODEL, "dataflow")
    program.save(tmp_path / "build")
    with pytest.raises(netkiln.Error, match="apt install verilator"):
        outputs(program)


def test_verify_runs_each_unit_alone_and_names_the_one_at_fault(monkeypatch):
    result = netkiln.verify(MODEL, "dataflow", {"x": SAMPLES}, **OPTIONS)
    units = [row.stage for row in result.rows if row.stage.startswith("unit")]
    assert result.ok and units == ["unit matrix_0", "unit threshold_0", "unit matrix_1"]
    words = products.Product._words
    monkeypatch.setattr(products.Product, "_words", lambda *given: words(*given)[::-1])
    result = netkiln.verify(MODEL, "dataflow", {"x": SAMPLES}, **OPTIONS)
    assert [row.stage for row in result.rows if row.difference] == units[::2]


def test_the_driver_runs_the_whole_model_on_the_simulated_shell(
    build, expected, tmp_path, monkeypatch
):
    driver, bitfile = boards.driver(build, monkeypatch), boards.bitfile(build, tmp_path)
    model = driver.Accelerator(bitfile, batch_size=3, timeout=600)
    np.testing.assert_array_equal(model.execute(SAMPLES), expected)
    assert model.throughput_test()["throughput[images/s]"] > 0

    np.save(tmp_path / "in.npy", SAMPLES[:, 0])
    flags = {"exec_mode": "execute", "batchsize": 7, "bitfile": bitfile, "timeout": 600}
    flags |= {"inputfile": tmp_path / "in.npy", "outputfile": tmp_path / "out.npy"}
    monkeypatch.setattr(sys, "argv", ["driver.py", *(f"--{k}={v}" for k, v in flags.items())])
    driver.main()
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), expected[:, 0])

    jammed = driver.Accelerator(boards.bitfile(build, tmp_path, jammed=True), timeout=0.01)
    with pytest.raises(TimeoutError, match="the weights have not all been taken"):
        jammed.execute(SAMPLES)
