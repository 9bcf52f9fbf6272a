from galore_fp8.models.block import Family, NormedAttention

FAMILY = Family(
    "Qwen3ForCausalLM",
    {"hidden_act": "silu"},
    attention=NormedAttention,
    options=("attention_bias", "sliding_window", "layer_types"),
)
