from functools import partial

from galore_fp8.models.block import Attention, Family

FAMILY = Family(
    "Qwen2ForCausalLM",
    {"hidden_act": "silu"},
    attention=partial(Attention, qkv_bias=True),
    options=("sliding_window", "layer_types"),
)
