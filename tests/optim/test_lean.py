"""The lean rule of plain matrices, against its formula in fp64."""

import torch

from galore_fp8 import GaLoreAdamW
from tests.support.accuracy import randn, relative_error


def test_matrices_follow_row_wise_rmsprop_and_vectors_stay_on_adamw(device):
    matrix, vector = randn(37, 130, device=device).requires_grad_(), randn(5, device=device).requires_grad_()
    optimizer = GaLoreAdamW([matrix, vector], lr=0.1, betas=(0.9, 0.8), eps=1e-4, weight_decay=0.5, lean=True)
    expected, squares = matrix.detach().double(), 0.0
    for step in range(1, 5):
        grad = randn(37, 130, seed=step, device=device) * randn(37, 1, seed=9 + step, device=device)
        grad[step] = 0  # a token that the batch lacks
        matrix.grad, vector.grad = grad.clone(), torch.zeros_like(vector)
        optimizer.clip_grad_norm_(2.0)
        optimizer.step()
        clipped = grad.double() * 2 / grad.double().norm()
        squares = 0.8 * squares + 0.2 * clipped.square().mean(1, keepdim=True)
        expected = (expected - 0.1 * (1 - 0.8**step) ** 0.5 * clipped / (squares.sqrt() + 1e-4)) * 0.95
    assert relative_error(matrix, expected) < 1e-6
    assert optimizer.state[matrix].keys() == {"step", "row_squares"} and "exp_avg" in optimizer.state[vector]
    assert optimizer.footprint()["moments"] == 4 * (37 + 2 * 5)
