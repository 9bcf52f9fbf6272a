"""The copies of weights and bases that GEMMs read, and the scope in which they are made only once."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from galore_fp8.kernels.fp8.forms import Form, Forms, Operand
from galore_fp8.kernels.fp8.quantize import quantize_into
from galore_fp8.kernels.fp8.quantized import BLOCK, SQUARE_BLOCK
from galore_fp8.kernels.language import round_up

# Not thread-local, since backward runs on autograd's threads. An entry holds its sources, to pin their ids.
_kept: dict[Hashable, tuple[Forms, Sequence[Tensor]]] | None = None


@contextlib.contextmanager
def reuse_weights() -> Iterator[None]:
    """Inside, each weight is quantized once. Open it around one step's micro-batches, and change no weight.

    The scope is explicit because nothing tells us when a weight changes: fused optimizers and writes
    through `.data` leave its `_version` as it was. It holds two bytes for each FP8 weight.
    """
    global _kept
    outer, _kept = _kept, {} if _kept is None else _kept
    try:
        yield
    finally:
        _kept = outer


def stack_starts(matrices: Sequence[Tensor]) -> list[int]:
    """The row where each matrix begins in their stack, then its height. No block spans two matrices."""
    if len(matrices) == 1:
        return [0, matrices[0].shape[0]]
    return [0, *accumulate(round_up(matrix.shape[0], BLOCK) for matrix in matrices)]


def stacked(
    matrices: Sequence[Tensor], width: int, form: Form, dtype: torch.dtype | None, later: Form = Form.NONE
) -> Operand:
    """The matrices one above the other, padded with zeros to `width` columns, by rows or by columns.

    Args:
        dtype: None for FP8 in 128×128 blocks.
        later: A form that will be asked for too. Under `reuse_weights` it comes from the same pass.
    """
    if _kept is None:
        copy = _stack(matrices, width, form, dtype)
    else:
        key = (*map(id, matrices), width, dtype)
        if (key, form) not in _kept:
            made = (_stack(matrices, width, form | later, dtype), matrices)
            _kept.update({(key, each): made for each in form | later})
        copy = _kept[key, form][0]
    return copy.by_rows() if form == Form.ROWS else copy.by_columns()


def _stack(matrices: Sequence[Tensor], width: int, wanted: Form, dtype: torch.dtype | None) -> Forms:
    starts = stack_starts(matrices)
    shape = (starts[-1], width)
    if dtype is None:
        copy = Forms.empty(shape, wanted, matrices[0], SQUARE_BLOCK)
        for matrix, start, end in zip(matrices, starts, starts[1:], strict=False):
            quantize_into(matrix, copy if len(matrices) == 1 else copy.narrow(0, start, end - start))
        return copy
    if matrices[0].shape == shape:
        return Forms(matrices[0].detach().to(dtype))
    is_padded = sum(matrix.numel() for matrix in matrices) < shape[0] * width
    plain = (torch.zeros if is_padded else torch.empty)(shape, dtype=dtype, device=matrices[0].device)
    for matrix, start in zip(matrices, starts, strict=False):
        plain[start : start + len(matrix), : matrix.shape[1]] = matrix
    return Forms(plain)
