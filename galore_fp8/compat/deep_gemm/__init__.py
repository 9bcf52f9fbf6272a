"""DeepGEMM's interface of mid-2025: `from galore_fp8.compat import deep_gemm` replaces `import deep_gemm`."""

from galore_fp8.compat.deep_gemm.jit_kernels import (
    ceil_div,
    gemm_fp8_fp8_bf16_nt,
    get_col_major_tma_aligned_tensor,
    get_m_alignment_for_contiguous_layout,
    k_grouped_wgrad_gemm_fp8_fp8_fp32_nt,
    m_grouped_gemm_fp8_fp8_bf16_nt_contiguous,
    m_grouped_gemm_fp8_fp8_bf16_nt_masked,
    m_grouped_gemm_fp8_fp8_bf16_nt_offset,
    wgrad_gemm_fp8_fp8_fp32_nt,
)
from galore_fp8.compat.deep_gemm.utils import (
    bench_kineto,
    calc_diff,
    per_block_cast_to_fp8,
    per_token_cast_to_fp8,
)

__all__ = [
    "bench_kineto",
    "calc_diff",
    "ceil_div",
    "gemm_fp8_fp8_bf16_nt",
    "get_col_major_tma_aligned_tensor",
    "get_m_alignment_for_contiguous_layout",
    "k_grouped_wgrad_gemm_fp8_fp8_fp32_nt",
    "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous",
    "m_grouped_gemm_fp8_fp8_bf16_nt_masked",
    "m_grouped_gemm_fp8_fp8_bf16_nt_offset",
    "per_block_cast_to_fp8",
    "per_token_cast_to_fp8",
    "wgrad_gemm_fp8_fp8_fp32_nt",
]
