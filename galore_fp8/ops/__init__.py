"""Autograd over the kernels, and the `Weight` through which backward and the optimizer meet."""
