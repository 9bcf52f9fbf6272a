# Qwen3 8B. It has 8.2B parameters with that model's 151,936 rows of embeddings.
model_type: qwen3
hidden_size: 4096
intermediate_size: 12288
num_hidden_layers: 36
num_attention_heads: 32
num_key_value_heads: 8
head_dim: 128
rms_norm_eps: 1e-6
rope_theta: 1000000.0
max_position_embeddings: 40960
