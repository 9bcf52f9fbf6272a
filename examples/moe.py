"""A top-2 mixture of eight experts in FP8, trained to predict a byte from the eight before it.

python examples/moe.py [STEPS]
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

from galore_fp8 import GroupedFP8Linear
from galore_fp8.data import load_corpus

CONTEXT, WIDTH, EXPERTS, TOP_K = 8, 128, 8, 2


class MixtureOfExperts(nn.Module):
    """Group sizes never leave the device, so nothing here waits for the GPU."""

    def __init__(self, width, inner, experts, top_k):
        super().__init__()
        self.experts, self.top_k = experts, top_k
        self.router = nn.Linear(width, experts, bias=False)  # its choices are too sensitive for FP8
        self.gate_up = GroupedFP8Linear(experts, width, 2 * inner)
        self.down = GroupedFP8Linear(experts, inner, width)

    def forward(self, x):
        """x [tokens, width] -> the output, and a loss that is 1 when the experts share the work evenly."""
        probabilities = self.router(x).float().softmax(-1)
        weights, chosen = probabilities.topk(self.top_k)
        expert_of_row, order = chosen.flatten().sort(stable=True)
        offsets = torch.searchsorted(expert_of_row, torch.arange(self.experts + 1, device=x.device))

        gate, up = self.gate_up(x[order // self.top_k], offsets).chunk(2, -1)
        rows = self.down(F.silu(gate) * up, offsets)

        by_token = rows[order.argsort()].unflatten(0, weights.shape)
        balance = self.experts * (offsets.diff() / len(order) * probabilities.mean(0)).sum()
        return (by_token * weights[..., None]).sum(1).to(x.dtype), balance


class NextByte(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, WIDTH // CONTEXT)
        self.mixture = MixtureOfExperts(WIDTH, WIDTH, EXPERTS, TOP_K)
        self.lm_head = nn.Linear(WIDTH, vocab_size)

    def forward(self, tokens):
        hidden, balance = self.mixture(self.embedding(tokens).flatten(1))
        return self.lm_head(hidden), balance


def main(steps=300):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    corpus = load_corpus(seq_len=CONTEXT)  # Moby-Dick, as bytes
    loader = corpus.train_loader(256)
    torch.manual_seed(0)
    model = NextByte(corpus.vocab_size).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)

    for step in range(1, steps + 1):
        tokens = loader.batch(step - 1).to(device)
        logits, balance = model(tokens[:, :-1])
        loss = F.cross_entropy(logits, tokens[:, -1])
        (loss + 0.01 * balance).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}, balance {balance.item():.2f}")
    return model


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
