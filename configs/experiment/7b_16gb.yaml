# @package _global_
# The 7B model within the memory of a 16 GB card. For a real run add data, steps and checkpoint.enabled=true.
defaults:
  - 7b_24gb
  - _self_

model:
  dtype: 8bit
optim:
  lean: true
train:
  memory_limit_gib: 15
