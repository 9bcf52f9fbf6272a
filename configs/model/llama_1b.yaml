# The GaLore paper's 1B model.
hidden_size: 2048
intermediate_size: 5461
num_hidden_layers: 24
num_attention_heads: 32
