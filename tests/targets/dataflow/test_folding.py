"""Choosing a folding, and refusing an impossible one. Nothing here is simulated."""

import json
import re

import pytest

import netkiln
from netkiln.cli.main import main
from netkiln.hardware import parts
from tests.targets.cpu.integer_graphs import INT8, Network, window
from tests.targets.dataflow import models


@pytest.fixture(scope="module")
def model():
    return netkiln.read(models.dense(48, 64, 32, 10))


def report(model, **options):
    return netkiln.compile(model, "dataflow", **options).report


def refusal(model, **options):
    with pytest.raises(netkiln.Error) as caught:
        report(model, **options)
    return str(caught.value)


def test_the_saved_folding_builds_the_same_design(model, tmp_path):
    netkiln.compile(model, "dataflow", target_fps=1e6).save(tmp_path / "a")
    netkiln.compile(model, "dataflow", folding=tmp_path / "a/folding.json").save(tmp_path / "b")
    first, second = ({p.name: p.read_text() for p in tmp_path.glob(f"{x}/rtl/*")} for x in "ab")
    assert first == second


def test_finns_entries_are_matched_by_family_and_order(model):
    entries = {
        "Defaults": {"ram_style": ["block", ["MVAU_hls"]]},
        "StreamingFCLayer_Batch_0": {"PE": 4, "SIMD": 6, "mem_mode": "const"},
        "MatrixVectorActivation_1": {"PE": 2, "SIMD": 8, "ram_style": "distributed"},
        "MVAU_rtl_2": {"PE": 5, "SIMD": 1},
        "MVAU_rtl_3": {"PE": 1},
        "StreamingFIFO_rtl_0": {"depth": 32},
    }
    found = report(model, folding=entries)
    matrices = [row for row in found["layers"] if row["kind"] == "matrix"]
    settings = [[row["folding"][key] for key in ("PE", "SIMD", "ram_style")] for row in matrices]
    assert settings == [[4, 6, "block"], [2, 8, "distributed"], [5, 1, "block"]]
    assert [row["cycles"] for row in matrices] == [16 * 8, 16 * 8, 2 * 32]
    unused = ["StreamingFCLayer_Batch_0.mem_mode", "MVAU_rtl_3", "StreamingFIFO_rtl_0"]
    assert found["folding_unused"] == unused


@pytest.mark.parametrize("simd", [2, 3, 4, 6, 9, 12, 18, 36])
def test_any_simd_that_divides_a_window_takes_finns_cycles(simd):
    net = Network(0, INT8, (1, 7, 7, 4))
    graph = net.graph(net.conv(net.x, 6, INT8, window(3, 3)))
    found = report(graph, folding={"MVAU_hls_0": {"PE": 2, "SIMD": simd}})
    assert found["predicted"]["interval_cycles"] == 5 * 5 * (6 // 2) * (36 // simd)


def test_a_grouped_convolution_multiplies_only_within_its_groups():
    net = Network(0, INT8, (1, 7, 7, 12))
    graph = net.graph(net.conv(net.x, 24, INT8, window(3, 3), groups=4))
    found = report(graph, folding={"matrix_0": {"PE": 2, "SIMD": 9}})
    assert found["predicted"]["interval_cycles"] == 5 * 5 * 24 * 27 // (2 * 9)


def test_layers_that_a_file_leaves_out_keep_up_with_those_in_it(model):
    found = report(model, folding={"matrix_1": {"PE": 8, "SIMD": 8}})
    assert found["predicted"]["interval_cycles"] == 32


@pytest.mark.parametrize("fps", [1e3, 2e5, 3e6])
def test_a_rate_is_met_with_few_multipliers_even_if_no_factor_divides_the_channels(fps):
    found = report(models.dense(101, 67, 13), target_fps=fps)
    assert found["predicted"]["fps"] >= fps
    first = found["layers"][0]["folding"]
    assert first["PE"] * first["SIMD"] <= 1.3 * 101 * 67 * fps / 100e6 + 1


def test_by_default_a_design_fills_its_part_and_no_more():
    model, intervals = netkiln.read(models.dense(256, 256, 64, bits=8)), []
    for name in ("ecp5-25f", "xc7z020", "xczu7ev"):
        found = report(model, part=name)
        shares = parts.Resources(**found["resources"]).shares(parts.find(name).resources)
        assert 0.6 < max(shares.values()) <= 1
        intervals.append(found["predicted"]["interval_cycles"])
    assert intervals[0] > intervals[1] > intervals[2]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"PE": 40}, r"matrix_1, from MatMul.* cannot take PE 40.* nearest that works is PE 32"),
        ({"SIMD": 0}, "nearest that works is SIMD 1"),
        ({"PE": "4"}, "PE must be a whole number"),
        ({"ram_style": "flash"}, "ram_style must be one of auto, distributed, block, ultra"),
        (7, "'MVAU_hls_1' must be an object"),
    ],
)
def test_an_impossible_setting_is_refused_with_the_nearest_that_works(model, entry, message):
    assert re.search(message, refusal(model, folding={"MVAU_hls_1": entry}))


def test_a_file_that_is_no_folding_of_this_model_is_refused(model, tmp_path):
    (path := tmp_path / "folding.json").write_text('{"MVAU_hls_0": {"PE": 2},}')
    assert f"folding {path}: it is not JSON" in refusal(model, folding=path)
    assert "absent.json: cannot read it" in refusal(model, folding=tmp_path / "absent.json")
    assert "no entry for any layer" in refusal(model, folding={"conv1": {"PE": 2}})


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (models.residual, {"target_fps": 1e8}, "its widest"),
        (models.residual, {"target_fps": 1e5, "folding": {"matrix_1": {"PE": 1}}}, "folding file"),
        (lambda: models.dense(256, 256, bits=8), {"target_fps": 5e7, "part": "xc7z010"}, "not fit"),
        (lambda: models.dense(256, 256, bits=8), {"target_fps": 1e9, "part": "xc7z010"}, "widest"),
    ],
)
def test_an_impossible_rate_is_refused_with_the_layer_and_a_rate_that_works(make, options, cause):
    message = refusal(model := netkiln.read(make()), **options)
    assert cause in message and re.search(r"\w+_\d, from \w+_\d+", message)
    fps = float(re.search(r"target_fps=(\d+(\.\d+)?)", message)[1])
    assert report(model, **options | {"target_fps": fps})["predicted"]["fps"] >= fps


def test_weights_that_a_part_cannot_hold_are_refused_with_a_part_that_can():
    message = refusal(model := netkiln.read(models.dense(1024, 512, bits=8)), part="ecp5-25f")
    assert "even at its slowest" in message and "matrix_0" in message
    assert report(model, part=re.search(r"part=([\w-]+)", message)[1], target_fps=100)


def test_ultraram_is_refused_on_a_part_without_any(model):
    message = refusal(model, folding={"matrix_1": {"ram_style": "ultra"}}, part="xc7z020")
    assert "matrix_1" in message and "ram_style block" in message


def test_explore_writes_foldings_that_build_as_it_predicted(model, tmp_path, capsys):
    model.save(path := tmp_path / "net.onnx")
    with pytest.raises(SystemExit, match="0"):
        main(["explore", str(path), "--json", "-o", str(tmp_path / "out")])
    points = json.loads(capsys.readouterr().out)["points"]
    assert points[0]["cycles"] == 48 * 64 and points[-1]["cycles"] == 1
    found = report(path, folding=tmp_path / "out/point-5.json")
    assert found["predicted"]["interval_cycles"] == points[4]["cycles"]
    assert found["resources"] == points[4]["resources"]
