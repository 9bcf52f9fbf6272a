"""The recipe's models, and their form in transformers' folders."""

from galore_fp8.models.config import Architecture
from galore_fp8.models.decoder import Decoder

__all__ = ["Architecture", "Decoder"]
