from galore_fp8.models.block import Family

FAMILY = Family("LlamaForCausalLM", {"hidden_act": "silu"}, options=("attention_bias", "mlp_bias"))
