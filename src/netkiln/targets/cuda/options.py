"""The cuda target's options."""

import re
from dataclasses import dataclass, field

from netkiln.codegen.interface import check_name
from netkiln.ir.errors import OptionError

_PRECISIONS = ("f32", "tf32", "f16")
OLDEST = 75
#: One architecture of each family. Its code also runs on the family's later GPUs.
FAMILIES = (OLDEST, 80, 90, 100, 110, 120)
#: With these values of `arch`, Python builds for the GPUs that are present.
PRESENT = ("auto", "native")


@dataclass(frozen=True)
class Options:
    arch: str = field(
        default="auto", metadata={"help": "GPU to compile for: auto, native, or one such as sm_90."}
    )
    precision: str = field(
        default="f32", metadata={"help": "Precision of products: f32, tf32, f16."}
    )
    name: str | None = field(
        default=None, metadata={"help": "Prefix of the C symbols; by default, the model's name."}
    )

    def __post_init__(self) -> None:
        check_name(self.name)
        if self.precision not in _PRECISIONS:
            choices = ", ".join(_PRECISIONS)
            raise OptionError(f"precision must be one of {choices}, not {self.precision!r}")
        number = re.fullmatch(r"sm_([0-9]{2,3})[af]?", str(self.arch))
        if self.arch not in PRESENT and not (number and int(number[1]) >= OLDEST):
            raise OptionError(
                f"arch must be auto, native, or sm_{OLDEST} or later, such as sm_90; "
                f"not {self.arch!r}"
            )
