# OLMoE's sizes in Qwen3-MoE's architecture: 6.7B parameters in the blocks, of which a token meets 1.1B.
model_type: qwen3_moe
hidden_size: 2048
num_hidden_layers: 16
num_attention_heads: 16
num_experts: 64
num_experts_per_tok: 8
moe_intermediate_size: 1024
norm_topk_prob: true
router_aux_loss_coef: 0.01
max_position_embeddings: 4096
