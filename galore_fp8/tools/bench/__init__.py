"""The benchmarks of `galore-fp8 bench`, one a module."""
