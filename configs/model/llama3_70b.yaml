# Llama 3 70B. It has 70.6B parameters with that model's tokenizer of 128,256 entries.
hidden_size: 8192
intermediate_size: 28672
num_hidden_layers: 80
num_attention_heads: 64
num_key_value_heads: 8
rope_theta: 500000.0
max_position_embeddings: 8192
