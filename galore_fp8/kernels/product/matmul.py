"""A general matrix product of plain tensors, whose two dtypes may differ.

The operands meet in a type that holds both exactly, so the only errors are those of the sum and of the
result's rounding, unless an option trades some away for speed.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from galore_fp8.kernels.dispatch import Tier, opaque, tier
from galore_fp8.kernels.product.kernel import launch_product
from galore_fp8.kernels.product.operands import AlignedOperand, fp32_product, operand, tf32_operand
from galore_fp8.kernels.product.tiles import matmul_tiles
from galore_fp8.kernels.stacks import FLOAT_TYPES

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_ORDER = (torch.int8, torch.float16, torch.bfloat16, torch.float32)
_PRECISIONS = ("ieee", "tf32", "tf32x3")
_MOST_SPLITS = 1024
# An 8-bit operand that this many rows or columns of the other will read is widened once, beforehand.
_WIDEN_AHEAD = 512


def _higher_type(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    first, second = (torch.float16 if dtype in _FP8 else dtype for dtype in (a, b))
    return _ORDER[max(_ORDER.index(first), _ORDER.index(second))]


def _operands(
    a: Tensor, b: Tensor, acc_dtype: torch.dtype, precision: str, fast_accum: bool
) -> tuple[AlignedOperand, AlignedOperand, str]:
    """a [M, K] and b [N, K] as the kernel takes them, and the precision of its products."""
    types, has_fp8 = {a.dtype, b.dtype}, tier(a.device) >= Tier.FP8
    if acc_dtype == torch.int32 or (fast_accum and has_fp8 and types <= set(_FP8)):
        return operand(a, k_major=True), operand(b, k_major=True), "tf32"
    if types == {torch.float16, torch.bfloat16}:  # Neither holds the other, but TF32 holds both.
        types, precision = {torch.float32}, "tf32"
    if torch.float32 in types:
        if precision == "ieee":
            return operand(a, torch.float32), operand(b, torch.float32), precision
        wide = b if b.dtype in FLOAT_TYPES else b.to(torch.float16)
        return operand(a, torch.float32), tf32_operand(wide, with_low=precision == "tf32x3"), "tf32"

    common = torch.bfloat16 if torch.bfloat16 in types else torch.float16

    def prepared(matrix: Tensor, other: Tensor) -> AlignedOperand:
        in_loop = other.dtype == common and len(other) < _WIDEN_AHEAD
        return operand(matrix, None if in_loop and (has_fp8 or matrix.dtype not in _FP8) else common)

    return prepared(a, b), prepared(b, a), "tf32"


def _finish(product: Tensor, alpha: float, source: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    product = product * int(alpha) if out_dtype == torch.int32 else product.float() * alpha
    if source is not None:
        product += source.to(product.dtype)
    return product.to(out_dtype)


def _product_reference(a: Tensor, b: Tensor, acc_dtype: torch.dtype) -> Tensor:
    if acc_dtype == torch.int32:  # fp64 is exact here, and unlike integers has a product on every device.
        return (a.double() @ b.double()).long().int()
    return fp32_product(a, b).to(acc_dtype)


def _allocate(a: Tensor, b: Tensor, source: Tensor | None, out_dtype: torch.dtype, *_: Any) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]), dtype=out_dtype)


@opaque("matmul", fake=_allocate)
def _matmul(
    a: Tensor, b: Tensor, source: Tensor | None, out_dtype: torch.dtype, acc_dtype: torch.dtype,
    precision: str, fast_accum: bool, split_k: int, alpha: float,
) -> Tensor:  # fmt: skip
    if tier(a.device) < Tier.TRITON or a.numel() == 0 or b.numel() == 0:
        return _finish(_product_reference(a, b, acc_dtype), alpha, source, out_dtype)
    left, right, precision = _operands(a, b.mT, acc_dtype, precision, fast_accum)
    tiles = matmul_tiles(left, right, precision)
    if split_k > 1:
        part_dtype = torch.int32 if acc_dtype == torch.int32 else torch.float32
        parts = a.new_empty((split_k, a.shape[0], b.shape[1]), dtype=part_dtype)
        tiles = tiles._replace(splits=split_k, resident=0)
        launch_product(left, right, [parts], tiles, precision=precision, accumulator=acc_dtype)
        return _finish(parts.sum(0, dtype=part_dtype), alpha, source, out_dtype)
    out = _allocate(a, b, source, out_dtype)
    launch_product(
        left, right, [out], tiles, precision=precision, accumulator=acc_dtype,
        alpha=int(alpha) if out_dtype == torch.int32 else alpha,
        source=None if source is None else source.contiguous(),
    )  # fmt: skip
    return out


def _check_operands(a: Tensor, b: Tensor) -> None:
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"matmul takes a [M, K] and b [K, N], not {list(a.shape)} and {list(b.shape)}")
    if a.device != b.device:
        raise ValueError(f"a is on {a.device} and b on {b.device}")
    for name, matrix in (("a", a), ("b", b)):
        if matrix.dtype not in _ORDER + _FP8:
            raise ValueError(
                f"{name} is {matrix.dtype}; matmul takes fp32, fp16, BF16, int8, e4m3fn and e5m2"
            )


def _result_types(
    a: Tensor, b: Tensor, out_dtype: torch.dtype | None, acc_dtype: torch.dtype | None
) -> tuple[torch.dtype, torch.dtype]:
    """The output's and the accumulator's dtype, checked, with their defaults filled in."""
    higher = _higher_type(a.dtype, b.dtype)
    accumulators = {
        torch.int8: (torch.int32, torch.float32),
        torch.float16: (torch.float32, torch.float16),
    }.get(higher, (torch.float32,))
    if acc_dtype is None:
        acc_dtype = accumulators[0]
    elif acc_dtype not in accumulators:
        raise ValueError(f"acc_dtype for {a.dtype} × {b.dtype} is one of {accumulators}, not {acc_dtype}")
    if out_dtype is None:
        return acc_dtype if higher == torch.int8 else higher, acc_dtype
    if out_dtype not in FLOAT_TYPES and not out_dtype == acc_dtype == torch.int32:
        raise ValueError(f"out_dtype is fp32, BF16 or fp16, or int32 for a sum in int32; not {out_dtype}")
    return out_dtype, acc_dtype


def _checked_source(
    source: Tensor, shape: tuple[int, int], out_dtype: torch.dtype, device: torch.device
) -> Tensor:
    dtypes = (torch.int32, torch.int8) if out_dtype == torch.int32 else (*_ORDER, torch.int32)
    fits = source.dim() <= 2 and all(
        size in (1, full) for size, full in zip(source.shape[::-1], shape[::-1], strict=False)
    )
    if not fits or source.dtype not in dtypes or source.device != device:
        raise ValueError(
            f"source must broadcast to {list(shape)}, lie on {device} and be one of {dtypes}; "
            f"it is {source.dtype} {list(source.shape)} on {source.device}"
        )
    return source.detach().expand(shape)


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    acc_dtype: torch.dtype | None = None,
    precision: Literal["ieee", "tf32", "tf32x3"] = "ieee",
    fast_accum: bool = False,
    split_k: int = 1,
    alpha: float = 1.0,
    source: Tensor | None = None,
) -> Tensor:
    """alpha · a [M, K] @ b [K, N] + source, as a new contiguous tensor. It records no gradient.

    Args:
        a, b: fp32, fp16, BF16, int8, e4m3 or e5m2, in any pair and with any strides.
        out_dtype: By default the higher of int8 < fp16 < BF16 < fp32, FP8 counting as fp16. Two int8
            operands give exact int32.
        acc_dtype: fp32 by default, or int32 for two int8 operands. fp16 is allowed where that is the
            higher type.
        precision: How a GPU multiplies when an operand is fp32. "tf32x3" is as accurate as "ieee" and runs
            on the tensor cores, but turns an Inf into NaN.
        fast_accum: Multiply two FP8 operands on the FP8 tensor cores, whose sums keep fewer bits.
        split_k: Sum K in this many parts, for a long K and a small result. The result is deterministic.
        source: Broadcast to [M, N] and added before the result is rounded.
    """
    _check_operands(a, b)
    out_dtype, acc_dtype = _result_types(a, b, out_dtype, acc_dtype)
    if precision not in _PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(_PRECISIONS)}, not {precision!r}")
    if not isinstance(split_k, int) or not 1 <= split_k <= _MOST_SPLITS:
        raise ValueError(f"split_k must be an integer from 1 to {_MOST_SPLITS}, not {split_k!r}")
    if out_dtype == torch.int32 and not (abs(alpha) < 2**31 and alpha == int(alpha)):
        raise ValueError(f"alpha={alpha} is not an int32, so it needs a floating out_dtype")
    if source is not None:
        source = _checked_source(source, (a.shape[0], b.shape[1]), out_dtype, a.device)
    options = (out_dtype, acc_dtype, precision, bool(fast_accum), split_k, float(alpha))
    return _matmul(a.detach(), b.detach(), source, *options)
