"""`GroupedFP8Linear` forward and backward, with its quantization, beside torch's BF16 grouped GEMM."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from galore_fp8 import GroupedFP8Linear
from galore_fp8.tools.bench.rivals import OURS, Row, measure, normal

# Uneven, as a router's are, but multiples of 16: torch's weight gradient needs aligned groups.
SIZES = [4096, 3792, 4400, 4208, 3904, 4048, 4320, 4000]
CASES = [(SIZES, 7168, 4096), (SIZES, 2048, 7168)]
CPU_CASES = [([32, 48], 128, 256)]


def run(device: torch.device, *, quick: bool = False) -> list[Row]:
    cases = CPU_CASES if device.type != "cuda" else CASES[:1] if quick else CASES
    return [_measure(*case, device) for case in cases]


def _measure(sizes: list[int], K: int, N: int, device: torch.device) -> Row:
    with device:
        layer = GroupedFP8Linear(len(sizes), K, N).bfloat16()
        offsets = torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32)
    x, grad_output = normal(sum(sizes), K, device=device), normal(sum(sizes), N, device=device)
    pieces = zip(grad_output.split(sizes), x.split(sizes), strict=True)
    expected = torch.stack([grad.T @ rows for grad, rows in pieces])
    x.requires_grad_()

    def backward(output: Tensor) -> Tensor:
        return torch.autograd.grad(output, (layer.weight, x), grad_output)[0]

    contenders = {
        OURS: lambda: backward(layer(x, offsets)),
        "bf16": lambda: backward(F.grouped_mm(x, layer.weight.mT, offs=offsets[1:])),
    }
    case = f"{len(sizes)} groups, {sum(sizes)} rows, {K}→{N}"
    return measure(case, contenders, expected, peers=("bf16",), flops=6 * sum(sizes) * N * K)
