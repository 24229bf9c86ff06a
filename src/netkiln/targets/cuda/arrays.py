"""Arrays on a GPU, which pass in and out through DLPack without a copy."""

import ctypes
import weakref
from functools import cache as memoize
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from netkiln.ir import Array, DType
from netkiln.ir.errors import InputError
from netkiln.targets.cuda.device import DEFAULT_STREAM
from netkiln.targets.cuda.pool import Pool

_CUDA = 2
_UNORDERED = -1
#: DLPack's type codes, by the names of NumPy's types less their widths.
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}


class _Tensor(ctypes.Structure):
    """DLTensor, with which a capsule's DLManagedTensor starts."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


_contents = ctypes.PYFUNCTYPE(ctypes.POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@memoize
def _code(dtype: DType) -> int | None:
    return _CODES.get(dtype.name.removesuffix(str(8 * dtype.itemsize)))


def _is_dense(shape: tuple[int, ...], strides: list[int]) -> bool:
    dense = 1
    for count, stride in zip(shape[::-1], strides[::-1], strict=True):
        if count > 1 and stride != dense:
            return 0 in shape
        dense *= count
    return True


class Borrowed(NamedTuple):
    """The caller's array, for as long as `owner` lives."""

    address: int
    shape: tuple[int, ...]
    owner: Any

    @staticmethod
    def of(name: str, value: Any, dtype: DType, stream: int) -> "Borrowed":
        """The array's library makes `stream` wait for whatever is still writing it."""
        try:
            capsule = value.__dlpack__(stream=stream)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"input {name!r} cannot be shared through DLPack: {error}") from None
        x = _contents(capsule, b"dltensor")[0]
        if (x.code, x.bits, x.lanes) != (_code(dtype), 8 * dtype.itemsize, 1):
            kind = next((kind for kind, code in _CODES.items() if code == x.code), "type ")
            raise InputError(
                f"input {name!r} is {kind}{x.bits}, but the model takes {dtype.name}, "
                "and an array on a GPU is not converted"
            )
        shape = tuple(x.shape[: x.rank])
        if x.strides and not _is_dense(shape, x.strides[: x.rank]):
            raise InputError(f"input {name!r} is on a GPU, so it must be contiguous, in C order")
        return Borrowed(x.data + x.offset, shape, capsule)


class DeviceArray:
    """An output on a GPU. `torch.from_dlpack` and `cupy.from_dlpack` take it without a copy, and
    `numpy.asarray` brings it to the host."""

    def __init__(
        self, pool: Pool, device: int, shape: tuple[int, ...], dtype: DType, stream: int
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self._devices, self._device = pool.devices, device
        block = pool.take(device, prod(shape) * dtype.itemsize, stream)
        self.address, self._written = block.address, block.event
        self._streams, self._pending = {stream}, False
        weakref.finalize(self, pool.give_back, block, self._streams).atexit = False

    @staticmethod
    def of(pool: Pool, device: int | None, host: Array, stream: int) -> "DeviceArray":
        """A copy of `host` on `device`, or else on the current GPU."""
        device = pool.devices.current() if device is None else device
        with pool.devices.entered(device):
            made = DeviceArray(pool, device, host.shape, host.dtype, stream)
            copy = (made.address, host.ctypes.data, host.nbytes, stream)
            pool.devices.call("move a state to the GPU", "nk_download", *copy)
        return made

    def __repr__(self) -> str:
        return f"<{self.dtype.name}{list(self.shape)} on GPU {self._device}>"

    def ready_after(self, stream: int) -> None:
        """Have readers wait for what `stream` has been given so far."""
        self._devices.call("mark the end of a call", "nk_record", self._written, stream)
        self._pending = True

    def _hold_back(self, reader: int) -> None:
        if self._pending and reader != _UNORDERED:
            with self._devices.entered(self._device):
                self._devices.call("order two streams", "nk_follow", self._written, reader)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on a GPU reaches the host only as a copy")
        self._hold_back(DEFAULT_STREAM)
        with self._devices.entered(self._device):
            host = self._devices.download(self.address, self.shape, self.dtype, DEFAULT_STREAM)
        return np.asarray(host, dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        code, reader = _code(self.dtype), stream or DEFAULT_STREAM
        if copy or dl_device not in (None, self.__dlpack_device__()) or code is None:
            raise BufferError(f"{self} can be shared only as it is, in a type that DLPack has")
        self._streams.add(reader)
        self._hold_back(reader)
        # NumPy makes the capsule, which keeps this array alive, without reading the memory.
        data, bits = (self.address, False), f"<u{self.dtype.itemsize}"
        described = {"version": 3, "shape": self.shape, "typestr": bits, "data": data}
        capsule = np.asarray(
            SimpleNamespace(__array_interface__=described, owner=self)
        ).__dlpack__()
        x = _contents(capsule, b"dltensor")[0]
        x.device_type, x.device, x.code = _CUDA, self._device, code
        return capsule
