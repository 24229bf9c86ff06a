"""No false alarms: a sound build of each third-party model passes `verify` and `make check`."""

import subprocess

import pytest

import netkiln
from tests.example import ROOT
from tests.onnx_models import unpacked

MODELS = ROOT.parent / "shared/models"
REFUSED = {"invalid_int8_gemm.onnx", "createml_snacks.mlmodel"}
ON_CPU = [
    f"{kind}/{path.name}"
    for kind in ("onnx", "qonnx", "coreml")
    for path in sorted(MODELS.glob(f"{kind}/*"))
    if path.name not in REFUSED
]
IN_HARDWARE = ["qonnx/tfc_w1a1.onnx", "qonnx/kws_w3a3.onnx", "qonnx/jet_tagger.onnx"]
BUILDS = [(name, "cpu") for name in ON_CPU]
BUILDS += [(name, target) for name in IN_HARDWARE for target in ("dataflow", "accel")]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "target"), BUILDS)
def test_a_sound_build_passes_its_checks(name, target, shared, tmp_path):
    path = unpacked(shared / "models" / name.removesuffix(".gz"), tmp_path)
    verdict = netkiln.verify(path, target)
    assert verdict.ok, str(verdict)
    netkiln.compile(path, target).save(tmp_path / "build")
    made = subprocess.run(["make", "-C", tmp_path / "build", "check"], capture_output=True)
    assert made.returncode == 0, made.stdout + made.stderr
