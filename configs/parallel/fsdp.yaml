# Each rank holds a share of the weights and of the optimizer, for models past one card.
strategy: fsdp
