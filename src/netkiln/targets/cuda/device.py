"""The GPUs of this machine, as a build's nk_device.cu shows them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache as memoize
from pathlib import Path
from typing import Any

import cffi
import numpy as np

from netkiln.ir import Array, DType
from netkiln.ir.errors import DeviceError
from netkiln.targets.cuda import nvcc
from netkiln.targets.cuda.options import OLDEST

#: CUDA's and DLPack's number for the default stream.
DEFAULT_STREAM = 1

ffi: Any = cffi.FFI()
ffi.cdef("""
    const char *nk_explain(int error);
    int nk_count(int *count);
    int nk_capability(int device, int *major, int *minor);
    int nk_current(int *device);
    int nk_enter(int device, int *previous);
    int nk_allocate(size_t bytes, uintptr_t *data, uintptr_t *written);
    int nk_free(uintptr_t data, uintptr_t written);
    int nk_record(uintptr_t event, uintptr_t stream);
    int nk_follow(uintptr_t event, uintptr_t stream);
    int nk_synchronize(void);
    int nk_download(uintptr_t host, uintptr_t data, size_t bytes, uintptr_t stream);
""")


class Devices:
    """Streams, events and addresses are integers."""

    def __init__(self, library: Path) -> None:
        self._library = ffi.dlopen(str(library), ffi.RTLD_NODELETE)

    @staticmethod
    def of(folder: Path) -> "Devices":
        return _opened(nvcc.shared_library(folder, ["nk_device.cu"], ()))

    def call(self, purpose: str, function: str, *arguments: Any) -> None:
        if error := getattr(self._library, function)(*arguments):
            reason = ffi.string(self._library.nk_explain(error)).decode()
            raise DeviceError(f"cannot {purpose}: {reason}")

    def architectures(self) -> list[int]:
        """The compute capabilities that are present and recent enough, such as 90."""
        count, major, minor = (ffi.new("int *") for _ in range(3))
        self.call("find an NVIDIA GPU with a driver as recent as nvcc", "nk_count", count)
        found = set()
        for device in range(count[0]):
            self.call(f"query GPU {device}", "nk_capability", device, major, minor)
            found.add(10 * major[0] + minor[0])
        if recent := sorted(x for x in found if x >= OLDEST):
            return recent
        present = ", ".join(f"sm_{x}" for x in sorted(found)) or "none"
        raise DeviceError(f"the cuda target needs a GPU from sm_{OLDEST} on, but found {present}")

    def current(self) -> int:
        self.call("find the current GPU", "nk_current", device := ffi.new("int *"))
        return int(device[0])

    @contextmanager
    def entered(self, device: int) -> Iterator[None]:
        previous = ffi.new("int *")
        self.call(f"use GPU {device}", "nk_enter", device, previous)
        try:
            yield
        finally:
            if previous[0] != device:
                self.call("go back to the caller's GPU", "nk_enter", previous[0], previous)

    def allocate(self, size: int) -> tuple[int, int]:
        """An address on the current GPU, and an event to go with it."""
        result = ffi.new("uintptr_t[2]")
        purpose = f"allocate {size:,} bytes of the GPU's memory for an output"
        self.call(purpose, "nk_allocate", max(size, 1), result, result + 1)
        return result[0], result[1]

    def download(self, address: int, shape: tuple[int, ...], dtype: DType, stream: int) -> Array:
        host = np.empty(shape, dtype)
        self.call("read an array", "nk_download", host.ctypes.data, address, host.nbytes, stream)
        return host


_opened = memoize(Devices)
