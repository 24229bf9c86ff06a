"""A model's names stay text in everything that any target writes."""

import csv
import subprocess

import numpy as np
import onnx
import pytest

import netkiln
from netkiln.cli.main import main
from netkiln.driver import targets
from tests.layers import HOSTILE, two_layers
from tests.onnx_models import assert_close, normal, run_onnxruntime
from tests.report.html_tree import parse
from tests.targets.cuda.conftest import emulation, gpu  # noqa: F401

FEED = {f"{HOSTILE}x": normal(1, 16)}


@pytest.fixture
def model(tmp_path):
    path = tmp_path / f"{HOSTILE.replace('/', '')}.onnx"
    onnx.save(two_layers(HOSTILE), path)
    return path


@pytest.mark.parametrize("target", targets.MODULES)
def test_no_name_starts_a_line_of_code_or_an_element_of_the_report(target, model, tmp_path):
    netkiln.compile(model, target).save(folder := tmp_path / "build")
    for path in (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".onnx"):
        assert b"\n#error <script>" not in path.read_bytes(), path
        if path.name == "Makefile" or path.suffix == ".tcl":
            assert "$(error no)" not in path.read_text() and "[exit 9]" not in path.read_text()
    page = parse((folder / "report.html").read_text(encoding="utf-8"))
    assert not page.all("script") and not page.all("img")
    assert page.by_id("interface").rows()[0][1] == HOSTILE.replace("\n", r"\n") + "x"


@pytest.mark.parametrize(
    "target",
    ["cpu", "accel", *(pytest.param(x, marks=pytest.mark.slow) for x in ("cuda", "dataflow"))],
)
def test_the_code_compiles_and_is_right(target, model, request):
    if target == "cuda":
        request.getfixturevalue("gpu")
    assert_close(netkiln.compile(model, target).run(FEED), run_onnxruntime(model, FEED), 0)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "dataflow", "accel"])
def test_make_checks_the_build(target, model, tmp_path):
    netkiln.compile(model, target).save(tmp_path / "build")
    subprocess.run(["make", "-sC", tmp_path / "build", "check"], check=True)


def test_a_csv_file_has_them_as_headings(model, tmp_path):
    np.save(tmp_path / "x.npy", *FEED.values())
    with pytest.raises(SystemExit, match="0"):
        main(["run", str(model), str(tmp_path / "x.npy"), "-o", str(tmp_path / "y.csv")])
    with (tmp_path / "y.csv").open(newline="", encoding="utf-8-sig") as file:
        headings, row = csv.reader(file)
    assert all(HOSTILE in heading for heading in headings)
    assert_close(np.float32([row]), *run_onnxruntime(model, FEED).values(), 0)
