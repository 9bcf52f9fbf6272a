"""How a blockwise GEMM divides into spans and tiles. The Hopper and the portable kernel both walk this.

A span is a range of A's rows, multiplied with one matrix of B over a range of K. Every layout is a list
of spans, which the kernel reads from device memory, so group sizes never visit the host:

| Layout  | Span s                                                         | Output   |
|---------|----------------------------------------------------------------|----------|
| dense   | all rows, the s-th equal share of K                            | `out[s]` |
| offsets | rows `bounds[s-1]:bounds[s]` with `B[s-1]` or `B[owners[s-1]]` | `out`    |
| masked  | the first `bounds[s]` rows of `A[s]` with `B[s]`               | `out[s]` |
| depth   | all rows, 128-blocks `bounds[s]:bounds[s+1]` of K              | `out[s]` |

Under `offsets` the first and last span are the rows before and after all groups.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from galore_fp8.kernels.language import tl, triton
from galore_fp8.kernels.quantized import Quantized

Layout = Literal["dense", "offsets", "masked", "depth"]


@dataclass(frozen=True, eq=False)
class Problem:
    """One launch. All three matrices are stacks, of one matrix where the layout has no groups.

    Attributes:
        a: [*, M, K], in 1×128 blocks.
        b: [*, N, K].
        out: [*, M, N].
        bounds: Integers whose meaning the layout gives.
        owners: The matrix of B for each range of `bounds`, or −1; then the number of ranges in use.
        zero_rest: Under `offsets`, write zeros to rows that no group owns, rather than leave them.
    """

    layout: Layout
    a: Quantized
    b: Quantized
    out: Tensor
    bounds: Tensor | None = None
    owners: Tensor | None = None
    accumulate: bool = False
    zero_rest: bool = False

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        """M, N, K, the number of spans, and the number of matrices in B."""
        (_, M, K), (groups, N, _), spans = self.a.shape, self.b.shape, self.out.shape[0]
        if self.layout == "offsets" and self.bounds is not None:
            spans = self.bounds.shape[0] + 1
        return M, N, K, spans, groups


@triton.jit
def span_count(spans, owners):
    if owners is not None:
        spans = tl.minimum(spans, tl.load(owners + spans - 2).to(tl.int32) + 2)
    return spans


@triton.jit
def span_at(span, sizes, bounds, owners, LAYOUT: tl.constexpr, ZERO_REST: tl.constexpr):
    """Returns its rows `first:last`, its blocks of K `k_first:k_last`, and its matrices of A, B and out.

    Bounds are clamped, so wrong ones give wrong rows and never an access outside a tensor.
    """
    M, _, K, spans, groups = sizes
    first, last, k_first, k_last = 0, M, 0, (K + 127) // 128
    a_index, b_index, out_index = 0, 0, span
    if LAYOUT == "dense":
        k_first, k_last = k_last * span // spans, k_last * (span + 1) // spans
    elif LAYOUT == "depth":
        k_first, k_last = _bound(bounds, span, k_last), _bound(bounds, span + 1, k_last)
    elif LAYOUT == "masked":
        last = _bound(bounds, span, M)
        a_index, b_index = span, span
    else:
        first = tl.where(span > 0, _bound(bounds, tl.maximum(span - 1, 0), M), 0)
        last = tl.where(span < spans - 1, _bound(bounds, tl.minimum(span, spans - 2), M), M)
        b_index, out_index = span - 1, 0
        if owners is not None:
            b_index = tl.load(owners + tl.maximum(b_index, 0)).to(tl.int32)
        owned = (span > 0) & (span < spans - 1) & (b_index >= 0) & (b_index < groups)
        b_index, k_last = tl.where(owned, b_index, 0), tl.where(owned, k_last, 0)
        if not ZERO_REST:
            last = tl.where(owned, last, first)
    return first, last, k_first, k_last, a_index, b_index, out_index


@triton.jit
def _bound(bounds, index, limit):
    return tl.minimum(tl.maximum(tl.load(bounds + index), 0), limit).to(tl.int32)


@triton.jit
def span_tiles(first, last, N, TILE_M: tl.constexpr, TILE_N: tl.constexpr):
    """Returns the row where the span's tiles begin, and how many lie down and across it.

    That row is a multiple of 4, since TMA reads the rows' scales from a 16-byte boundary.
    """
    origin = first // 4 * 4
    down = tl.where(last > first, (last - origin + TILE_M - 1) // TILE_M, 0)
    return origin, down, (N + TILE_N - 1) // TILE_N


@triton.jit
def tile_at(tile, down, across, BAND: tl.constexpr):
    """Walk bands of `BAND` tile rows column by column, so that tiles in flight share operands in L2."""
    band_first = tile // (BAND * across) * BAND
    band_rows = tl.minimum(down - band_first, BAND)
    within = tile - band_first * across
    return band_first + within % band_rows, within // band_rows
