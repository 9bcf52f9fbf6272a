# The GaLore paper's 130M model.
hidden_size: 768
intermediate_size: 2048
num_hidden_layers: 12
num_attention_heads: 12
