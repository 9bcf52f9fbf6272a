"""Grids of training runs, and reports on them."""
