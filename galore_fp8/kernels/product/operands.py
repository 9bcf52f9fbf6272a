"""Operands of the plain (unscaled) products, laid out so that the tensor cores can be fed at full rate.

A main loop pipelines its loads only if it can prove them 16-byte aligned, masks included. So an operand's
rows start on multiples of 16 elements, and zeros follow a ragged row up to the next one. Hopper also reads
8-bit and TF32 operands from shared memory only with K contiguous.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from galore_fp8.kernels.language import ceil_div, round_up, tl, triton


class AlignedOperand(NamedTuple):
    """Matrices [..., rows, K]: A as it stands, B transposed.

    Attributes:
        stride: From one row to the next if `k_major`, else from one k to the next.
        low: With the same layout, what rounding `data` to TF32 left out.
    """

    data: Tensor
    k_major: bool
    stride: int
    batch_stride: int
    low: Tensor | None = None


def padded_empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A tensor of `shape` for the caller to fill, with zeros behind each ragged row."""
    if shape[-1] % 16 == 0:
        return like.new_empty(shape, dtype=dtype)
    return like.new_zeros((*shape[:-1], round_up(shape[-1], 16)), dtype=dtype)[..., : shape[-1]]


def padded_operand(data: Tensor, low: Tensor | None = None) -> AlignedOperand:
    """The operand that `padded_empty` allocated."""
    strides = data.stride()
    return AlignedOperand(
        data, True, round_up(data.shape[-1], 16), strides[0] if len(strides) == 3 else 0, low
    )


def operand(matrices: Tensor, dtype: torch.dtype | None = None, *, k_major: bool = False) -> AlignedOperand:
    """`matrices` [rows, K] or [n, rows, K], copied only if its layout or dtype will not do."""
    *batch, row_stride, k_stride = matrices.stride()
    along_k = k_major or k_stride == 1 or row_stride != 1
    unit, stride = (k_stride, row_stride) if along_k else (row_stride, k_stride)
    batch_stride = batch[0] if batch else 0
    extent = matrices.shape[-1 if along_k else -2]
    aligned = (matrices.data_ptr() | stride | batch_stride | extent) % 16 == 0
    if unit == 1 and aligned and stride >= extent and dtype in (None, matrices.dtype):
        return AlignedOperand(matrices, along_k, stride, batch_stride)
    source = matrices if along_k else matrices.mT
    copy = padded_operand(padded_empty(source, source.shape, dtype or source.dtype).copy_(source))
    return copy if along_k else copy._replace(data=copy.data.mT, k_major=False)


@triton.jit
def truncate_to_tf32(value):
    """What the tensor cores see of an fp32 value."""
    return (value.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def round_to_tf32(value):
    raised = (value.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)
    # Neither a NaN nor the largest finite values have room for the carry.
    return truncate_to_tf32(tl.where(tl.abs(value) < 3.4e38, raised, value))


@triton.jit
def _split_kernel(source, high, low, rows, K, batch_stride, row_stride, k_stride, TILE: tl.constexpr):
    across = tl.cdiv(K, TILE)
    per_matrix = tl.cdiv(rows, TILE) * across
    matrix, tile = (tl.program_id(0) // per_matrix).to(tl.int64), tl.program_id(0) % per_matrix
    row = (tile // across * TILE + tl.arange(0, TILE)[:, None]).to(tl.int64)
    k = (tile % across * TILE + tl.arange(0, TILE)[None, :]).to(tl.int64)
    source += matrix * batch_stride + row * row_stride + k * k_stride
    value = tl.load(source, (row < rows) & (k < K), 0).to(tl.float32)
    rounded = round_to_tf32(value)
    padded = tl.cdiv(K, 16) * 16
    offsets, inside = (matrix * rows + row) * padded + k, (row < rows) & (k < padded)
    tl.store(high + offsets, rounded, inside)
    if low is not None:
        tl.store(low + offsets, round_to_tf32(value - rounded), inside)


def tf32_operand(matrices: Tensor, *, with_low: bool) -> AlignedOperand:
    """A K-major copy rounded to TF32, which the tensor cores would truncate; and the remainder if asked.

    Splitting B here, once, keeps the three-product form of fp32 from doing it again for every tile.
    """
    shape, strides = matrices.shape, matrices.stride()
    high = padded_empty(matrices, shape, torch.float32)
    low = padded_empty(matrices, shape, torch.float32) if with_low else None
    count, batch_stride = (shape[0], strides[0]) if len(shape) == 3 else (1, 0)
    programs = count * ceil_div(shape[-2], 32) * ceil_div(shape[-1], 32)
    _split_kernel[(programs,)](matrices, high, low, *shape[-2:], batch_stride, *strides[-2:], TILE=32)
    return padded_operand(high, low)


def projection_operands(a: Tensor, b: Tensor, allow_tf32: bool) -> tuple[AlignedOperand, AlignedOperand]:
    """For a [..., M, K] times b [..., N, K]ᵀ: in their 16-bit type if they share one, else in fp32."""
    if a.dtype == b.dtype != torch.float32:
        return operand(a), operand(b)
    if allow_tf32 and b.stride(-1) == 1:  # Rounding alone is not worth a launch.
        return operand(a, torch.float32), operand(b, torch.float32)
    return operand(a, torch.float32), tf32_operand(b, with_low=not allow_tf32)


@contextlib.contextmanager
def tf32_matmuls(allowed: bool) -> Iterator[None]:
    """Decide whether torch's own fp32 products on a GPU use TF32, whatever the process has set."""
    backend = torch.backends.cuda.matmul
    previous = backend.fp32_precision
    backend.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        backend.fp32_precision = previous


def fp32_product(a: Tensor, b: Tensor) -> Tensor:
    """The references' product: true fp32, under autocast too."""
    with tf32_matmuls(False), torch.autocast(a.device.type, enabled=False):
        return a.float() @ b.float()
