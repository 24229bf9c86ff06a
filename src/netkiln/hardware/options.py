"""The options that both hardware targets take."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf
from os import PathLike
from typing import Any

from netkiln.hardware import parts
from netkiln.ir.errors import OptionError
from netkiln.ir.files import as_path, from_json

_MOST_STALLS = 95


@dataclass(frozen=True)
class HardwareOptions:
    part: str | None = field(default=None, metadata={"help": "The FPGA that the design must fit."})
    clock_mhz: float | None = field(default=None, metadata={"help": "The clock; 100 by default."})
    trace: Any = field(
        default=None, metadata={"help": "A VCD file, to which each RTL run writes its waveform."}
    )
    stall: int = field(
        default=0, metadata={"help": "The percentage of cycles in which the RTL's ports stall."}
    )

    def __post_init__(self) -> None:
        check_rate("clock_mhz", self.clock_mhz)
        if type(self.stall) is not int or not 0 <= self.stall <= _MOST_STALLS:
            raise OptionError(f"stall must be from 0 to {_MOST_STALLS}, not {self.stall!r}")
        if self.part is not None:
            object.__setattr__(self, "part", parts.find(self.part).name)
        trace = "trace.vcd" if self.trace is True else None if self.trace is False else self.trace
        path = None if trace is None else str(as_path(trace, "VCD file for trace").absolute())
        object.__setattr__(self, "trace", path)


def check_rate(option: str, value: object) -> None:
    positive = isinstance(value, int | float) and value is not True and 0 < value < inf
    if value is not None and not positive:
        raise OptionError(f"{option} must be a positive number, not {value!r}")


@contextmanager
def settings(option: str, given: Any) -> Iterator[Mapping[str, Any]]:
    """An option that is a JSON file or a mapping. Errors in its use are put down to it."""
    is_file = isinstance(given, str | PathLike)
    where = f"{option} {given}: " if is_file else f"{option}: " * (given is not None)
    try:
        found = from_json(given) if is_file else given
    except OSError as error:
        raise OptionError(f"{where}cannot read it: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{where}it is not JSON: {error}") from None
    try:
        if not isinstance(found, Mapping | None):
            raise OptionError(f"expected names with their values, not {type(found).__name__}")
        yield found or {}
    except OptionError as error:
        raise OptionError(f"{where}{error}") from None
