"""Sizes and layouts. Our kernels require none of them, but read scales in this layout without a copy."""

from torch import Tensor

from galore_fp8.kernels.fp8.quantized import BLOCK
from galore_fp8.kernels.language import ceil_div, round_up  # noqa: F401 (DeepGEMM has ceil_div here)


def get_m_alignment_for_contiguous_layout() -> int:
    return BLOCK


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """`x` elements, rounded up to a multiple of 16 bytes."""
    return round_up(x, 16 // element_size)


def get_col_major_tma_aligned_tensor(x: Tensor) -> Tensor:
    """`x` [..., M, K] with each column contiguous and 16-byte aligned; itself if it already is."""
    *batch, height, width = x.shape
    padded = x.new_empty(*batch, width, get_tma_aligned_size(height, x.itemsize))
    aligned = padded[..., :height].mT
    return x if x.stride() == aligned.stride() and x.data_ptr() % 16 == 0 else aligned.copy_(x)
