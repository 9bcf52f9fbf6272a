# A mixture of experts for two CPU cores. A token meets 2 of each layer's 8.
model_type: qwen3_moe
hidden_size: 128
num_hidden_layers: 2
num_attention_heads: 4
num_experts: 8
num_experts_per_tok: 2
moe_intermediate_size: 128
norm_topk_prob: true
router_aux_loss_coef: 0.01
