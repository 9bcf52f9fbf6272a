from galore_fp8.models.block import Family

FAMILY = Family("MistralForCausalLM", {"hidden_act": "silu"}, options=("sliding_window",))
