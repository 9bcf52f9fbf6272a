"""FP8 layers, and the conversion of models to them."""

from galore_fp8.nn.linear import FP8Linear, GroupedFP8Linear, convert_to_fp8, fp8_linear
from galore_fp8.nn.mode import fp8_mode

__all__ = [
    "FP8Linear",
    "GroupedFP8Linear",
    "convert_to_fp8",
    "fp8_linear",
    "fp8_mode",
]
