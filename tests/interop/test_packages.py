"""Published packages give their usual answers with only the session class swapped."""

import numpy as np
import onnxruntime
import pytest

import netkiln
from tests.example import ROOT

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore")]


def both_ways(monkeypatch, answer, home=onnxruntime):
    """What `answer` gives with our session, and with the usual one."""
    usual, made = answer(), []

    def session(*arguments, **keywords):
        made.append(netkiln.InferenceSession(*arguments, **keywords))
        return made[-1]

    monkeypatch.setattr(home, "InferenceSession", session)
    ours = answer()
    assert made
    return ours, usual


def test_magika_names_files(monkeypatch):
    from magika import Magika

    names = ("Makefile", "README.md", "docs/report.png", "examples/lenet.py", "pyproject.toml")

    def answer():
        results = Magika().identify_paths([ROOT / name for name in names])
        return [x.output.label for x in results], [x.score for x in results]

    (labels, scores), usual = both_ways(monkeypatch, answer)
    assert labels == usual[0] == ["makefile", "markdown", "png", "python", "toml"]
    assert scores == pytest.approx(usual[1], abs=1e-4)


def test_rapidocr_reads_pages_of_two_sizes(monkeypatch):
    from PIL import Image, ImageDraw
    from rapidocr_onnxruntime import RapidOCR
    from rapidocr_onnxruntime.utils import infer_engine

    def page(size, lines):
        picture = Image.new("RGB", size, "white")
        for i, line in enumerate(lines):
            ImageDraw.Draw(picture).text((20, 20 + 70 * i), line, "black", font_size=36)
        return np.array(picture)

    pages = [page((420, 300), ["Invoice", "Total:1234.50", "Thanks"]), page((260, 330), ["Exit"])]

    def answer():
        reader = RapidOCR()
        return list(zip(*(row for x in pages for row in reader(x)[0]), strict=True))

    (boxes, texts, scores), usual = both_ways(monkeypatch, answer, infer_engine)
    assert texts == usual[1] and {"Invoice", "Thanks", "Exit"} < set(texts)
    assert boxes == usual[0]
    assert scores == pytest.approx(usual[2], abs=1e-4)


def syllables(rate):
    """Silence, two seconds of changing vowels at a gliding pitch, and silence."""
    rng, time = np.random.default_rng(0), np.arange(2 * rate) / rate
    pitch = 125 + 25 * np.sin(4 * time) - 10 * time
    vowels = np.array([(730, 1090, 2440), (270, 2290, 3010), (570, 840, 2410), (530, 1840, 2480)])
    formants = [np.interp(time, np.arange(9) / 4, np.resize(x, 9)) for x in vowels.T]
    voice = sum(
        np.sin(2 * np.pi * k * pitch.cumsum() / rate) / k / (1 + ((k * pitch - x) / 80) ** 2)
        for k in range(1, 26)
        for x in formants
    )
    sound = np.pad(voice * (1.1 + np.cos(8 * np.pi * time)) / 4, rate)
    return np.float32(sound + 1e-3 * rng.standard_normal(sound.size))


@pytest.mark.parametrize(("opset", "rates"), [(16, (16000, 8000)), (15, (16000,))])
def test_silero_vad_finds_speech(monkeypatch, opset, rates):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    def answer():
        model = load_silero_vad(onnx=True, opset_version=opset)
        sounds = [(torch.from_numpy(syllables(rate)), rate) for rate in rates]
        spans = [get_speech_timestamps(x, model, sampling_rate=rate) for x, rate in sounds]
        batches = [model.audio_forward(torch.stack([x, x.flip(0)]), rate) for x, rate in sounds]
        return spans, torch.cat(batches).numpy()

    (spans, chances), usual = both_ways(monkeypatch, answer)
    assert spans == usual[0] and spans[0]
    np.testing.assert_allclose(chances, usual[1], atol=1e-4)
