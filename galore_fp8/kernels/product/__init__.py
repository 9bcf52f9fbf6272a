"""Products of plain tensors: `matmul`, and the main loop of the GaLore projections."""
