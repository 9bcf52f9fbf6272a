# Qwen3 32B. It has 32.8B parameters with that model's 151,936 rows of embeddings.
model_type: qwen3
hidden_size: 5120
intermediate_size: 25600
num_hidden_layers: 64
num_attention_heads: 64
num_key_value_heads: 8
head_dim: 128
rms_norm_eps: 1e-6
rope_theta: 1000000.0
max_position_embeddings: 40960
