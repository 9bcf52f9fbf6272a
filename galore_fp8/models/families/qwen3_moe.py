from galore_fp8.models.block import Family, NormedAttention
from galore_fp8.models.config import EXPERT_SIZES
from galore_fp8.models.mixture import Mixture

FAMILY = Family(
    "Qwen3MoeForCausalLM",
    {"hidden_act": "silu", "decoder_sparse_step": 1, "mlp_only_layers": [], "use_sliding_window": False},
    attention=NormedAttention,
    mlp=Mixture,
    options=("attention_bias", *EXPERT_SIZES, "norm_topk_prob", "router_aux_loss_coef"),
)
