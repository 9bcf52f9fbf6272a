# Llama 3 8B. It has 8B parameters with that model's tokenizer of 128,256 entries.
hidden_size: 4096
intermediate_size: 14336
num_hidden_layers: 32
num_attention_heads: 32
num_key_value_heads: 8
rope_theta: 500000.0
max_position_embeddings: 8192
