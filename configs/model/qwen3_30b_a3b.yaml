# Qwen3 30B-A3B. It has 30.5B parameters with that model's 151,936 rows of embeddings.
model_type: qwen3_moe
hidden_size: 2048
intermediate_size: 6144
num_hidden_layers: 48
num_attention_heads: 32
num_key_value_heads: 4
head_dim: 128
num_experts: 128
num_experts_per_tok: 8
moe_intermediate_size: 768
norm_topk_prob: true
router_aux_loss_coef: 0.01  # From scratch, the published 0.001 leaves experts idle for long.
rms_norm_eps: 1e-6
rope_theta: 1000000.0
max_position_embeddings: 40960
