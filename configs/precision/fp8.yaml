# @package _global_
# Blockwise FP8 in the layers' GEMMs, BF16 between them.
precision: fp8
