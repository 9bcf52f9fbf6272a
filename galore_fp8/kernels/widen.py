"""Put a stripe of X's own columns after each projection X Qᵀ, and quantize the whole, transposed.

That is X [Q; I]ᵀ for some rows I of the identity, without the product with them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from galore_fp8.kernels.forms import (
    Form,
    Forms,
    inf_to_nan,
    load_tile,
    store_columns,
    tile_columns,
    tile_rows,
)
from galore_fp8.kernels.language import ceil_div, tl, triton
from galore_fp8.kernels.quantize import COLUMNS_TILE
from galore_fp8.kernels.quantized import BLOCK, Quantized, dequantize
from galore_fp8.kernels.relaunch import launch


def widen(projected: Tensor, x: Quantized, starts: Sequence[Tensor], width: int) -> Quantized:
    """[Z₁, S₁, …, Zₙ, Sₙ]ᵀ in 1×128 blocks, from `projected` = [Z₁, …, Zₙ] of shape [M, n·r].

    Sᵢ is the `width` columns of x [M, K] from `starts[i]` on, wrapping around. The starts are scalars that
    only the device reads, so a CUDA graph can be replayed with others. They, r, `width` and K are multiples
    of 128, and both matrices have contiguous rows.
    """
    (height, columns), count = x.shape, len(starts)
    rank = projected.shape[1] // count
    assert rank % BLOCK == width % BLOCK == columns % BLOCK == 0
    out = Forms.empty((height, count * (rank + width)), Form.COLUMNS, projected)
    assert out.columns is not None
    if not out.takes_kernel(projected.device):
        values, offsets = dequantize(x), torch.arange(width, device=projected.device)
        stripes = [values[:, (start + offsets) % columns] for start in starts]
        pairs = zip(projected.float().split(rank, 1), stripes, strict=True)
        out.fill_reference(torch.cat([part for pair in pairs for part in pair], 1))
    elif height:
        launch(
            widen_kernel, projected.device, ceil_div(height, BLOCK) * len(out.columns.data) // BLOCK,
            projected, projected.stride(0), x.data, x.data.stride(0), x.scale, *x.scale.stride(),
            tuple(starts), out.sinks()[2], height, rank // BLOCK, width // BLOCK, columns // BLOCK,
            num_warps=COLUMNS_TILE["num_warps"],
        )  # fmt: skip
    return out.columns


@triton.jit(do_not_specialize=["rank_blocks", "stripe_blocks", "input_blocks"])
def widen_kernel(
    projected, projected_stride, data, data_stride, scales, scales_down, scales_across,
    starts, columns, height, rank_blocks, stripe_blocks, input_blocks,
):  # fmt: skip
    each = rank_blocks + stripe_blocks
    row_block, block = tl.program_id(0) // (len(starts) * each), tl.program_id(0) % (len(starts) * each)
    matrix, place = block // each, block % each
    row = row_block * 128 + tile_rows(128)
    if place < rank_blocks:
        column = tile_columns(matrix * rank_blocks + place)
        tile = load_tile(projected, projected_stride, row, column, height, None)
        store_columns(inf_to_nan(tile), columns, 0, row_block, block, False)
    else:
        start = tl.load(starts[0])
        for i in tl.static_range(1, len(starts)):
            start = tl.where(matrix == i, tl.load(starts[i]), start)
        source = (start // 128 + place - rank_blocks) % input_blocks
        scale = tl.load(scales + row * scales_down + source * scales_across, row < height, 0.0)
        stripe = load_tile(data, data_stride, row, tile_columns(source), height, None) * scale[:, None]
        store_columns(stripe, columns, 0, row_block, block, False)
