from galore_fp8.models.block import Family

FAMILY = Family("LlamaForCausalLM", {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False})
