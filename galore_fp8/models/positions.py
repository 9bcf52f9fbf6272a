"""Where a batch's tokens stand: in which document, and at which angles of RoPE."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from galore_fp8.kernels.layers.rope import Rotary
from galore_fp8.models.config import Architecture
from galore_fp8.ops.attention import Documents


class Positions(NamedTuple):
    rotary: Rotary
    documents: Documents

    @staticmethod
    def of(tokens: Tensor, offsets: Tensor | None, config: Architecture, dtype: torch.dtype) -> "Positions":
        """For activations of `dtype`. Beside BF16 the table is fp16: as small, and finer from −1 to 1."""
        documents = Documents(tokens.shape[0], tokens.shape[1], offsets, tokens.device)
        frequencies, gain = _frequencies(config, tokens.device)
        angles = documents.positions.float()[:, None] * frequencies
        table_dtype = torch.float16 if dtype == torch.bfloat16 else dtype
        return Positions(
            Rotary(*((gain * x).to(table_dtype) for x in (angles.cos(), angles.sin()))), documents
        )


def _frequencies(config: Architecture, device: torch.device) -> tuple[Tensor, float]:
    """Of each pair of a head, and a gain on the result. A scaling slows the long waves by its `factor`."""
    size, scaling = config.head_size, config.rope_scaling
    frequencies = 1.0 / config.rope_theta ** (torch.arange(0, size, 2, device=device).float() / size)
    if scaling is None:
        return frequencies, 1.0
    slowed = frequencies / scaling["factor"]
    if scaling["rope_type"] == "linear":
        return slowed, 1.0
    # The others keep the short waves, and blend those between, by their turns within the original context.
    context = scaling["original_max_position_embeddings"]
    if scaling["rope_type"] == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = (context * frequencies / (2 * math.pi) - low) / (high - low)
        return torch.lerp(slowed, frequencies, kept.clamp(0, 1)), 1.0
    first, last = (
        size / 2 * math.log(context / (2 * math.pi * turns), config.rope_theta)
        for turns in (scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1)
    )
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    ramp = (torch.arange(size // 2, device=device) - first) / (last - first or 0.001)
    return torch.lerp(frequencies, slowed, ramp.clamp(0, 1)), _yarn_gain(scaling)


def _yarn_gain(scaling: Mapping[str, Any]) -> float:
    if scaling.get("attention_factor") is not None:
        return scaling["attention_factor"]
    growth = 0.1 * math.log(max(scaling["factor"], 1))
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return (1 + growth * scaling["mscale"]) / (1 + growth * scaling["mscale_all_dim"])
    return 1 + growth
