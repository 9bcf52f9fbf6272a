"""FP8 layers and GaLore in a plain PyTorch loop, with accumulation, clipping and a checkpoint.

python examples/plain_loop.py OUT_DIR [STEPS]     # run it again with more steps, and it resumes
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from galore_fp8 import GaLoreAdamW, convert_to_fp8, galore_param_groups, project_gradients
from galore_fp8.data import load_corpus

CONTEXT, WIDTH, ACCUMULATION = 8, 256, 2


class NextByte(nn.Module):
    """Predicts a byte from the eight before it."""

    def __init__(self, vocab_size):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, WIDTH // CONTEXT)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
        self.lm_head = nn.Linear(WIDTH, vocab_size)

    def forward(self, tokens):
        hidden = self.embedding(tokens).flatten(1)
        return self.lm_head(hidden + self.mlp(hidden))


def main(out_dir, steps=200):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    corpus = load_corpus(seq_len=CONTEXT)  # Moby-Dick, as bytes
    loader = corpus.train_loader(batch_size=256)
    torch.manual_seed(0)
    model = NextByte(corpus.vocab_size).to(device)

    convert_to_fp8(model)  # every nn.Linear but lm_head
    groups = galore_param_groups(model, rank=32, update_proj_gap=20, scale=0.25)
    # The optimizer clips, since torch's clip_grad_norm_ cannot see projected gradients.
    optimizer = GaLoreAdamW(groups, lr=5e-3, max_grad_norm=1.0)
    project_gradients(model, optimizer)

    checkpoint, done = Path(out_dir, "checkpoint.pt"), 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]

    while done < steps:
        for tokens in loader.batch(done).to(device).chunk(ACCUMULATION):
            loss = F.cross_entropy(model(tokens[:, :-1]), tokens[:, -1])
            (loss / ACCUMULATION).backward()
        optimizer.step()
        optimizer.zero_grad()
        done += 1
        if done % 10 == 0:
            print(f"step {done}: loss {loss.item():.3f}, gradient norm {optimizer.grad_norm.item():.3f}")

    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": done}, checkpoint)
    return model


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(sys.argv[1], *map(int, sys.argv[2:]))
