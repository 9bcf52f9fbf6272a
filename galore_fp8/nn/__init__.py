"""For any PyTorch model: FP8 layers, and what ties a model that is not ours to them and to the optimizer."""
