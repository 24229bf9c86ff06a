"""Reading an ONNX file without its large tensors, which become external data where they lie.

Protobuf would hold each of them twice while it parses, and once more as an array.
"""

from contextlib import suppress
from pathlib import Path
from typing import IO

from google.protobuf.message import DecodeError
from onnx import TensorProto

#: The `location` of such a tensor. Its `checksum` is the file's `stamp`.
OWN_FILE = "the model's own file"
_LARGE = 1 << 16
_VARINT, _BYTES = 0, 2
_FLOAT_DATA, _RAW_DATA = 4, 9
#: For each kind of message in onnx.proto, the numbers and kinds of the fields that lead to data.
_INSIDE = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {_FLOAT_DATA: "data", _RAW_DATA: "data"},
}


def read(path: Path) -> bytes:
    """A serialised model. A pipe, or a file that is no such model, comes whole."""
    if path.is_file():
        with path.open("rb") as file, suppress(ValueError, DecodeError, RecursionError):
            return _message(file, path.stat().st_size, "model", stamp(path))
    return path.read_bytes()


def stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def _message(file: IO[bytes], end: int, kind: str, checksum: str) -> bytes:
    inside, first, parts, left_out = _INSIDE[kind], file.tell(), [], []
    while (start := file.tell()) < end:
        number, form = divmod(tag := _varint(file), 8)
        if number > max(inside) or form not in (_VARINT, _BYTES):
            break  # Writers put fields in order, so no more are likely to matter.
        size = _varint(file) * (form == _BYTES)
        if (stop := file.tell() + size) > end:
            raise ValueError("a field runs past its message")
        if size < _LARGE or number not in inside:
            parts.append(_between(file, start, stop))
        elif inside[number] == "data":
            left_out.append((number, stop - size, size))
            file.seek(stop)
        else:
            inner = _message(file, stop, inside[number], checksum)
            parts += (_encoded(tag), _encoded(len(inner)), inner)
    rest = b"".join([*parts, _between(file, start, end)])
    if not left_out:
        return rest
    tensor, ((number, offset, size), *others) = TensorProto.FromString(rest), left_out
    has_other_data = others or tensor.raw_data or tensor.float_data or tensor.data_location
    if has_other_data or (number == _FLOAT_DATA and tensor.data_type != TensorProto.FLOAT):
        return _between(file, first, end)
    set_external(tensor, location=OWN_FILE, offset=offset, length=size, checksum=checksum)
    return bytes(tensor.SerializeToString())


def set_external(tensor: TensorProto, **entries: object) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def _between(file: IO[bytes], start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 64, 7):
        (byte,) = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number does not end")


def _encoded(value: int) -> bytes:
    *lower, top = (value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7))
    return bytes([*(byte | 0x80 for byte in lower), top])
