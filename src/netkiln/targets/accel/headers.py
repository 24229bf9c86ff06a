"""A core's sources: the RTL and both simulators, with headers made from the instruction table."""

from importlib import resources

from netkiln.runtime.templates import render, source
from netkiln.targets.accel import isa
from netkiln.targets.accel.config import BUFFERS, Config

TOP = "nk_accel"


def sources(config: Config) -> dict[str, str]:
    """The files of `rtl/` and `sim/`. They depend on the core alone, and on no program."""
    tables = {"constants": _constants(config), "records": list(map(_record, isa.RECORDS))}
    files = {}
    for folder in ("rtl", "sim"):
        names = (path.name for path in resources.files(__package__).joinpath(folder).iterdir())
        for name in sorted(names, key=lambda name: (not name.startswith("nk_isa."), name)):
            path = f"{folder}/{name}"
            if name.endswith(".j2"):
                files[path.removesuffix(".j2")] = render(__package__, path, **tables)
            else:
                files[path] = source(__package__, path)
    listed = (path.removeprefix("rtl/") for path in files if path.startswith("rtl/"))
    return files | {"rtl/files.f": "".join(f"{name}\n" for name in listed)}


def _constants(config: Config) -> dict[str, int]:
    sizes = ("INSTRUCTION_BYTES", "OPCODE_BITS", "TOKEN_BITS", "SCALE_BYTES", "QUEUE", "PAGE")
    groups = {
        "OPCODE": {kind.__name__: kind.opcode for kind in isa.INSTRUCTIONS},
        "BUFFER": {member.name: member.value for member in isa.Buffer},
        "ELEMENT": {member.name: member.value for member in isa.Element},
        "REGISTER": isa.REGISTERS,
        "DELAY": isa.DELAYS,
    }
    return {
        "BLOCK": config.block,
        "BUS_BITS": config.bus_bits,
        "PAIRED": int(config.paired),
        **{f"{name.upper()}_ENTRIES": config.entries(name) for name in BUFFERS},
        **{name: getattr(isa, name) for name in sizes},
        **{f"{kind}_{k.upper()}": n for kind, group in groups.items() for k, n in group.items()},
    }


def _record(kind: type) -> dict[str, object]:
    return {"name": kind.__name__.lower(), "summary": kind.__doc__, "fields": isa.table(kind)}
