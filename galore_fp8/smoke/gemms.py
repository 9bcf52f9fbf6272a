"""Checks of the quantizers and the GEMMs."""

import functools
from itertools import pairwise

import torch
from torch import Tensor

from galore_fp8.kernels import blockwise_gemm, grouped_gemm, masked_grouped_gemm, matmul, quantize
from galore_fp8.kernels.dispatch import Tier, force_tier
from galore_fp8.kernels.fp8.coded import CodedMatrix, decode_into
from galore_fp8.kernels.fp8.forms import Form, Forms
from galore_fp8.kernels.fp8.quantize import forms_of, quantize_groups, widen
from galore_fp8.kernels.fp8.quantized import BLOCK, ROW_BLOCK, SQUARE_BLOCK, Quantized, dequantize
from galore_fp8.kernels.gemm.grouped import contiguous_grouped_gemm, group_blocks, grouped_weight_gradient
from galore_fp8.kernels.language import round_up
from galore_fp8.kernels.product.operands import fp32_product
from galore_fp8.smoke.probe import BF16_ERROR, E4M3_ERROR, FP8_SUM_ERROR, Inputs, Probe, each_form

GROUPS = 4


def quantizer(s: Inputs, wanted: Form, block: tuple[int, int], dtype: torch.dtype = torch.bfloat16) -> Probe:
    x = s.normal(s.tokens if block == ROW_BLOCK else s.inner, s.width, dtype=dtype)
    call = functools.partial(forms_of, x, wanted, block)
    return Probe(x.shape, call, each_form(call(), x.float()), E4M3_ERROR)


def decoder(s: Inputs) -> Probe:
    coded = CodedMatrix.zeros((s.inner, s.width), s.device)
    coded.store(s.normal(s.inner, s.width))
    out = Forms.empty(coded.shape, Form.ROWS | Form.COLUMNS, coded.codes, SQUARE_BLOCK)
    call = functools.partial(decode_into, coded, out)
    call()
    return Probe(coded.shape, call, each_form(out, coded.to_float()), E4M3_ERROR)


def widened(s: Inputs) -> Probe:
    """Two projections, as of gate and up. The second's stripe starts in the last block, and may wrap."""
    width, rank = round_up(s.width, BLOCK), round_up(s.rank, BLOCK)
    x, projected = _quantized(s.normal(s.tokens, width)), s.normal(s.tokens, 2 * rank)
    starts = (0, width - BLOCK)
    call = functools.partial(
        widen, projected, x, s.integers(starts).unbind(), rank, Form.COLUMNS | Form.SQUARE
    )
    stripes = [dequantize(x).roll(-start, 1)[:, :rank] for start in starts]
    expected = torch.cat([projected[:, :rank], stripes[0], projected[:, rank:], stripes[1]], 1)
    return Probe(expected.shape, call, [(dequantize(call()), expected.T)], E4M3_ERROR)


def dense(s: Inputs, backward: bool = False) -> Probe:
    N, K = (s.width, s.inner) if backward else (s.inner, s.width)
    a, b = _quantized(s.normal(s.tokens, K)), _quantized(s.normal(N, K), SQUARE_BLOCK)
    call = functools.partial(blockwise_gemm, a, b)
    return Probe((s.tokens, N, K), call, [(call(), _product(a, b))], BF16_ERROR)


def weight_gradient(s: Inputs, split: bool = False) -> Probe:
    """With `split`, so few tiles over so long a K that any card shares it out, as at a low rank."""
    M, N, K = (BLOCK, BLOCK, 32 * BLOCK) if split else (s.inner, s.width, s.tokens)
    a, b = _quantized(s.normal(M, K)), _quantized(s.normal(N, K))
    total = s.normal(M, N, dtype=torch.float32) * K**0.5
    expected = total + _product(a, b)
    call = functools.partial(blockwise_gemm, a, b, out=total, accumulate=True)
    return Probe((M, N, K), call, [(call(), expected)], FP8_SUM_ERROR)


def grouped(s: Inputs, contiguous: bool) -> Probe:
    a, b, offsets = _quantized(s.normal(s.tokens, s.width)), _experts(s), _offsets(s)
    if contiguous:
        indices = [group for group, rows in enumerate(_ranges(offsets)) for _ in range(rows.start, rows.stop)]
        call = functools.partial(contiguous_grouped_gemm, a, b, s.integers(indices))
    else:
        call = functools.partial(grouped_gemm, a, b, s.integers(offsets))
    x, weights = dequantize(a), dequantize(b)
    expected = [
        fp32_product(x[rows], weight.T) for rows, weight in zip(_ranges(offsets), weights, strict=True)
    ]
    return Probe((s.tokens, *b.shape), call, [(call(), torch.cat(expected))], BF16_ERROR)


def masked(s: Inputs) -> Probe:
    rows = s.tokens // GROUPS
    a, b = _quantized(s.normal(GROUPS, rows, s.width)), _experts(s)
    counts = s.integers([rows, 0, 1, rows // 3])
    counted = torch.arange(rows, device=s.device) < counts[:, None]
    call = functools.partial(masked_grouped_gemm, a, b, counts)
    return Probe((rows, *b.shape), call, [(call(), _product(a, b) * counted[..., None])], BF16_ERROR)


def grouped_gradient(s: Inputs) -> Probe:
    grad_output, x, offsets = s.normal(s.tokens, s.inner), s.normal(s.tokens, s.width), _offsets(s)
    spans, block_offsets = group_blocks(s.integers(offsets), s.tokens)
    a, b = (quantize_groups(matrix, spans, Form.COLUMNS).columns for matrix in (grad_output, x))
    assert a is not None and b is not None
    out = torch.full((GROUPS, s.inner, s.width), torch.nan, device=s.device)
    call = functools.partial(grouped_weight_gradient, a, b, block_offsets, out=out)
    expected = [_product(_quantized(grad_output[rows].T), _quantized(x[rows].T)) for rows in _ranges(offsets)]
    return Probe((s.tokens, *out.shape), call, [(call(), torch.stack(expected))], FP8_SUM_ERROR)


def mixed_matmul(s: Inputs, dtype: torch.dtype) -> Probe:
    a, b = (s.normal(s.tokens, s.width) * 16).to(dtype), s.normal(s.width, s.inner)
    call = functools.partial(matmul, a, b)
    return Probe((s.tokens, s.inner, s.width), call, [(call(), fp32_product(a, b))], BF16_ERROR)


def _quantized(x: Tensor, block: tuple[int, int] = ROW_BLOCK) -> Quantized:
    """By the reference, so that a faulty quantizer fails only its own check."""
    with force_tier(Tier.REFERENCE):
        return quantize(x, block)


def _product(a: Quantized, b: Quantized) -> Tensor:
    return fp32_product(dequantize(a), dequantize(b).mT)


def _experts(s: Inputs) -> Quantized:
    return _quantized(s.normal(GROUPS, s.inner, s.width), SQUARE_BLOCK)


def _offsets(s: Inputs) -> list[int]:
    """A group of one row, an empty one, and two that are off the tiles."""
    return [0, 1, 1, s.tokens // 3, s.tokens]


def _ranges(offsets: list[int]) -> list[slice]:
    return [slice(first, last) for first, last in pairwise(offsets)]
