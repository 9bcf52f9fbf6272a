# The GaLore paper's 350M model.
hidden_size: 1024
intermediate_size: 2736
num_hidden_layers: 24
num_attention_heads: 16
