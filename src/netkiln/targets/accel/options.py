"""The accel target's options."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from netkiln.ir.errors import OptionError
from netkiln.targets.accel.config import Config, settings_of

_SIMULATORS = ("model", "rtl")
_TILE_SIZES = ("rows", "columns", "filters", "channels")
_MAX_STALLS = 90


@dataclass(frozen=True)
class Options:
    """`config` and `tiling` are given as JSON files or as mappings, and kept as what they say."""

    config: Any = field(
        default=None, metadata={"help": "The core's sizes: a JSON file, or a vta_config.json."}
    )
    simulator: str = field(
        default="model", metadata={"help": "What runs the program: model (fast) or rtl."}
    )
    tiling: Any = field(
        default=None, metadata={"help": "A JSON file with the sizes of tiles, by layer."}
    )
    trace: str | None = field(
        default=None,
        metadata={"help": "Simulate the RTL, and write its waveform to this VCD file."},
    )
    stall: int = field(
        default=0, metadata={"help": "Percent of cycles in which the RTL's DRAM stalls at random."}
    )
    part: str | None = field(default=None, metadata={"help": "The FPGA, in place of the config's."})
    clock_mhz: float | None = field(
        default=None, metadata={"help": "The clock, in place of the config's."}
    )

    def __post_init__(self) -> None:
        if self.simulator not in _SIMULATORS:
            raise OptionError(f"simulator must be model or rtl, not {self.simulator!r}")
        if type(self.stall) is not int or not 0 <= self.stall <= _MAX_STALLS:
            raise OptionError(f"stall must be from 0 to {_MAX_STALLS}, not {self.stall!r}")
        if self.trace is not None:
            if not isinstance(self.trace, str | os.PathLike):
                raise OptionError(f"trace must be the path of a VCD file, not {self.trace!r}")
            object.__setattr__(self, "trace", str(Path(self.trace).absolute()))
        if self.trace or self.stall:
            object.__setattr__(self, "simulator", "rtl")
        wishes = {k: x for k in ("part", "clock_mhz") if (x := getattr(self, k)) is not None}
        given = asdict(self.config) if isinstance(self.config, Config) else self.config
        config = _parsed("config", given, lambda found: Config.fitted(settings_of(found) | wishes))
        object.__setattr__(self, "config", config)
        object.__setattr__(self, "part", config.part)
        object.__setattr__(self, "tiling", _parsed("tiling", self.tiling, _tilings))


def _parsed(option: str, given: Any, parse: Callable[[Mapping[str, Any]], Any]) -> Any:
    is_file = isinstance(given, str | os.PathLike)
    try:
        return parse(_read(given) if is_file else _object(given))
    except OptionError as error:
        if given is None:
            raise
        where = f"{option} {given}" if is_file else option
        raise OptionError(f"{where}: {error}") from None


def _read(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    try:
        return _object(json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats))
    except OSError as error:
        raise OptionError(f"cannot read it: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise OptionError(f"it is not JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            raise OptionError(f"it gives {key!r} twice")
    return found


def _object(given: Any) -> Mapping[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise OptionError(f"expected names with their values, not {type(given).__name__}")
    return given or {}


def _tilings(given: Mapping[str, Any]) -> dict[str, dict[str, int]]:
    for name, sizes in given.items():
        if not isinstance(sizes, Mapping) or not set(sizes) <= set(_TILE_SIZES):
            raise OptionError(f"{name!r} takes any of {', '.join(_TILE_SIZES)}, not {sizes!r}")
        for key, size in sizes.items():
            if type(size) is not int or size < 1:
                raise OptionError(f"{key} of {name!r} must be a positive integer, not {size!r}")
    return {name: dict(sizes) for name, sizes in given.items()}
