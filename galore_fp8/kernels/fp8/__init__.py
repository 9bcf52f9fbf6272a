"""The blockwise FP8 format, and the kernels that write it."""
