"""The angles of rotary position embeddings."""

import math

import torch

from galore_fp8.kernels.layers.rope import Rotary
from galore_fp8.models.config import ROPE_SCALING_KEYS, LlamaConfig


def rotary_table(config: LlamaConfig, length: int, dtype: torch.dtype, device: torch.device) -> Rotary:
    """For activations of `dtype`. Beside BF16 the table is fp16: as small, and finer between −1 and 1."""
    exponents = torch.arange(0, config.head_size, 2, dtype=torch.float32, device=device) / config.head_size
    frequencies = 1.0 / config.rope_theta**exponents
    if config.rope_scaling is not None:
        # Llama 3 slows the long waves by `factor`, keeps the short ones, and blends those between.
        factor, low, high, context = (config.rope_scaling[key] for key in ROPE_SCALING_KEYS)
        kept = ((context * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / factor, frequencies, kept)
    angles = torch.arange(length, dtype=torch.float32, device=device)[:, None] * frequencies
    table_dtype = torch.float16 if dtype == torch.bfloat16 else dtype
    return Rotary(angles.cos().to(table_dtype), angles.sin().to(table_dtype))
