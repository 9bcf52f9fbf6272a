"""Grouped FP8 GEMMs for mixture-of-experts layers, on the dense kernel's main loop.

Group sizes are read on the device: nothing here waits for the GPU, and a CUDA graph can be replayed with
new sizes. For the same reason their values are checked only on the CPU; on the GPU they are clamped.
"""

import torch
from torch import Tensor

from galore_fp8.kernels.fp8.quantized import BLOCK, Quantized
from galore_fp8.kernels.gemm.blockwise import check_operands, checked_output, run_gemm
from galore_fp8.kernels.language import ceil_div


def grouped_gemm(
    a: Quantized,
    b: Quantized,
    offsets: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    expected_rows: int | None = None,
) -> Tensor:
    """`out[offsets[g]:offsets[g+1]] = a[offsets[g]:offsets[g+1]] @ b[g].T`, for groups of any size.

    Args:
        a: [M, K] in 1×128 blocks.
        b: [G, N, K].
        offsets: G + 1 ascending row offsets, int32 or int64.
        out: [M, N]. Rows outside every group are left as they are; in a new `out` they are zero.
        expected_rows: A typical group's rows, M / G by default. It affects only the speed.
    """
    check_operands(a, b, dims=(2, 3))
    rows, groups = a.shape[0], b.shape[0]
    check_offsets(offsets, groups, a.data)
    result = checked_output(out, (rows, b.shape[1]), out_dtype, a)
    group_rows = expected_rows or ceil_div(rows, max(groups, 1))
    run_gemm("offsets", a, b, result, bounds=offsets, zero_rest=out is None, group_rows=group_rows)
    return result


def masked_grouped_gemm(
    a: Quantized,
    b: Quantized,
    counts: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    expected_rows: int | None = None,
) -> Tensor:
    """`out[g, :counts[g]] = a[g, :counts[g]] @ b[g].T`.

    Args:
        a: [G, M, K] in 1×128 blocks.
        b: [G, N, K].
        counts: [G], int32 or int64, each at most M.
        out: [G, M, N]. Rows from `counts[g]` on are left as they are; in a new `out` they are zero.
        expected_rows: A typical count, M by default. It affects only the speed.
    """
    check_operands(a, b, dims=(3, 3))
    groups, rows, _ = a.shape
    if b.shape[0] != groups:
        raise ValueError(f"a has {groups} groups and b has {b.shape[0]}")
    _check_indices("counts", counts, groups, a.data, 0, rows)
    result = checked_output(out, (groups, rows, b.shape[1]), out_dtype, a)
    if out is None:
        result.zero_()
    run_gemm("masked", a, b, result, bounds=counts, group_rows=min(expected_rows or rows, rows))
    return result


def contiguous_grouped_gemm(
    a: Quantized, b: Quantized, indices: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """`out[i] = a[i] @ b[indices[i]].T`, for any indices. It is fast where equal ones lie in long runs.

    Args:
        a: [M, K] in 1×128 blocks.
        b: [G, N, K].
        indices: [M], int32 or int64; −1 marks padding.
        out: [M, N]. Rows of padding are left as they are; in a new `out`, of BF16, they are zero.
    """
    check_operands(a, b, dims=(2, 3))
    rows, groups = a.shape[0], b.shape[0]
    _check_indices("indices", indices, rows, a.data, -1, groups - 1)
    result = checked_output(out, (rows, b.shape[1]), torch.bfloat16, a)
    if rows == 0:
        return result
    run_of_row = (indices.diff(prepend=indices[:1]) != 0).cumsum(0)
    offsets = torch.searchsorted(run_of_row, torch.arange(rows + 1, device=indices.device))
    owners = torch.cat([indices[offsets[:-1].clamp(max=rows - 1)], run_of_row[-1:] + 1])
    group_rows = ceil_div(rows, max(groups, 1))
    run_gemm(
        "offsets", a, b, result, bounds=offsets, owners=owners, zero_rest=out is None, group_rows=group_rows
    )
    return result


def group_blocks(offsets: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Cut each group of `rows` rows into blocks of up to 128, for the weight gradient's scales.

    Returns the first and last row of each block, [B, 2], for `quantize_groups`, and the G + 1 block
    offsets for `grouped_weight_gradient`. B covers any sizes; the blocks left over are empty.
    """
    offsets = offsets.clamp(0, rows)
    groups = len(offsets) - 1
    sizes = offsets.diff(prepend=offsets[:1]).clamp(min=0)
    block_offsets = ((sizes + BLOCK - 1) // BLOCK).cumsum(0)
    block = torch.arange(rows // BLOCK + groups, device=offsets.device)
    group = torch.searchsorted(block_offsets[1:], block, right=True).clamp(max=groups - 1)
    first = offsets[group] + (block - block_offsets[group]) * BLOCK
    return torch.stack([first, torch.minimum(first + BLOCK, offsets[group + 1])], 1).int(), block_offsets


def grouped_weight_gradient(
    grad_output: Quantized, inputs: Quantized, block_offsets: Tensor, *, out: Tensor, accumulate: bool = False
) -> Tensor:
    """`out[g] = dY[rows of g].T @ X[rows of g]`, [G, N, K]; zero for an empty group.

    `grad_output` [N, 128 B] and `inputs` [K, 128 B] are the transposed forms from `quantize_groups`.
    """
    check_operands(grad_output, inputs, dims=(2, 2))
    checked_output(out, (len(block_offsets) - 1, grad_output.shape[0], inputs.shape[0]), out.dtype, inputs)
    run_gemm("depth", grad_output, inputs, out, bounds=block_offsets, accumulate=accumulate)
    return out


def check_offsets(offsets: Tensor, groups: int, x: Tensor) -> None:
    """Raise unless `offsets` can divide the rows of `x` into `groups` groups."""
    _check_indices("offsets", offsets, groups + 1, x, 0, x.shape[0])
    if _is_readable(offsets) and (offsets.diff() < 0).any():
        raise ValueError(f"offsets must not decrease: {offsets.tolist()}")


def _check_indices(name: str, indices: Tensor, length: int, data: Tensor, lowest: int, highest: int) -> None:
    if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{name} must be an int32 or int64 tensor, not {getattr(indices, 'dtype', type(indices))}"
        )
    if indices.shape != (length,) or indices.device != data.device:
        found = f"{list(indices.shape)} on {indices.device}"
        raise ValueError(f"{name} must be [{length}] on {data.device}, not {found}")
    if _is_readable(indices) and ((indices < lowest) | (indices > highest)).any():
        found = f"{indices.min()} to {indices.max()}"
        raise ValueError(f"{name} must lie between {lowest} and {highest}, not {found}")


def _is_readable(indices: Tensor) -> bool:
    return indices.device.type == "cpu" and not torch.compiler.is_compiling()
