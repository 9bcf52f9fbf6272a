"""The recipe's models, and their form in transformers' folders."""

from galore_fp8.models.config import LlamaConfig
from galore_fp8.models.decoder import Llama

__all__ = ["Llama", "LlamaConfig"]
