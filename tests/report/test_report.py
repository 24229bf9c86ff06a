import json
import pickle
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

import netkiln
from netkiln.driver import outline, profiling, targets
from netkiln.runtime import folder
from netkiln.runtime.native import NativeRunner
from tests.layers import HOSTILE, two_layers
from tests.onnx_models import make_model, node, normal
from tests.report.html_tree import parse


def page_of(program, path, **more):
    program.save(path, **more)
    return parse((path / "report.html").read_text(encoding="utf-8"))


@pytest.mark.parametrize("target", targets.MODULES)
def test_every_build_has_a_page_that_stands_alone(target, tmp_path):
    program = netkiln.compile(two_layers(), target)
    page = page_of(program, tmp_path)
    assert len(page.by_id("layers").rows()) == len(program.report["layers"])
    assert any("make_p1" in row["sources"] for row in program.report["layers"])
    drawn = page.by_id("graph").text
    assert 0 < drawn.index("float32[1, 16]") < drawn.index("make_p1") < drawn.index("make_p2")
    first, second = page.by_id("weights").rows()
    assert first[:5] == ["make_p1", "16 × 8", "128", first[3], "8 signed"]  # noqa: RUF001
    assert (first[6], second[6]) == ("50.0%", "0.0%")
    assert ("Passed" if target in ("cpu", "reference") else "Not run") in page.text
    places = {f"#{element.attributes.get('id')}" for element in page.inside}
    assert {link.attributes.get("href", "#None") for link in page.all("a")} <= places
    assert not any("src" in x.attributes or x.tag in ("script", "link") for x in page.inside)


@pytest.mark.parametrize("target", targets.HARDWARE)
def test_hardware_shows_its_bottleneck_its_share_of_the_part_and_the_host(target, tmp_path):
    program = netkiln.compile(two_layers(), target)
    page, report = page_of(program, tmp_path), program.report
    slowest = max(report["layers"], key=lambda row: row["cycles"])
    name, _, cycles, _ = page.by_id("bottleneck").rows()[0]
    assert (name, cycles) == (slowest["name"], f"{slowest['cycles']:,}")
    luts, there = report["resources"]["lut"], {"xczu3eg": 70_560, "xc7z020": 53_200}[report["part"]]
    expected = ["LUT", f"{luts:,}", f"{there:,}", f"{luts / there:.1%}", ""]
    assert page.by_id("resources").rows()[0] == expected
    assert [name for name, _ in page.by_id("host_reasons").rows()] == report["host_nodes"]


def test_two_readers_of_one_tensor_are_drawn_side_by_side():
    nodes = [node("Conv", ["x", w], [f"by_{w}"], f"conv_{w}") for w in "ab"]
    nodes.append(node("Add", ["by_a", "by_b"], ["y"], "join"))
    weights = {"a": normal(2, 3, 1, 1), "b": -normal(2, 3, 1, 1)}
    graph = netkiln.read(make_model(nodes, {"x": [1, 3, 4, 4]}, weights=weights))
    steps = outline.of(graph, graph)["steps"]
    reads = {step["name"]: {steps[i]["name"] for i in step["reads"]} for step in steps}
    assert reads["conv_a"] == reads["conv_b"] == {"x"} and reads["join"] == {"conv_a", "conv_b"}


def test_a_wrong_result_is_on_the_page(tmp_path, monkeypatch):
    monkeypatch.setattr(NativeRunner, "run", lambda *_: {"y": np.zeros((1, 4), np.float32)})
    page = page_of(netkiln.compile(two_layers()), tmp_path)
    assert "Failed" in page.text and "but should be" in page.by_id("verification").text


def test_a_call_that_was_held_up_does_not_name_the_bottleneck():
    rounds = iter([[0.3, 0.002], [0.2, 0.002], [0.001, 0.1], [0.1, 0.002], [0.1, 0.003]])
    assert profiling.layer_seconds(lambda _: next(rounds), {}, 0) == [0.001, 0.002]


def test_a_verification_lists_its_stages_and_outlives_a_load(tmp_path):
    result = netkiln.verify(two_layers(), "cpu")
    page = page_of(netkiln.compile(two_layers()), tmp_path / "first", verification=result)
    stages = [row[0] for row in page.by_id("verification").rows()]
    assert stages == [*(row.stage for row in result.rows), "check vectors"]
    assert page_of(netkiln.load(tmp_path / "first"), tmp_path / "second") == page


def test_a_pickled_program_saves_a_whole_page(tmp_path):
    page = page_of(pickle.loads(pickle.dumps(netkiln.compile(two_layers()))), tmp_path)
    assert "make_p1" in page.by_id("graph").text and "Passed" in page.text
    assert "report.html" in json.loads((tmp_path / "manifest.json").read_text())["files"]


@pytest.mark.parametrize("target", ["cpu", "dataflow", "accel"])
def test_only_measured_times_differ_between_two_builds(target, tmp_path, monkeypatch):
    builds = []
    for name in ("first", "second"):
        netkiln.compile(two_layers(), target).save(tmp_path / name)
        builds.append(folder.read(tmp_path / name))
        monkeypatch.setenv("NETKILN_CACHE", str(tmp_path / "cache"))
    differing = {name for name in builds[0] if builds[0][name] != builds[1][name]}
    assert differing <= ({"report.html"} if target == "cpu" else set())


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.parametrize("target", ["cpu", "dataflow"])
def test_a_browser_draws_the_page_and_keeps_names_as_text(target, tmp_path):
    written = page_of(netkiln.compile(two_layers(HOSTILE), target), tmp_path / "build")
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking"]
    offline += ["--no-proxy-server", "--disable-component-update"]
    flags = ["--headless", "--no-sandbox", f"--user-data-dir={tmp_path / 'profile'}", *offline]
    shown = [f"--screenshot={tmp_path / 'page.png'}", "--window-size=1400,1400", "--dump-dom"]
    address = (tmp_path / "build/report.html").as_uri()
    done = subprocess.run(["chromium", *flags, *shown, address], capture_output=True, check=True)
    built = parse(done.stdout.decode())
    assert [x.tag for x in built.inside if x.tag != "tbody"] == [x.tag for x in written.inside]
    assert "<script>alert(1)</script>" in built.by_id("graph").text
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB"))
    assert (pixels == (0xE0, 0x7B, 0x1A)).all(axis=2).sum() > 1000  # The bottleneck's two bars.
