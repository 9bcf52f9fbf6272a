# @package _global_
# The 7B model within the memory of a 12 GB card.
defaults:
  - 7b_16gb
  - _self_

optim:
  rank: 256
train:
  memory_limit_gib: 11
