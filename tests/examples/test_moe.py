import torch
import torch.nn.functional as F

from galore_fp8 import fp8_linear
from galore_fp8.data import load_corpus
from tests.support.accuracy import randn, relative_error


def test_each_token_goes_through_the_experts_it_chose(example, real_device):
    torch.manual_seed(0)
    block = example("moe")["MixtureOfExperts"](128, 96, 4, 2).to(real_device)
    x = randn(50, 128, device=real_device).requires_grad_()
    weights, chosen = block.router(x).softmax(-1).topk(2)
    expected = torch.zeros_like(x)
    for expert in range(4):
        token, slot = (chosen == expert).nonzero(as_tuple=True)
        gate, up = fp8_linear(x[token], block.gate_up.weight[expert]).chunk(2, -1)
        rows = fp8_linear(F.silu(gate) * up, block.down.weight[expert])
        expected = expected.index_add(0, token, rows * weights[token, slot, None])

    def with_gradients(out):
        return out, *torch.autograd.grad(out, (x, *block.parameters()), randn(50, 128, seed=1).to(x))

    # Both sides round the same blocks to FP8, so only the order of their sums differs.
    for actual, exact in zip(with_gradients(block(x)[0]), with_gradients(expected), strict=True):
        assert relative_error(actual, exact) < 1e-3


def test_the_experts_learn(example):
    """The model has no path around them, and without its input could do no better than the bytes' entropy."""
    model = example("moe")["main"](80).cpu()
    tokens = load_corpus(seq_len=8).validation(1024)
    counts = tokens.flatten().bincount()
    logits, balance = model(tokens[:, :-1])
    assert F.cross_entropy(logits, tokens[:, -1]) < torch.special.entr(counts / counts.sum()).sum() - 0.3
    assert balance < 2
