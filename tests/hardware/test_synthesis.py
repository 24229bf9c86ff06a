import shutil
from pathlib import Path

import numpy as np
import pytest

import netkiln
from netkiln.hardware import images, parts, synthesis
from tests.targets.dataflow.models import dense

DESIGN = {"top": "scaler", "clock": "ap_clk", "clock_mhz": 100}


@pytest.fixture
def scaler(tmp_path):
    (tmp_path / "rtl").mkdir()
    shutil.copy(Path(__file__).parent / "scaler.sv", tmp_path / "rtl")
    (tmp_path / "rtl/files.f").write_text("scaler.sv\n")
    words = np.random.default_rng(0).integers(0, 1 << 16, 1024)
    (tmp_path / "rtl/words.mem").write_text(images.hex_words(words, 16))
    return tmp_path


def test_a_tiny_build_synthesises():
    """It has no marker and never skips, so that every run of the tests has Yosys read our RTL."""
    folding = {"matrix_0": {"PE": 2, "SIMD": 1, "resType": "dsp", "ram_style": "block"}}
    program = netkiln.compile(dense(8, 4, bits=8), "dataflow", folding=folding, part="ecp5-25f")
    found = program.synthesize(route=False)
    assert found["tool"].startswith("Yosys") and found["fits"]
    assert (found["total"]["dsp"], found["total"]["bram36"]) == (2, 0.5)
    assert found["instances"]["u_matrix_0"]["dsp"] == 2


@pytest.mark.synth
@pytest.mark.parametrize("part", ["xc7z020", "ecp5-25f"])
def test_resources_are_counted_for_each_instance(scaler, part):
    found = synthesis.synthesize(scaler, DESIGN, parts.find(part), route=True)
    assert (found["total"]["bram36"], found["total"]["dsp"]) == (0.5, 1)
    assert 300 <= found["total"]["ff"] <= 332
    used = {name: (own["bram36"], own["dsp"]) for name, own in found["instances"].items()}
    assert used == {"weights": (0.5, 0), "multiply": (0, 1)}
    if part == "xc7z020":
        assert found["fmax_mhz"] is None
    else:
        assert 50 < found["fmax_mhz"] < 200
        assert [cell.split(".")[0] for cell in found["critical_path"]] == ["weights", "multiply"]


def test_without_yosys_the_message_names_the_extra(scaler, monkeypatch):
    monkeypatch.setenv("YOSYS", "absent-yosys")
    with pytest.raises(netkiln.Error, match=r"netkiln\[synth\]"):
        synthesis.synthesize(scaler, DESIGN, parts.find("xc7z020"), route=True)
