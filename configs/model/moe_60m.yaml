# A mixture of experts for comparisons of loss. A token meets 4 of each layer's 16.
model_type: qwen3_moe
hidden_size: 512
num_hidden_layers: 8
num_attention_heads: 8
num_experts: 16
num_experts_per_tok: 4
moe_intermediate_size: 384
norm_topk_prob: true
router_aux_loss_coef: 0.01
