"""Builds that were saved long ago, or changed by hand since."""

import json
import tarfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import netkiln
from netkiln.cli.main import main
from netkiln.driver import targets
from tests.layers import two_layers
from tests.onnx_models import assert_close, normal
from tests.targets.cuda.conftest import emulation, gpu  # noqa: F401

#: `two_layers` as each target saved it in format 1, with ONNX Runtime's outputs. The pages and the
#: files for a board are emptied. It never changes: a new format gets an archive beside it.
FROZEN = Path(__file__).with_name("frozen") / "format-1.tar.xz"
SLOW = [pytest.param(target, marks=pytest.mark.slow) for target in ("cuda", "dataflow")]


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    with tarfile.open(FROZEN) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("target", targets.MODULES)
def test_a_frozen_build_opens_and_saves_again(target, frozen, tmp_path):
    program = netkiln.load(frozen / target)
    assert (program.target, str(program.inputs["x"])) == (target, "float32[1, 16]")
    program.save(tmp_path)
    assert netkiln.load(tmp_path).report == program.report


@pytest.mark.parametrize("target", ["cpu", "accel", "reference", *SLOW])
def test_a_frozen_build_runs(target, frozen, request):
    if target == "cuda":
        request.getfixturevalue("gpu")
    sample = np.load(frozen / "samples.npz")
    assert_close(netkiln.load(frozen / target).run_many({"x": sample["x"]})["y"], sample["y"], 0)


def keys_of(value, path=()):
    """The path of every key, but only in the first item of a list."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield (*path, key)
            yield from keys_of(item, (*path, key))
    elif isinstance(value, list) and value:
        yield from keys_of(value[0], (*path, 0))


@pytest.mark.parametrize("name", ["manifest.json", "report.json"])
@pytest.mark.parametrize("target", ["cpu", "accel"])
def test_a_build_that_lost_any_key_works_or_gets_a_message(target, name, tmp_path):
    netkiln.compile(two_layers(), target).save(tmp_path)
    text, x = (tmp_path / name).read_text(), normal(1, 16)
    for *path, last in keys_of(json.loads(text)):
        inner = fields = json.loads(text)
        for key in path:
            inner = inner[key]
        if path == ["files"]:
            continue
        del inner[last]
        (tmp_path / name).write_text(json.dumps(fields))
        with pytest.raises(SystemExit, match=r"^[02]$"):
            main(["inspect", str(tmp_path)])
        with suppress(netkiln.Error):
            assert netkiln.load(tmp_path)(x).shape == (1, 4)
