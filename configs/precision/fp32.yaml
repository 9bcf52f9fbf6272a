# @package _global_
# For tests and debugging.
precision: fp32
