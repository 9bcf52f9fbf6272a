# @package _global_
# `quality_60m` at width 1024, with four layers: 100M tokens, 32,768 a step. Give the text as data.path.
defaults:
  - quality_60m
  - _self_

model:
  hidden_size: 1024
  intermediate_size: 2816
  num_hidden_layers: 4
  num_attention_heads: 16
train:
  steps: 3072
  micro_batch_size: 128
  batch_size: 128
