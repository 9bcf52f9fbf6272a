# The GaLore paper's 60M model.
hidden_size: 512
intermediate_size: 1376
num_hidden_layers: 8
num_attention_heads: 8
