# @package _global_
# The protocol of the loss comparisons: 21M tokens, once through. Give the text as data.path.
defaults:
  - override /model: llama_60m
  - override /data: null

model:
  intermediate_size: 1408
data:
  tokenizer: bpe:8192
train:
  steps: 1300
  seq_len: 256
  micro_batch_size: 64
  batch_size: 64
  eval_every: 100
  eval_sequences: 1536
