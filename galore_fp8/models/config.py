"""A model's family and sizes, under transformers' names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# The keys that each `rope_type` needs.
ROPE_SCALINGS = {
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "linear": ("factor",),
    "yarn": ("factor", "original_max_position_embeddings"),
}
# The fields that only some families have, each with the value that it has in the others.
EXPERT_SIZES = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")
OPTIONS = {
    "attention_bias": False,
    "mlp_bias": False,
    "sliding_window": None,
    "layer_types": None,
    **dict.fromkeys(EXPERT_SIZES),
    "norm_topk_prob": False,
    "router_aux_loss_coef": 0.001,
}
FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Architecture:
    """
    Attributes:
        model_type: A file of `models/families`.
        num_key_value_heads: By default, one for each attention head.
        head_dim: By default, the width divided among the heads.
        rope_scaling: transformers' dictionary for one of `ROPE_SCALINGS`. With no `rope_type`, Llama 3's.
        sliding_window: How many tokens a token sees, itself among them.
        layer_types: `FULL` or `SLIDING` for each layer. By default, every layer has the window.
        norm_topk_prob: A token's routing weights are scaled to add up to 1.
        router_aux_loss_coef: The balancing loss's share in the gradient.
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
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    layer_types: Sequence[str] | None = None
    num_experts: int | None = None
    num_experts_per_tok: int | None = None
    moe_intermediate_size: int | None = None
    norm_topk_prob: bool = False
    router_aux_loss_coef: float = 0.001

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) in (int, float) and value <= 0 and (name, value) != ("router_aux_loss_coef", 0):
                raise ValueError(f"{name} must be above 0, not {value}")
        if self.num_experts and (self.num_experts_per_tok or 0) > self.num_experts:
            raise ValueError(
                f"num_experts_per_tok ({self.num_experts_per_tok}) exceeds num_experts ({self.num_experts})"
            )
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
            object.__setattr__(self, "rope_scaling", _checked_scaling(self.rope_scaling))
        if self.layer_types is not None:
            object.__setattr__(self, "layer_types", tuple(self.layer_types))
            if len(self.layer_types) != self.num_hidden_layers or set(self.layer_types) - {FULL, SLIDING}:
                raise ValueError(f"layer_types needs {FULL} or {SLIDING} for each of the layers")
            if SLIDING in self.layer_types and self.sliding_window is None:
                raise ValueError(f"layer_types has {SLIDING}, but there is no sliding_window")

    @property
    def windows(self) -> list[int | None]:
        """Each layer's sliding window."""
        kinds = self.layer_types or [SLIDING] * self.num_hidden_layers
        return [self.sliding_window if kind == SLIDING else None for kind in kinds]

    @property
    def key_value_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def _checked_scaling(given: Mapping[str, Any]) -> dict[str, Any]:
    scaling = dict(given)
    kind = scaling.setdefault("rope_type", scaling.pop("type", "llama3"))  # `type` is its older name.
    if str(kind) not in ROPE_SCALINGS:
        raise ValueError(f"rope_scaling of type {kind!r} is not supported, only {', '.join(ROPE_SCALINGS)}")
    for key in ROPE_SCALINGS[kind]:
        if type(scaling.get(key)) not in (int, float) or scaling[key] <= 0:
            raise ValueError(f"rope_scaling of type {kind!r} needs a {key} above 0")
    return scaling
