"""The grouped FP8 GEMMs beside DeepGEMM's, whose masked kernel stands in for the offset layout."""

from collections.abc import Callable

import torch

from galore_fp8.kernels.fp8.quantize import quantize
from galore_fp8.kernels.fp8.quantized import SQUARE_BLOCK
from galore_fp8.kernels.gemm.grouped import contiguous_grouped_gemm, grouped_gemm, masked_grouped_gemm
from galore_fp8.tools.bench.rivals import OURS, Row, deep_gemm, measure, normal, pair, writing

WIDTHS = [(7168, 4096), (2048, 7168)]  # K, N
# Groups, rows of each, layouts.
GROUPS = [
    (1, 1024, ("masked", "offset")),
    (2, 512, ("masked", "offset")),
    (4, 256, ("masked", "offset")),
    (9, 32, ("masked", "offset")),
    (4, 8192, ("contiguous",)),
]
CPU_CASES = [(2, 32, ("masked", "offset", "contiguous"), 256, 128)]


def run(device: torch.device, *, quick: bool = False) -> list[Row]:
    cases = [(*groups, *widths) for widths in (WIDTHS[:1] if quick else WIDTHS) for groups in GROUPS]
    return [
        row for case in (cases if device.type == "cuda" else CPU_CASES) for row in _measure(*case, device)
    ]


def _measure(
    groups: int, rows: int, layouts: tuple[str, ...], K: int, N: int, device: torch.device
) -> list[Row]:
    x, weight = normal(groups, rows, K, device=device), normal(groups, N, K, device=device)
    # DeepGEMM's masked kernel writes whole tiles, so each group needs room for one.
    room = max(rows, 128)
    stacked = quantize(torch.nn.functional.pad(x, (0, 0, 0, room - rows)))
    flat, b = quantize(x.flatten(0, 1)), quantize(weight, SQUARE_BLOCK)
    expected = x @ weight.mT
    counts = torch.full((groups,), rows, dtype=torch.int32, device=device)
    offsets = rows * torch.arange(groups + 1, dtype=torch.int32, device=device)
    indices = torch.arange(groups * rows, dtype=torch.int32, device=device) // rows
    ours = {
        "masked": lambda out: masked_grouped_gemm(stacked, b, counts, out=out, expected_rows=rows),
        "offset": lambda out: grouped_gemm(flat, b, offsets, out=out.flatten(0, 1)),
        "contiguous": lambda out: contiguous_grouped_gemm(flat, b, indices, out=out.flatten(0, 1)),
    }
    peer = deep_gemm(device)

    def theirs(layout: str, out: torch.Tensor) -> None:
        if layout == "contiguous":
            peer.m_grouped_fp8_gemm_nt_contiguous(pair(flat), pair(b), out.flatten(0, 1), indices)
        else:
            peer.fp8_m_grouped_gemm_nt_masked(pair(stacked), pair(b), out, counts, rows)

    def roomy(call: Callable[[torch.Tensor], object]) -> Callable[[], torch.Tensor]:
        contender = writing(expected.new_empty(groups, room, N), call)
        return lambda: contender()[:, :rows]

    def row(layout: str) -> Row:
        mine = roomy(ours[layout]) if layout == "masked" else writing(expected, ours[layout])
        contenders = {OURS: mine, "bf16": lambda: x @ weight.mT}
        if peer:
            contenders["deepgemm"] = roomy(lambda out: theirs(layout, out))
        case = f"{layout}, {groups}×{rows}, K={K}, N={N}"
        return measure(case, contenders, expected, peers=("deepgemm",), flops=2 * groups * rows * N * K)

    return [row(layout) for layout in layouts]
