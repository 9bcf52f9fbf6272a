"""A model's family and sizes, under transformers' names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

ROPE_SCALING_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class Architecture:
    """
    Attributes:
        model_type: A file of `models/families`.
        num_key_value_heads: By default, one for each attention head.
        head_dim: By default, the width divided among the heads.
        rope_scaling: Llama 3's, with the keys of `ROPE_SCALING_KEYS`.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    rms_norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    rope_scaling: Mapping[str, Any] | None = None
    max_position_embeddings: int = 2048
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    model_type: str = "llama"

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) in (int, float) and value <= 0:
                raise ValueError(f"{name} must be above 0, not {value}")
        heads = self.num_attention_heads
        if self.head_dim is None and self.hidden_size % heads:
            raise ValueError(f"num_attention_heads ({heads}) must divide hidden_size ({self.hidden_size})")
        object.__setattr__(self, "num_key_value_heads", self.key_value_heads)
        object.__setattr__(self, "head_dim", self.head_size)
        if heads % self.key_value_heads:
            raise ValueError(
                f"num_key_value_heads ({self.key_value_heads}) must divide num_attention_heads ({heads})"
            )
        if self.head_size % 2:
            raise ValueError(f"head_dim, or hidden_size / num_attention_heads, is odd ({self.head_size})")
        if self.rope_scaling is not None:
            missing = [key for key in ROPE_SCALING_KEYS if key not in self.rope_scaling]
            if missing:
                raise ValueError(f"rope_scaling lacks {missing[0]}: only Llama 3's scaling is supported")

    @property
    def key_value_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads
