"""The dense FP8 GEMM, M×N×K, beside BF16, cuBLAS's blockwise GEMM and DeepGEMM."""

import torch

from galore_fp8.kernels.fp8.quantize import quantize
from galore_fp8.kernels.fp8.quantized import SQUARE_BLOCK
from galore_fp8.kernels.gemm.blockwise import blockwise_gemm
from galore_fp8.tools.bench.rivals import OURS, Row, cublas, deep_gemm, measure, normal, pair, writing

# The layers of a 1B, a 7B and an 8B Llama, and one of DeepSeek-V3.
NINE_SHAPES = [
    (16384, 6144, 2048),
    (16384, 2048, 2048),
    (16384, 11264, 2048),
    (16384, 2048, 5632),
    (8192, 12288, 4096),
    (8192, 4096, 4096),
    (8192, 22016, 4096),
    (8192, 4096, 14336),
    (4096, 7168, 16384),
]
OTHER_SHAPES = [
    (16384, 2304, 768),
    (16384, 2048, 5504),
    (8192, 4608, 3584),
    (8192, 3584, 18944),
    (4096, 10240, 8192),
    (256, 7168, 7168),
]
CPU_SHAPES = [(64, 256, 256)]


def run(device: torch.device, *, quick: bool = False) -> list[Row]:
    tables = {"nine shapes": NINE_SHAPES, "other widths": [] if quick else OTHER_SHAPES}
    if device.type != "cuda":
        tables = {"small shapes": CPU_SHAPES}
    return [_measure(*shape, table, device, quick) for table, shapes in tables.items() for shape in shapes]


def _measure(M: int, N: int, K: int, table: str, device: torch.device, quick: bool) -> Row:
    x, weight = normal(M, K, device=device), normal(1, N, K, device=device)[0]
    a, b, expected = quantize(x), quantize(weight, SQUARE_BLOCK), x @ weight.T
    contenders = {
        OURS: writing(expected, lambda out: blockwise_gemm(a, b, out=out)),
        "bf16": lambda: x @ weight.T,
        **cublas(a, b, torch.bfloat16),
    }
    if peer := deep_gemm(device):
        contenders["deepgemm"] = writing(expected, lambda out: peer.fp8_gemm_nt(pair(a), pair(b), out))
        if not quick:  # with N and K as constants, which costs a compilation of seconds for each shape
            contenders["deepgemm nk"] = writing(
                expected, lambda out: peer.fp8_gemm_nt(pair(a), pair(b), out, compiled_dims="nk")
            )
    peers = ("deepgemm", "deepgemm nk", "cublas")
    return measure(f"{M}×{N}×{K}", contenders, expected, peers=peers, table=table, flops=2 * M * N * K)
