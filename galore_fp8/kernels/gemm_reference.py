"""The blockwise GEMM in plain torch: fp32 products of the dequantized operands, in every layout."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from galore_fp8.kernels.gemm_schedule import Problem
from galore_fp8.kernels.quantized import BLOCK, dequantize


def gemm_reference(problem: Problem) -> None:
    if problem.out.is_meta:
        return
    with torch.autocast(problem.out.device.type, enabled=False):
        if problem.zero_rest:
            problem.out.zero_()
        for target, left, right in _products(problem):
            product = left @ right.T
            target.copy_(product.add_(target) if problem.accumulate else product)


def _products(problem: Problem) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    a, b, out = dequantize(problem.a), dequantize(problem.b), problem.out
    if problem.bounds is None:
        yield out[0], a[0], b[0]
        return
    bounds = problem.bounds.clamp(min=0).tolist()
    if problem.layout == "masked":
        for group, count in enumerate(bounds):
            yield out[group, :count], a[group, :count], b[group]
    elif problem.layout == "depth":
        for group, (first, last) in enumerate(pairwise(bounds)):
            depth = slice(first * BLOCK, last * BLOCK)
            yield out[group], a[0, :, depth], b[0, :, depth]
    else:
        owners = range(len(b)) if problem.owners is None else problem.owners[:-1].tolist()
        for group, (first, last) in zip(owners, pairwise(bounds), strict=True):
            if first < last and 0 <= group < len(b):
                yield out[0, first:last], a[0, first:last], b[group]
