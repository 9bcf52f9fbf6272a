# @package _global_
# `quality_60m` at width 2048: 31M tokens, 32,768 a step. Give the text as data.path.
defaults:
  - quality_1024
  - _self_

model:
  hidden_size: 2048
  intermediate_size: 5632
  num_hidden_layers: 8
train:
  steps: 960
