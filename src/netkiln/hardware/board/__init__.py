"""The `board/` folder of a build for a Zynq: a shell around the design, Vivado's script, a driver.

None of these files holds a name from the model. The driver reads those from the manifest.
"""

from collections.abc import Mapping
from typing import Any

from netkiln.hardware import parts
from netkiln.ir.dims import ceil_div
from netkiln.runtime.templates import render, source

#: The width in bytes of a port into the processor's memory.
_PORT_BYTES = {"xc7": 8, "xcup": 16}


def export(recipe: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """The files, and what the driver needs added to the recipe.

    A recipe with `streams` gets a DMA engine for each. Any other is of a core that masters the bus.
    """
    design = recipe["design"]
    part = parts.find(design["part"])
    if not part.is_zynq:
        return {}, {}
    texts = {name: source(__package__, name) for name in ("vivado.tcl", "driver.py")}
    texts["packing.py"] = source("netkiln.hardware", "packing.py")
    channels: dict[str, list[dict[str, Any]]] = {"inputs": [], "outputs": []}
    if "streams" in recipe:
        streams, port_bytes = recipe["streams"], _PORT_BYTES[part.family]
        # Weights for UltraRAM come by an input of their own, after the model's.
        loaded = [streams["weights"]] if "weights" in streams else []
        channels["inputs"] = [_channel(x, port_bytes) for x in streams["inputs"] + loaded]
        channels["outputs"] = [_channel(y, port_bytes) for y in streams["outputs"]]
        texts |= {name: source(__package__, name) for name in ("nk_gather.v", "nk_scatter.v")}
    shell = "stream_shell.v.j2" if "streams" in recipe else "core_shell.v.j2"
    texts["nk_shell.v"] = render(__package__, shell, design=design, **channels)
    texts["settings.tcl"] = render(
        __package__, "settings.tcl.j2", design=design, part=part, **channels
    )
    return {f"board/{name}": text for name, text in texts.items()}, {"channels": channels}


def _channel(stream: Mapping[str, Any], port_bytes: int) -> dict[str, Any]:
    """A stream as it lies in memory: each beat fills `words` words of the DMA engine."""
    beat_bytes = ceil_div(stream["lanes"] * stream["bits"], 8)
    word_bytes = min(1 << (beat_bytes - 1).bit_length(), port_bytes)
    words = ceil_div(beat_bytes, word_bytes)
    return {**stream, "beat_bytes": beat_bytes, "word_bytes": word_bytes, "words": words}
