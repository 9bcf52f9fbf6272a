# @package _global_
# `moe_7b` at its default ranks in 42.5 GiB. For a real run add data, steps and checkpoint.enabled=true.
defaults:
  - bench_7b
  - override /model: moe_7b
  - _self_

model:
  dtype: 8bit
optim:
  moments: 8bit
  cohorts: 8  # Few enough for each to keep its CUDA graph.
train:
  batch_size: 32
  memory_limit_gib: 42.5
