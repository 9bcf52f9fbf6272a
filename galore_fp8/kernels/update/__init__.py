"""The optimizer's kernels: they advance its state and update the weights."""
