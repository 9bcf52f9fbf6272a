"""The GEMMs. Each operand is a pair of E4M3 values and fp32 scales, with any strides."""

from collections.abc import Sequence

from torch import Tensor

from galore_fp8.compat.deep_gemm.jit_kernels.utils import (
    ceil_div,
    get_col_major_tma_aligned_tensor,
    get_m_alignment_for_contiguous_layout,
)
from galore_fp8.kernels import Quantized, blockwise_gemm, grouped_gemm, masked_grouped_gemm
from galore_fp8.kernels.fp8.quantized import BLOCK, ROW_BLOCK, SQUARE_BLOCK
from galore_fp8.kernels.gemm.grouped import contiguous_grouped_gemm

__all__ = [
    "ceil_div",
    "gemm_fp8_fp8_bf16_nt",
    "get_col_major_tma_aligned_tensor",
    "get_m_alignment_for_contiguous_layout",
    "k_grouped_wgrad_gemm_fp8_fp8_fp32_nt",
    "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous",
    "m_grouped_gemm_fp8_fp8_bf16_nt_masked",
    "m_grouped_gemm_fp8_fp8_bf16_nt_offset",
    "wgrad_gemm_fp8_fp8_fp32_nt",
]

Pair = tuple[Tensor, Tensor]


def gemm_fp8_fp8_bf16_nt(lhs: Pair, rhs: Pair, out: Tensor) -> None:
    """`out = lhs @ rhs.T`, for lhs [M, K] in 1×128 blocks and rhs [N, K] in 128×128 blocks."""
    blockwise_gemm(*_operands(lhs, rhs), out=out)


def wgrad_gemm_fp8_fp8_fp32_nt(lhs: Pair, rhs: Pair, out: Tensor) -> None:
    """`out += lhs @ rhs.T`, both in 1×128 blocks. Scales may also be shaped [⌈K / 128⌉, rows]."""
    a, b = _operands(lhs, rhs, ROW_BLOCK)
    blockwise_gemm(_with_scales_by_row(a, b), _with_scales_by_row(b, a), out=out, accumulate=True)


def k_grouped_wgrad_gemm_fp8_fp8_fp32_nt(
    lhs: Pair, rhs: Pair, out: Tensor, batch_sizes: Sequence[int]
) -> None:
    """`out[g] += lhs[g] @ rhs[g].T` for out [G, M, N], where group g has K = `batch_sizes[g]`.

    An operand's values are its matrices [rows, K] end to end, and its scales their [⌈K / 128⌉, rows] stacked.
    """
    if out.dim() != 3 or len(out) != len(batch_sizes):
        raise ValueError(f"out must be [{len(batch_sizes)}, M, N], one matrix a group, not {list(out.shape)}")
    a, b = _operands(lhs, rhs, ROW_BLOCK)
    groups = zip(
        _unpacked(a, out.shape[1], batch_sizes), _unpacked(b, out.shape[2], batch_sizes), out, strict=True
    )
    for left, right, total in groups:
        blockwise_gemm(left, right, out=total, accumulate=True)


def m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(lhs: Pair, rhs: Pair, out: Tensor, m_indices: Tensor) -> None:
    """`out[i] = lhs[i] @ rhs[m_indices[i]].T`. Rows whose index is −1 are left as they are."""
    contiguous_grouped_gemm(*_operands(lhs, rhs), m_indices, out=out)


def m_grouped_gemm_fp8_fp8_bf16_nt_masked(
    lhs: Pair, rhs: Pair, out: Tensor, masked_m: Tensor, expected_m: int
) -> None:
    """`out[g] = lhs[g] @ rhs[g].T` on the first `masked_m[g]` rows. `expected_m` affects only the speed."""
    masked_grouped_gemm(*_operands(lhs, rhs), masked_m, out=out, expected_rows=expected_m)


def m_grouped_gemm_fp8_fp8_bf16_nt_offset(
    lhs: Pair, rhs: Pair, offsets: Tensor, out: Tensor, expected_m: int
) -> None:
    """Rows `offsets[g]:offsets[g+1]` are multiplied with `rhs[g].T`. `expected_m` affects only the speed."""
    grouped_gemm(*_operands(lhs, rhs), offsets, out=out, expected_rows=expected_m)


def _operands(lhs: Pair, rhs: Pair, rhs_block: tuple[int, int] = SQUARE_BLOCK) -> tuple[Quantized, Quantized]:
    for name, pair in (("lhs", lhs), ("rhs", rhs)):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"{name} must be a pair of E4M3 values and fp32 scales")
    return Quantized(*lhs, ROW_BLOCK), Quantized(*rhs, rhs_block)


def _with_scales_by_row(q: Quantized, other: Quantized) -> Quantized:
    """Square scales could lie either way: they lie as the other operand's do, and else by row."""
    shown = q if len(set(q.scale.shape)) > 1 else other
    by_row = (shown.shape[0], ceil_div(shown.shape[-1], BLOCK))
    is_transposed = shown.scale.shape != by_row and shown.scale.shape[::-1] == by_row
    return Quantized(q.data, q.scale.T, q.block) if is_transposed else q


def _unpacked(q: Quantized, rows: int, depths: Sequence[int]) -> list[Quantized]:
    data = q.data.flatten().split([rows * depth for depth in depths])
    scales = q.scale.split([ceil_div(depth, BLOCK) for depth in depths])
    return [
        Quantized(values.view(rows, depth), scale.T, ROW_BLOCK)
        for values, scale, depth in zip(data, scales, depths, strict=True)
    ]
