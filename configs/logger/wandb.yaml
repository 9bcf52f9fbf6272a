# metrics.jsonl and Weights & Biases, which runs offline without a key or a network.
backend: wandb
