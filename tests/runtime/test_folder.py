import json
import multiprocessing
import os
import signal
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from netkiln.ir import Range, TensorType, dims
from netkiln.ir.errors import BuildError
from netkiln.ir.files import atomic_write
from netkiln.runtime import folder
from netkiln.runtime.build import Build

INPUTS = {
    'the "ids"': TensorType(np.int64, (dims.size("batch"), 7), Range(0, 9)),
    "x": TensorType(ml_dtypes.bfloat16, ()),
}
REPORT = {"model": "m", "target": "cpu", "tolerance": 1e-4, "layers": []}


def files(**contents):
    outputs = {"y": TensorType(np.float32, (dims.size("batch") * 2,))}
    return folder.assemble(Build(contents, {"entry": "f"}, REPORT), "cpu", INPUTS, outputs)


def listing(path):
    return {p.relative_to(path).as_posix(): p.read_bytes() for p in path.rglob("*") if p.is_file()}


@pytest.fixture
def saved(tmp_path):
    folder.publish(tmp_path / "out", files(source="old", weights=b"1234"))
    return tmp_path / "out"


def test_the_manifest_keeps_the_signature(saved):
    written = json.loads((saved / "manifest.json").read_text())
    assert written["format_version"] == 1
    assert written["signature"]["inputs"][0]["shape"] == ["batch", 7]
    assert written["signature"]["outputs"][0]["shape"] == ["2*batch"]
    assert folder.Manifest.read(saved).inputs == INPUTS


def test_a_new_build_replaces_the_old_and_keeps_the_users_files(saved):
    (saved / "mine").mkdir()
    (saved / "mine" / "source").write_text("precious")
    folder.publish(saved, files(source="new"))
    assert listing(saved) == files(source="new") | {"mine/source": b"precious"}
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_a_folder_that_is_not_a_build_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text('{"format_version": 1}')
    with pytest.raises(BuildError, match="not a build"):
        folder.publish(tmp_path, files())
    assert list(listing(tmp_path)) == [name]


def test_a_users_file_inside_a_build_is_not_overwritten(saved):
    (saved / "main").write_text("precious")
    with pytest.raises(BuildError, match="would replace main"):
        folder.publish(saved, files(main="generated"))


def test_an_interrupted_save_leaves_the_old_build(saved, monkeypatch):
    def write(place, contents):
        (place / "source").write_text("half")
        raise KeyboardInterrupt

    before = listing(saved.parent)
    monkeypatch.setattr(folder, "write", write)
    with pytest.raises(KeyboardInterrupt):
        folder.publish(saved, files(source="new"))
    assert listing(saved.parent) == before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("weights", "12", "weights is damaged: it has 2 bytes, not 4"),
        ("source", None, "cannot read .*source"),
        ("report.json", "{", "report.json is damaged"),
        ("report.json", "{}", "report.json is damaged: it lacks 'model'"),
        ("report.json", json.dumps(REPORT | {"layers": [{"name": 1}]}), "'name' should be a str"),
        ("manifest.json", None, "no manifest.json"),
        ("manifest.json", "", "not a netkiln manifest"),
        ("manifest.json", "[]", "not a netkiln manifest"),
        ("manifest.json", '{"generator": "netkiln", "format_version": 99}', "newer netkiln"),
    ],
)
def test_damage_is_named(saved, name, content, message):
    (saved / name).unlink()
    if content is not None:
        (saved / name).write_text(content)
    with pytest.raises(BuildError, match=message):
        folder.read(saved)


def test_a_users_open_file_outlives_a_save(saved):
    with (saved / "log.txt").open("w") as log:
        folder.publish(saved, files(source="new"))
        log.write("written afterwards")
    assert (saved / "log.txt").read_text() == "written afterwards"


def test_an_edited_file_is_kept_and_named(saved):
    for number, text in enumerate(["tuned", "tuned again"], 1):
        (saved / "source").write_text(text)
        with pytest.warns(UserWarning, match=f"kept the earlier source in .*backup/{number}"):
            folder.publish(saved, files(source="new"))
    kept = {"backup/1/source": b"tuned", "backup/2/source": b"tuned again"}
    assert listing(saved) == files(source="new") | kept


def test_an_edit_that_the_new_build_has_too_needs_no_backup(saved):
    (saved / "source").write_text("new")
    folder.publish(saved, files(source="new"))
    assert listing(saved) == files(source="new")


def test_what_make_made_of_the_earlier_build_goes(tmp_path):
    sources = dict.fromkeys(["Makefile", "net.h", "host/1/Makefile", "host/1/host.h"], "")
    folder.publish(tmp_path / "out", files(**sources))
    made = ["libnet.a", "obj/a.o", "host/1/libhost.a", "host/1/obj/b.o", "libmine.a"]
    folder.write(tmp_path / "out", dict.fromkeys(made, "made"))
    folder.publish(tmp_path / "out", files(Makefile=""))
    left = {path.name for path in (tmp_path / "out").iterdir()}
    assert left == {*files(Makefile=""), "libmine.a"}


def test_a_bitstream_is_moved_aside_only_when_the_rtl_changes(tmp_path):
    folder.publish(tmp_path, files(**{"rtl/top.sv": "a", "program.bin": b"1"}))
    folder.write(tmp_path, {"board/netkiln.bit": "hours of work"})
    folder.publish(tmp_path, files(**{"rtl/top.sv": "a", "program.bin": b"2"}))
    assert (tmp_path / "board/netkiln.bit").exists()
    with pytest.warns(UserWarning, match="netkiln.bit"):
        folder.publish(tmp_path, files(**{"rtl/top.sv": "b"}))
    assert list(tmp_path.rglob("*.bit")) == [tmp_path / "backup/1/board/netkiln.bit"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("renames", [0, 1, 2])
def test_the_next_save_clears_up_after_a_killed_one(saved, renames):
    def save_until_killed():
        rename, left = Path.rename, iter(range(renames, -1, -1))

        def step(path, target):
            if renames:
                rename(path, target)
            if next(left) <= 1:
                os.kill(os.getpid(), signal.SIGKILL)

        Path.rename = step
        folder.publish(saved, files(source="killed"))

    (saved / "mine").write_text("precious")
    child = multiprocessing.get_context("fork").Process(target=save_until_killed)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL and list(saved.parent.glob(".netkiln-*"))
    folder.publish(saved, files(source="new"))
    assert listing(saved) == files(source="new") | {"mine": b"precious"}
    assert list(saved.parent.iterdir()) == [saved]


def test_a_save_in_progress_and_a_users_hidden_folder_are_left_alone(saved):
    folder.write(saved.parent, {".netkiln-cache/entry": "mine"})
    with atomic_write(saved.parent / "result.txt") as other:
        other.write_text("half")
        folder.publish(saved, files(source="new"))
    assert (saved.parent / "result.txt").exists() and (saved.parent / ".netkiln-cache").exists()
