"""Products of blockwise FP8 operands, dense and grouped."""
