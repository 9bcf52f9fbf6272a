"""The general `matmul`, M×N×K, beside torch's, whose time includes any cast that it needs first."""

from typing import Any

import torch
from torch import Tensor

from galore_fp8.kernels.product.matmul import matmul
from galore_fp8.kernels.product.operands import tf32_matmuls
from galore_fp8.tools.bench.rivals import OURS, Row, measure, normal

BF16, FP32 = torch.bfloat16, torch.float32
SQUARE, CPU_SHAPE = (4096, 4096, 4096), (64, 128, 128)
# The operands' dtypes, whether b is a transposed view, and our options.
KINDS: dict[str, tuple[torch.dtype, torch.dtype, bool, dict[str, Any]]] = {
    "BF16": (BF16, BF16, False, {}),
    "int8 × BF16": (torch.int8, BF16, False, {}),
    "BF16, b transposed": (BF16, BF16, True, {}),
    "BF16 × int8, b transposed": (BF16, torch.int8, True, {}),
    "e4m3 × BF16": (torch.float8_e4m3fn, BF16, False, {}),
    "fp32 as TF32": (FP32, FP32, True, {"precision": "tf32"}),
    "fp32 as three TF32 products": (FP32, FP32, True, {"precision": "tf32x3"}),
    "fp32": (FP32, FP32, False, {}),
}
OTHER_SHAPES = [(8192, 11008, 4096), (2048, 5461, 2048), (1024, 1024, 1024)]


def run(device: torch.device, *, quick: bool = False) -> list[Row]:
    main_kinds = list(KINDS)[:2]
    shape = SQUARE if device.type == "cuda" else CPU_SHAPE
    cases = [(shape, kind) for kind in (main_kinds if quick else KINDS)]
    if device.type == "cuda" and not quick:
        cases += [(shape, kind) for shape in OTHER_SHAPES for kind in main_kinds]
    return [_measure(*shape, kind, device) for shape, kind in cases]


def _measure(M: int, N: int, K: int, kind: str, device: torch.device) -> Row:
    a_dtype, b_dtype, transposed, options = KINDS[kind]
    a = _matrix(M, K, a_dtype, device)
    b = _matrix(N, K, b_dtype, device).mT if transposed else _matrix(K, N, b_dtype, device)
    common = FP32 if a_dtype == FP32 else BF16

    def theirs() -> Tensor:
        with tf32_matmuls(options.get("precision") == "tf32"):
            return a.to(common) @ b.to(common)

    contenders = {OURS: lambda: matmul(a, b, **options), "torch": theirs}
    return measure(f"{M}×{N}×{K}, {kind}", contenders, theirs(), peers=["torch"], flops=2 * M * N * K)


def _matrix(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    values = normal(rows, columns, device=device).float()
    return (values * 30).clamp(-128, 127).to(dtype)
