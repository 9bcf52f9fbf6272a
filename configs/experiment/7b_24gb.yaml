# @package _global_
# The 7B model within the memory of a 24 GB card. For a real run add data, steps and checkpoint.enabled=true.
defaults:
  - bench_7b
  - _self_

optim:
  moments: 8bit
train:
  memory_limit_gib: 23
