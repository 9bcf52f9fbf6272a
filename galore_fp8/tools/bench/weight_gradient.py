"""The weight gradient's GEMM, with 1×128 scales on both sides, beside BF16, cuBLAS and DeepGEMM."""

import torch

from galore_fp8.kernels.fp8.quantize import quantize
from galore_fp8.kernels.gemm.blockwise import blockwise_gemm
from galore_fp8.tools.bench.rivals import OURS, Row, cublas, deep_gemm, measure, normal, pair, writing

# Output features, input features, tokens.
SHAPES = [(4096, 4096, 8192), (11008, 4096, 8192), (6144, 2048, 16384), (3584, 18944, 8192)]
CPU_SHAPES = [(128, 256, 256)]


def run(device: torch.device, *, quick: bool = False) -> list[Row]:
    shapes = CPU_SHAPES if device.type != "cuda" else SHAPES[:2] if quick else SHAPES
    return [row for shape in shapes for row in _measure(*shape, device, quick)]


def _measure(N: int, K: int, tokens: int, device: torch.device, quick: bool) -> list[Row]:
    grad_output, x = normal(tokens, N, device=device), normal(1, tokens, K, device=device)[0]
    a, b, expected = quantize(grad_output.T), quantize(x.T), grad_output.T @ x
    total = expected.float()
    # DeepGEMM only adds to fp32, and torch's cuBLAS call only overwrites, so it is spared the sum.
    adding = {
        OURS: writing(total, lambda out: blockwise_gemm(a, b, out=out, accumulate=True), fill=0),
        **cublas(a, b, torch.float32),
    }
    if peer := deep_gemm(device):
        options = {"recipe": (1, 1, 128), "compiled_dims": "" if quick else "mn"}
        adding["deepgemm"] = writing(
            total, lambda out: peer.fp8_gemm_nt(pair(a), pair(b), out, c=out, **options), fill=0
        )
    overwriting = {
        OURS: writing(expected, lambda out: blockwise_gemm(a, b, out=out)),
        "bf16": lambda: grad_output.T @ x,
        **cublas(a, b, torch.bfloat16),
    }
    case, flops = f"{N}×{K}, {tokens} tokens", 2 * N * K * tokens
    return [
        measure(case, contenders, expected, peers=("deepgemm", "cublas"), table=table, flops=flops)
        for table, contenders in (("added to fp32", adding), ("written as BF16", overwriting))
    ]
