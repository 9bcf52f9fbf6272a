# @package _global_
# The 7B model within the memory of a 24 GB card. For a real run add data, steps and checkpoint.enabled=true.
defaults:
  - bench_7b
  - _self_

optim:
  rule: muon  # One moment in place of two.
  moments: 8bit
  update_proj_gap: 200  # Room for more cohorts, and so for fewer full gradients at a time.
train:
  memory_limit_gib: 23
