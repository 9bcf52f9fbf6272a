"""Autograd over the kernels, and the subspace that backward shares with the optimizer."""
