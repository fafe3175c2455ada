"""What the user asks for with `format=` and `only=`."""

from typing import NamedTuple

from fp8sync.bridge.errors import InputError
from fp8sync.bridge.formats import BF16, SCHEMES, Format

UNQUANTIZED = "bf16"
NAMES = (*SCHEMES, UNQUANTIZED)


class Choice(NamedTuple):
    format: Format | None = None  # None: a quantized model keeps its own, and others get blockwise FP8
    only_experts: bool = False

    @classmethod
    def of(cls, format: str | None, only: str | None) -> "Choice":
        if only not in (None, "experts"):
            raise InputError(f"the one choice for `only` is 'experts', not {only!r}")
        if format is not None and format not in NAMES:
            raise InputError(f"the format must be one of {', '.join(NAMES)}, not {format!r}")
        if format != UNQUANTIZED:
            return cls(None if format is None else Format.named(format), only is not None)
        if only:
            raise InputError(f"`only` chooses what is quantized, and in {UNQUANTIZED} nothing is")
        return cls(BF16)

    @property
    def is_unquantized(self) -> bool:
        return self.format == BF16

    def over(self, own: Format | None, *, is_expert: bool) -> Format | None:
        """The format for a layer that would else be in `own`. None stands for unquantized."""
        if own is None or self.is_unquantized or (self.only_experts and not is_expert):
            return None
        # Within a scheme the layer's own variant stays, so that its bytes need no conversion.
        return own if self.format is None or self.format.scheme is own.scheme else self.format
