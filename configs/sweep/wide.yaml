# The comparison of `optimizer` at twice the width, with the default rates. Give the text as data.path.
grid:
  experiment: quality_60m
  model.hidden_size: 1024
  model.intermediate_size: 2816
  model.num_attention_heads: 16
variants:
  adamw_bf16: {optim: adamw, precision: bf16}
  galore_fp8: {optim: galore}
  muon_fp8: {optim: muon}
