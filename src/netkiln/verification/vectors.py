"""The stored sample that `make check` runs.

Little-endian: an int64 for each open size, in the order that the inputs bring them in; then for
each input and each output an int64 count of bytes, and the bytes in C order.
"""

import io
from collections.abc import Mapping

import numpy as np

from netkiln import reference
from netkiln.driver import hardware_build
from netkiln.driver.hardware_runner import HardwareRunner
from netkiln.driver.partition import Partition
from netkiln.ir import Array, TensorType, dims
from netkiln.ir.errors import BuildError
from netkiln.ir.feeds import match_shapes
from netkiln.verification.samples import Sample

PATH = "check/vectors.bin"


def encode(inputs: Mapping[str, TensorType], sample: Sample) -> bytes:
    sizes = match_shapes(inputs, {name: x.shape for name, x in sample.feed.items()})
    parts = [size.to_bytes(8, "little") for size in sizes.values()]
    for array in (*sample.feed.values(), *sample.outputs.values()):
        parts += array.nbytes.to_bytes(8, "little"), array.tobytes()
    return b"".join(parts)


def decode(
    inputs: Mapping[str, TensorType], outputs: Mapping[str, TensorType], data: bytes
) -> Sample:
    """The outputs come back flat, since the file does not hold their shapes."""
    stream = io.BytesIO(data)

    def number() -> int:
        return int.from_bytes(stream.read(8), "little")

    def flat(wanted: TensorType) -> Array:
        return np.frombuffer(stream.read(number()), wanted.dtype).copy()

    symbols = (dims.as_symbol(dim) for wanted in inputs.values() for dim in wanted.shape)
    sizes = {name: number() for name in dict.fromkeys(s.name for s in symbols if s)}
    try:
        feed = {
            name: flat(x).reshape(dims.static(dims.substitute(dim, sizes) for dim in x.shape))
            for name, x in inputs.items()
        }
        return Sample(feed, {name: flat(y) for name, y in outputs.items()})
    except (ValueError, OverflowError) as error:
        raise BuildError(f"{PATH} is damaged: {error}") from None


def segment_files(
    runner: HardwareRunner, parts: Partition, feed: Mapping[str, Array]
) -> dict[str, bytes]:
    """For `make check`: what each segment gets, and should give, when the model gets `feed`."""
    tensors = dict(feed)
    files: dict[str, bytes] = {}
    for i, segment in enumerate(parts.segments):
        given = {name: tensors[name] for name in segment.graph.inputs}
        tensors |= (made := reference.run(segment.graph, given))
        own: Mapping[str, bytes]
        if segment.on_host:
            inputs, _ = hardware_build.signature(segment.graph)
            own = {PATH: encode(inputs, Sample(given, made))}
        else:
            own = runner.cores[i].check_files(given, made)
        files |= {runner.steps[i]["folder"] + path: data for path, data in own.items()}
    return files
