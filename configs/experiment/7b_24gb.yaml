# @package _global_
# The 7B model within the memory of a 24 GB card. For a real run add data, steps and checkpoint.enabled=true.
defaults:
  - bench_7b
  - _self_

model:
  activation_checkpointing: true
  checkpoint_span: 2
optim:
  moments: 8bit
  # Only the cohort that is due holds full gradients, so small cohorts lower the peak.
  # Three to a layer: no two refreshes then fall on neighbouring steps, and each graph is ready in time.
  cohorts: 96
train:
  micro_batch_size: 1
  eval_sequences: 1
  reuse_weights: false
  memory_limit_gib: 23
