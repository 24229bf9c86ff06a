"""A small seeded slice of `make mutants`, and the other half of its claim: sound builds pass."""

import gzip
import subprocess
from pathlib import Path

import onnx
import pytest

import netkiln
from netkiln.api.program import verify_build
from tests.mutants import faults
from tests.mutants.subjects import SHARED, SUBJECTS
from tests.mutants.trial import Bench

#: The product must refuse these.
REFUSED = ("invalid_int8_gemm.onnx", "createml_snacks.mlmodel")
MODELS = [
    f"{kind}/{path.name}"
    for kind in ("onnx", "qonnx", "coreml")
    for path in sorted(SHARED.glob(f"models/{kind}/*"))
    if path.name not in REFUSED
]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_every_check_notices_faults_in_a_masked_model(tmp_path):
    [subject] = (x for x in SUBJECTS if str(x) == "cpu masked")
    mutants = [*Bench(subject, tmp_path).mutants(faults.weights, 3)]
    assert [mutant.missed_by for mutant in mutants] == [[]] * 3


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_sound_build_of_a_real_model_passes_every_check(name, shared, tmp_path):
    model = Path(shared, "models", name)
    if model.suffix == ".gz":
        model = onnx.load_from_string(gzip.decompress(model.read_bytes()))
    netkiln.compile(model, threads=1).save(tmp_path)
    made = subprocess.run(["make", "-sC", tmp_path, "check"], capture_output=True, text=True)
    assert made.returncode == 0, made.stdout + made.stderr
    assert (tmp_path / "check/vectors.bin").stat().st_size < 3 << 20
    for result in verify_build(netkiln.load(tmp_path)), netkiln.verify(model, threads=1):
        assert result.ok, result.first_difference
