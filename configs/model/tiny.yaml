# Small enough to learn something on two CPU cores.
hidden_size: 128
intermediate_size: 384
num_hidden_layers: 2
num_attention_heads: 4
