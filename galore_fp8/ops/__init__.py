"""Autograd over the kernels, and the subspace through which backward and the optimizer meet."""

from galore_fp8.ops.copies import reuse_weights
from galore_fp8.ops.linear import linear
from galore_fp8.ops.underflow import watch_underflow

__all__ = ["linear", "reuse_weights", "watch_underflow"]
