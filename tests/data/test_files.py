"""Inputs as people have them, and outputs."""

import csv
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import netkiln
from netkiln.cli.main import main
from netkiln.data import coercion, datasets, files
from netkiln.ir import TensorType, dims
from netkiln.ir.features import PLAIN, Classifier, Features, Picture
from tests.coreml_models import builder

ROWS = np.array([[1.5, -2, 3e-3], [4, 0.25, 1200.5]], np.float32)
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
PLANES = PIXELS.transpose(2, 0, 1)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def taking(*shape, dtype=np.float32):
    return {"x": TensorType(dtype, tuple(dims.size(n) if isinstance(n, str) else n for n in shape))}


def read(name, text, inputs=None):
    Path(name).write_bytes(text.encode())
    return files.read_feed([name], inputs or taking("n", 3))


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,3e-3\n4,0.25,1200.5",
        '\ufeffa,"b, c",d\r\n"1.5", -2 ,.003\r\n\r\n4,0.25,1200.5\r\n,,\r\n',
        "Readings;;\n\na;b;c;\n1,5;-2;0,003;\n4;0,25;1200,5;\n",
        "# a b c\n1.5 -2  3e-3\n4 0.25 1200.5\n",
        "a\tb\tc\n1.5\t-2\t3e-3\n4\t0.25\t1200.5\n",
        ",0,1,2\n0,1.5,-2,3e-3\n1,4,0.25,1200.5\n",
        "0,1,2\n1.5,-2,3e-3\n4,0.25,1200.5\n",
        "name,a,b,c,note\nfirst,1.5,\u22122,3e-3,\nsecond,4,0.25,1200.5,checked\n",
        "a,b,c,label\nkg,m,s,\n1.5,-2,3e-3,0\n4,0.25,1200.5,1\n# the end; 2 rows\n",
    ],
    ids=["bare", "excel", "european", "savetxt", "tabs", "pandas", "no-index", "notes", "units"],
)
def test_csv_as_it_is_saved(text):
    np.testing.assert_array_equal(read("x.csv", text)["x"], ROWS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b,c\n0,1,2\n1.5,2.5,3.5\n", [[0, 1, 2], [1.5, 2.5, 3.5]]),
        ("a,b,c\n0,1,2\n3,4,5\n", [[0, 1, 2], [3, 4, 5]]),
        ("a,b\n0,1\n1,0\n", [[0, 1], [1, 0]]),
        ("x\n0\n1\n", [[0], [1]]),
        ("colour,a,b\n#blue,1,2\nred,3,4\n#remark\n# 5,6\n", [[1, 2], [3, 4]]),
        ("id,a,b\n7,1,2\n8,3,4\n", [[1, 2], [3, 4]]),
        ("a,b,sample_id\n1,2,7\n3,4,8\n", [[1, 2], [3, 4]]),
        ("user_id,item_id\n1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("Unnamed: 0,a,b\n0,1,2\n1,3,4\n", [[1, 2], [3, 4]]),
        (",0,1\n0,1,2\n1,3,4\n", [[1, 2], [3, 4]]),
        ("0,1,label\n1,2,0\n3,4,1\n", [[1, 2], [3, 4]]),
        ("a,b\nkg,-\n1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("a,b,checked\n1,2,true\n3,4,false\n", [[1, 2], [3, 4]]),
        ("a,b\n1/s,1/m\n1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("2024 readings\n2m_wind,10m_wind\n1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("# a,b\n1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("400nm,410nm\n1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("# version 2\n1 2 3\n", [[1, 2, 3]]),
        ("Readings\n1,2\n3,4\n", [[1, 2], [3, 4]]),
        ('x\n"1,5"\n"2,25"\n', [[1.5], [2.25]]),
    ],
)
def test_no_sample_is_dropped_and_no_id_becomes_a_feature(text, expected):
    inputs = {"features": taking("n", len(expected[0]))["x"]}
    assert read("x.csv", text, inputs)["features"].tolist() == expected


def test_csv_columns_go_to_the_inputs_that_they_name():
    inputs = {"age": TensorType(np.int64, (dims.size("n"),)), "x": taking("n")["x"]}
    feed = read("x.csv", "x,note,age\n0.5,hello,30\n1.5,,41\n", inputs)
    assert {name: x.tolist() for name, x in feed.items()} == {"age": [30, 41], "x": [0.5, 1.5]}


def test_a_feature_may_be_headed_with_the_name_of_the_whole_input():
    assert read("x.csv", "x,y,z\n1,2,3\n4,5,6\n7,8,9\n")["x"].ravel().tolist() == [*range(1, 10)]
    assert read("x.csv", "t,x\n1,2\n4,5\n7,8\n")["x"].tolist() == [[2, 5, 8]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("x.csv", "1,2,3\n4,,6\n", "line 2, column 2: expected a number, not nothing"),
        ("x.csv", "1,2,3\n#DIV/0!,5,6\n", "line 2, column 1: expected a number, not '#DIV/0!'"),
        ("x.csv", "a,b,c\n1,,3\n4,,6\n", "line 2, column 2: expected a number, not nothing"),
        ("x.csv", "1,2,3\n4,5\n", "line 2, column 3"),
        ("x.csv", "a,b,c\n1,2,three\n", "line 2, column 3: expected a number, not 'three'"),
        ("x.csv", "1;2;1,200\n", "comma in '1,200' is ambiguous"),
        ("x.csv", "1;2;3\n4;5;1.200\n", "line 2, column 3: the point in '1.200' is ambiguous"),
        ("x.csv", "0,1,2\n3,4,5\n", "header or a sample"),
        ("x.csv", "a,b,c\n#N/A,#N/A,#N/A\n1,2,3\n", "line 2, column 1: .* not '#N/A'"),
        ("x.csv", "NA,NA,NA\n1,2,3\n", "line 1, column 1: .* not 'NA'"),
        ("x.csv", "name,a,b,c\nbob,null,null,null\neve,1,2,3\n", "line 2, column 2"),
        ("x.csv", "a,b,c\n5%,6%,7%\n1,2,3\n", "line 2, column 1: .* not '5%'"),
        ("x.csv", "a,b,c\nTRUE,FALSE,TRUE\n1,2,3\n", "line 2, column 1: .* not 'TRUE'"),
        ("x.csv", "a,b,c\nnone,none,none\n1,2,3\n", "line 2, column 1: .* not 'none'"),
        ("x.csv", "a;b;c\n1;2;3\n#NV;#NV;#NV\n4;5;6\n", "line 3, column 1: .* not '#NV'"),
        ("x.csv", "a,b,c\n-,-,-\n1,2,3\n", "line 2, column 1: .* not '-'"),
        ("x.csv", "a,b,c\n\\N,\\N,\\N\n1,2,3\n", "line 2, column 1"),
        ("x.csv", "a,b,c\nna,na,na\n1,2,3\n", "line 2, column 1: .* not 'na'"),
        ("x.csv", "a\n$5\n6\n", "line 2, column 1: .* not '\\$5'"),
        ("x.csv", "a,b,c\n1,2,3\n,,\n4,5,6\n", "line 3: every cell of this sample is empty"),
        ("x.csv", 'a\n1.5\n""\n3.5\n', "line 3: expected a number, not nothing"),
        ("x.csv", "#1.5,2,3\n4,5,6\n", "line 1, column 1: .* not '#1.5'"),
        ("x.csv", "id,a,b,c\n7,1,2,#N/A\n8,4,5,#N/A\n", "line 2, column 4: .* not '#N/A'"),
        ("x.csv", "key,a,b,c\n7,1,2,NA\n8,4,5,NA\n", "line 2, column 4: .* not 'NA'"),
        ("x.csv", "id,a,b,sex\n7,1,2,m\n8,4,5,f\n", "line 2, column 4: .* not 'm'"),
        ("x.csv", "row_id,a,b,sex\n7,1,2,m\n8,4,5,f\n", "2 columns of features.*'row_id', 'sex'"),
        ("x.csv", "id,a,b\n7,1,2\n8,4,5\n", "2 columns of features, but the model takes 3"),
        ("x.csv", "x\n1,5\n2,25\n", "line 2 has 2 cells, but the header has 1"),
        ("x.csv", "a,b\n1,5,2,25\n", "line 2 has 4 cells, but the header has 2"),
        ("x.csv", "0,1\n1.5,2.5\n3.5,4.5\n", "line 1: 0, 1 may be pandas' header or a sample"),
        ("x.csv", "0\n1.5\n3.5\n", "line 1: 0 may be pandas' header or a sample"),
        ("x.csv", "name,a,b,c\nbob,1,2,3\nTotal,1,2,3\n", "line 3: 'Total' heads a summary"),
        ("x.csv", "name,a,b\n# blue,1,2\nred,3,4\n", "line 2 may be a comment or a sample"),
        ("x.csv", "red;3;4\n# blue;1;2\n", "line 2 may be a comment or a sample"),
        ("x.csv", "a,b\n5kg,3kg\n1,2\n", "line 2: '5kg' may be a heading or a sample"),
        ("x.csv", "name,a,b\nbob,5.5 kg,-3m/s\neve,1,2\n", "line 2: '5.5 kg' may be a heading"),
        ("x.csv", "x,x\n1,2\n", "two columns headed 'x'"),
        ("x.json", '{"x": [1, 2, 3], "x": [4, 5, 6]}', "gives 'x' twice"),
        ("x.csv", "a,b,c\n", "no row of numbers"),
        ("x.json", "[[1, 2, 3], [4, 5]]", "lists differ in length"),
        ("x.json", "[[1, null, 3]]", "null where a number should be"),
        ("x.json", "[[1, 2, 3]", "not a readable .json file"),
    ],
)
def test_doubtful_text_is_explained(name, text, message):
    with pytest.raises(netkiln.Error, match=message):
        read(name, text)


def test_json_is_lists_or_lists_by_name():
    for value in (ROWS.tolist(), {"x": ROWS.tolist(), "note": "ignored"}):
        np.testing.assert_array_equal(read("x.json", json.dumps(value))["x"], ROWS)


@pytest.mark.parametrize(
    ("given", "wanted", "shape", "many"),
    [
        ((3,), (1, 3), (1, 3), False),
        ((5, 3), (1, 3), (5, 1, 3), True),
        ((5, 3), ("n", 3), (5, 3), False),
        ((5, 1, 3), ("n", 3), (5, 1, 3), True),
        ((4, 6), (1, 1, 4, 6), (1, 1, 4, 6), False),
        ((5, 4, 6), ("n", 1, 4, 6), (5, 1, 4, 6), False),
        ((5, 1, 4, 6), (1, 24), (5, 1, 24), True),
        ((1, 4, 6, 3), (1, 3, 4, 6), (1, 4, 6, 3), False),
    ],
)
def test_one_sample_or_many(given, wanted, shape, many):
    feed, found = coercion.one_or_many({"x": np.zeros(given)}, taking(*wanted))
    assert (feed["x"].shape, found) == (shape, many)


def test_a_picture_follows_the_inputs_layout_and_size():
    Image.fromarray(PIXELS).save("x.PNG")
    np.testing.assert_array_equal(
        files.read_feed(["x.PNG"], taking("n", 3, 4, 6))["x"], PLANES[None]
    )
    np.testing.assert_array_equal(files.read_feed(["x.PNG"], taking("h", "w", 3))["x"], PIXELS)
    Image.new("RGB", (90, 50), (10, 20, 30)).save("flat.png")
    blue_first = Features({"x": Picture("BGR")})
    assert (files.read_feed(["flat.png"], taking(3, 4, 6), blue_first)["x"].T == [30, 20, 10]).all()
    with pytest.raises(netkiln.Error, match="not shaped like one"):
        files.read_feed(["x.PNG"], taking(7))


def test_a_row_of_features_takes_only_a_picture_of_that_many_pixels():
    Image.fromarray(PLANES[0]).save("x.png")
    np.testing.assert_array_equal(
        files.read_feed(["x.png"], taking("n", 24))["x"], [PLANES[0].ravel()]
    )
    with pytest.raises(netkiln.Error, match="has 24 pixels"):
        files.read_feed(["x.png"], taking(1, 784))


@pytest.mark.parametrize("arguments", [["set"], ["set/a.png", "set/b.png"]])
def test_run_labels_each_of_many_pictures(capsys, arguments):
    net = builder({"x": (3, 1, 1)}, mode="classifier")
    net.set_pre_processing_parameters(["x"])
    net.add_softmax("softmax", "x", "y")
    net.set_class_labels(["red", "green", "blue"])
    Path("m.mlmodel").write_bytes(net.spec.SerializeToString())
    Path("set").mkdir()
    for name, color in (("a", "blue"), ("b", "red")):
        Image.new("RGB", (5, 4), color).save(f"set/{name}.png")
    with pytest.raises(SystemExit, match="0"):
        main(["run", "m.mlmodel", *arguments, "--target", "reference"])
    assert capsys.readouterr().out.split()[-4:] == ["set/a.png", "blue", "set/b.png", "red"]


def test_palettes_alpha_depth_and_rotation_give_the_picture_as_it_is_seen():
    image, exif = Image.fromarray(PIXELS), Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save("turned.png", exif=exif)
    image.convert("P", palette=Image.Palette.ADAPTIVE).save("palette.png")
    alpha = np.where(np.arange(6) < 3, 255, 0).astype(np.uint8) * np.ones((4, 1), np.uint8)
    Image.fromarray(np.dstack([PIXELS, alpha])).save("alpha.png")
    Image.fromarray(PLANES[0].astype(np.uint16) * 257).save("deep.png")
    seen = {
        "turned": PLANES,
        "palette": PLANES,
        "alpha": np.where(alpha, PLANES, 255),
        "deep": PLANES[[0, 0, 0]],
    }
    for name, planes in seen.items():
        np.testing.assert_array_equal(
            files.read_feed([f"{name}.png"], taking(3, 4, 6))["x"], planes
        )


@pytest.mark.parametrize("name", ["x.pgm", "x.png", "x.tif"])
def test_a_picture_of_16_bits_keeps_its_fractions(name):
    levels = np.random.default_rng(1).integers(0, 1 << 16, (4, 6), np.uint16)
    Image.fromarray(levels).save(name)
    read = files.read_feed([name], taking(1, 4, 6))["x"]
    np.testing.assert_allclose(read[0], levels / 65535 * 255, rtol=1e-6)
    raw = files.read_feed([name], taking(3, 4, 6, dtype=np.uint8))["x"]
    np.testing.assert_array_equal(raw, [np.rint(levels / 257)] * 3)
    with pytest.raises(netkiln.Error, match="has 16 bits; give the model its uint16 numbers"):
        files.read_feed([name], taking(1, 4, 6, dtype=np.uint16))


@pytest.mark.parametrize(("scale", "dtype"), [(1 / 255, "f4"), (40.5, "f4"), (-300, "i4")])
def test_a_float_or_32_bit_picture_keeps_its_numbers_or_is_refused(scale, dtype):
    numbers = (PLANES[0] * np.float32(scale)).astype(dtype)
    Image.fromarray(numbers).save("x.tif")
    np.testing.assert_array_equal(files.read_feed(["x.tif"], taking(1, 4, 6))["x"], [numbers])
    with pytest.raises(netkiln.Error, match=r"x\.tif holds numbers from .* whole pixels"):
        files.read_feed(["x.tif"], taking(1, 4, 6, dtype=np.uint8))
    with pytest.raises(netkiln.Error, match="whole pixels from 0 to 255"):
        files.read_feed(["x.tif"], taking(1, 4, 6), Features({"x": Picture("L")}))


@pytest.mark.parametrize("name", ["x.tif", "x.gif", "x.png", "x.webp"])
def test_a_file_of_several_pictures_is_refused(name):
    Image.fromarray(PIXELS).save(name, save_all=True, append_images=[Image.fromarray(~PIXELS)])
    with pytest.raises(netkiln.Error, match="has 2 pages or frames"):
        files.read_feed([name], taking(3, 4, 6))


@pytest.mark.parametrize(
    "image",
    [
        b"P1 3 2 0 1 0 # Plain\n1 1 0\n",
        b"P2 3 2 255 1 2 3 4 5 6\n",
        b"P4 3 2 \x40\xc0",
        b"P5 3 2 255 P5 P5 ",
        b"P5 3 2 1023 " + bytes([1, 2] * 6),
        b"P6 3 2 255 " + b"P6 " * 6,
        b"P6 3 2 65535 " + b"P6 " * 12,
    ],
    ids=["plain-bits", "plain", "bits", "grey", "deep-grey", "colour", "deep-colour"],
)
def test_netpbm_images_that_follow_one_another_are_refused(image):
    inputs = taking(3, 2, 3, dtype=np.uint8)
    Path("x.pnm").write_bytes(image + b"\n")
    assert files.read_feed(["x.pnm"], inputs)["x"].shape == (3, 2, 3)
    Path("x.pnm").write_bytes(image * 2)
    with pytest.raises(netkiln.Error, match="holds several images"):
        files.read_feed(["x.pnm"], inputs)


def deep_colours(name, levels):
    """A file of 4 by 6 pixels, in 16-bit RGB, which Pillow cannot write."""
    rows = [row.astype(">u2").tobytes() for row in levels]
    if name == "x.ppm":
        return b"P6 6 4 65535 " + b"".join(rows)
    if name == "x.tif":
        tags = {256: 6, 257: 4, 258: 16, 262: 2, 273: 8, 277: 3, 279: 144}
        entries = b"".join(struct.pack(">HHIH2x", tag, 3, 1, n) for tag, n in tags.items())
        return b"MM\0*" + struct.pack(">I144sH", 152, b"".join(rows), 7) + entries + bytes(4)
    header = b"IHDR" + struct.pack(">II5B", 6, 4, 16, 2, 0, 0, 0)
    chunks = header, b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)), b"IEND"
    framed = (struct.pack(f">I{len(x)}sI", len(x) - 4, x, zlib.crc32(x)) for x in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("name", ["x.ppm", "x.png", "x.tif"])
def test_colours_of_16_bits_go_only_to_a_model_that_takes_bytes(name):
    levels = np.random.default_rng(1).integers(0, 1 << 16, (4, 6, 3))
    Path(name).write_bytes(deep_colours(name, levels))
    for dtype, features in ((np.uint8, PLAIN), (np.float32, Features({"x": Picture("RGB")}))):
        planes = files.read_feed([name], taking(3, 4, 6, dtype=dtype), features)["x"]
        np.testing.assert_allclose(planes.transpose(1, 2, 0), levels / 257, atol=1)
    for dtype in (np.float32, np.uint16):
        with pytest.raises(netkiln.Error, match=r"channels of 16 bits.* as \.npy"):
            files.read_feed([name], taking(3, 4, 6, dtype=dtype))
    Image.fromarray(PIXELS).save(name)
    np.testing.assert_array_equal(files.read_feed([name], taking(3, 4, 6))["x"], PLANES)


def test_a_cameras_second_image_is_ignored():
    grey, black = Image.new("RGB", (6, 4), "grey"), Image.new("RGB", (6, 4))
    grey.save("x.jpg", "MPO", save_all=True, append_images=[black])
    assert (files.read_feed(["x.jpg"], taking(3, 4, 6))["x"] == 128).all()


def test_a_damaged_picture_is_named():
    Path("x.jpg").write_text("not a picture")
    with pytest.raises(netkiln.Error, match=r"cannot read the picture x\.jpg"):
        files.read_feed(["x.jpg"], taking(3, 4, 6))


def test_csv_output_has_a_row_a_sample_and_no_formulas():
    files.write_outputs(
        Path("y.csv"), {'=a,"b"\n': ROWS, "label": np.array(["@cat", "dog"])}, PLAIN, 2
    )
    with Path("y.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == [*(f'\'=a,"b"\n[{i}]' for i in range(3)), "label"]
    assert [row[3] for row in rows] == ["'@cat", "dog"]
    np.testing.assert_array_equal(np.array([row[:3] for row in rows], np.float32), ROWS)


def test_an_image_output_is_written_as_a_picture():
    files.write_outputs(
        Path("y.png"), {"y": PLANES[::-1] + 0.3}, Features({"y": Picture("BGR")}), None
    )
    np.testing.assert_array_equal(Image.open("y.png"), PIXELS)


def gathered(found, size):
    batches = [feed["x"] for feed in found.feeds(size)]
    assert all(len(batch) <= size for batch in batches)
    return np.concatenate(batches), found.classes.tolist()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_a_labelled_archive_is_read_in_batches(save, order):
    x, y = np.arange(7 * 6, dtype=np.float32).reshape(7, 2, 3), [2, 0, 1, 1, 0, 2, 2]
    for labels in (y, np.eye(3)[y]):
        save("set.npz", images=np.asarray(x, order=order), labels=labels)
        samples, classes = gathered(datasets.labelled(Path("set.npz"), taking(1, 2, 3), PLAIN), 3)
        np.testing.assert_array_equal(samples, x[:, None])
        assert classes == y


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": ROWS}, "no labels"),
        ({"x": ROWS, "y": [1]}, "has 1 labels"),
        ({"x": ROWS, "y": [0.5, 1]}, "class numbers"),
    ],
)
def test_an_archive_with_wrong_labels_is_explained(arrays, message):
    np.savez("set.npz", **arrays)
    with pytest.raises(netkiln.Error, match=message):
        datasets.labelled(Path("set.npz"), taking(3), PLAIN)


@pytest.mark.parametrize(
    ("folders", "labels", "expected"),
    [
        (["cat", "dog"], (), [0, 0, 1, 1]),
        (["10", "2"], (), [10, 10, 2, 2]),
        (["cat", "dog"], ("dog, hound", "emu", "cat"), [2, 2, 0, 0]),
    ],
)
def test_folders_of_pictures_are_classes(folders, labels, expected):
    for i, folder in enumerate(folders):
        Path("set", folder).mkdir(parents=True)
        Path("set", folder, "._0.png").touch()
        for j in range(2):
            Image.new("L", (9, 9), 2 * i + j).save(f"set/{folder}/{j}.png")
    features = Features(classifier=Classifier("label", "scores", labels) if labels else None)
    samples, classes = gathered(datasets.labelled(Path("set"), taking(1, 1, 2, 2), features), 3)
    assert (samples.mean((1, 2, 3, 4)).tolist(), classes) == ([0, 1, 2, 3], expected)
