# @package _global_
# BF16 throughout: the baseline.
precision: bf16
