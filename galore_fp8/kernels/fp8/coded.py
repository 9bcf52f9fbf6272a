"""How a weight is stored in 8 bits, and how it becomes a GEMM's operand.

The codes are int8, with a scale for each 128 values of a row. They lie four times as close as E4M3's values
do, so they can take a run's updates, and add only 6% to the operand's squared error.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from galore_fp8.kernels.dispatch import Tier, on_device, tier
from galore_fp8.kernels.fp8.forms import (
    SQUARE_TILE,
    THIN_TILE,
    Forms,
    emit,
    load_raw,
    store_squares,
    tile_columns,
    tile_rows,
)
from galore_fp8.kernels.fp8.quantized import BLOCK
from galore_fp8.kernels.language import ceil_div, tl, triton
from galore_fp8.kernels.relaunch import launch

# The code of a block's largest value when its scale is chosen. The rest of int8 is room to grow.
PEAK_CODE = 120.0
# That of a block of zeros. An update divided by it stays within fp32.
SMALLEST_SCALE = 2.0**-80
_ROWS_TILE = {"ROWS": BLOCK, "num_warps": 4}


@dataclass(frozen=True, eq=False)
class CodedMatrix:
    """int8 `codes` [..., M, N] times fp32 `scales` [..., M, ⌈N / 128⌉], both contiguous.

    A block that is not finite has a scale that is not.
    """

    codes: Tensor
    scales: Tensor

    @staticmethod
    def zeros(shape: Sequence[int], device: torch.device | str) -> CodedMatrix:
        blocks = (*shape[:-1], ceil_div(shape[-1], BLOCK))
        return CodedMatrix(
            torch.zeros(tuple(shape), dtype=torch.int8, device=device),
            torch.zeros(blocks, dtype=torch.float32, device=device),
        )

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def __getitem__(self, index: int | slice) -> CodedMatrix:
        return CodedMatrix(self.codes[index], self.scales[index])

    def __len__(self) -> int:
        return len(self.codes)

    def as_matrix(self) -> CodedMatrix:
        """A view of a stack's matrices, one above the other."""
        return CodedMatrix(self.codes.flatten(0, -2), self.scales.flatten(0, -2))

    def to_float(self) -> Tensor:
        return self.unblocked(in_blocks(self.codes).mul_(self.scales[..., None]))

    def store(self, values: Tensor) -> None:
        """Round `values`, of this shape and on any device, to nearest."""
        blocks = in_blocks(values.to(self.device))
        peaks = torch.linalg.vector_norm(blocks, torch.inf, dim=-1)
        self.scales.copy_((peaks / PEAK_CODE).clamp_(min=SMALLEST_SCALE))
        self.codes.copy_(self.unblocked(blocks.div_(self.scales[..., None]).round_().nan_to_num_(0)))

    def unblocked(self, blocks: Tensor) -> Tensor:
        return blocks.flatten(-2)[..., : self.shape[-1]]


CodedMatrices = Sequence[CodedMatrix] | CodedMatrix  # as `stacks.Matrices`


def in_blocks(values: Tensor) -> Tensor:
    """An fp32 copy [..., blocks, 128], padded with zeros."""
    missing = -values.shape[-1] % BLOCK
    padded = F.pad(values, (0, missing)) if missing else values
    return padded.to(torch.float32, copy=True).unflatten(-1, (-1, BLOCK))


def decode(coded: CodedMatrix, dtype: torch.dtype) -> Tensor:
    """The values of a matrix or of a stack."""
    values = torch.empty(coded.shape, dtype=dtype, device=coded.device)
    decode_into(coded, Forms(values))
    return values


def decode_into(coded: CodedMatrix, out: Forms) -> None:
    """Fill the plain form of `out`, or else its FP8 forms, whose 128×128 blocks may pass the edges."""
    if not out.takes_kernel(coded.device):
        out.fill_reference(coded.to_float())
        return
    if out.plain is not None:
        coded, out = coded.as_matrix(), Forms(out.plain.flatten(0, -2))
    count, height, width = (1, *coded.shape)[-3:]
    options = dict(SQUARE_TILE if out.columns else _ROWS_TILE if out.rows else THIN_TILE)
    if options == _ROWS_TILE and tier(coded.device) == Tier.HOPPER:
        options["maxnreg"] = 168  # Three programs to an SM. On Ada this spills.
    rows = options.pop("ROWS")
    with on_device(coded.device):
        launch(
            decode_kernel, coded.device, count * ceil_div(height, rows) * ceil_div(width, BLOCK),
            coded.codes, coded.scales, *out.sinks(), height, width, rows, **options,
        )  # fmt: skip


@triton.jit
def decode_kernel(codes, scales, plain, rows, columns, height, width, ROWS: tl.constexpr):
    row_blocks, blocks = tl.cdiv(height, ROWS), tl.cdiv(width, 128)
    row_block, block = tl.program_id(0) // blocks % row_blocks, tl.program_id(0) % blocks
    batch = (tl.program_id(0) // blocks // row_blocks).to(tl.int64)
    codes, scales = codes + batch * height * width, scales + batch * height * blocks
    row = row_block * ROWS + tile_rows(ROWS)
    scale = tl.load(scales + row * blocks + block, row < height, 0.0)
    tile = load_raw(codes, width, row, tile_columns(block), height, width)
    if columns is None:  # As the low bits of 1.5 × 2²³, codes become floats sooner than by a conversion.
        tile = (tile.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    tile = tile.to(tl.float32) * scale[:, None]
    if plain is None:
        store_squares(tile, rows, columns, batch, row, row_block, block, False)
    else:
        emit(tile, row_block, block, plain, None, None)
