"""The FP8 kernels beside BF16, cuBLAS and DeepGEMM."""

import functools
import itertools
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from galore_fp8 import GroupedFP8Linear
from galore_fp8.kernels.fp8.forms import Form
from galore_fp8.kernels.fp8.quantize import forms_of, quantize
from galore_fp8.kernels.fp8.quantized import ROW_BLOCK, SQUARE_BLOCK, Quantized
from galore_fp8.kernels.gemm.blockwise import blockwise_gemm
from galore_fp8.kernels.gemm.grouped import contiguous_grouped_gemm, grouped_gemm, masked_grouped_gemm
from galore_fp8.kernels.language import round_up
from galore_fp8.tools.bench import OURS, BenchRow, timed_row
from galore_fp8.tools.bench.timing import compare, measure, normal, writing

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
# Output features, input features, tokens.
GRADIENT_SHAPES = [(4096, 4096, 8192), (11008, 4096, 8192), (6144, 2048, 16384), (3584, 18944, 8192)]
EXPERT_WIDTHS = [(7168, 4096), (2048, 7168)]  # K, N
# Groups, rows of each, layouts.
GROUPS = [
    (1, 1024, ("masked", "offset")),
    (2, 512, ("masked", "offset")),
    (4, 256, ("masked", "offset")),
    (9, 32, ("masked", "offset")),
    (4, 8192, ("contiguous",)),
]
# Uneven, as a router's are, but multiples of 16: torch's weight gradient needs aligned groups.
EXPERT_ROWS = [4096, 3792, 4400, 4208, 3904, 4048, 4320, 4000]
QUANTIZER_SHAPES = [(8192, 4096), (16384, 5632), (8192, 22016)]
BOTH = Form.ROWS | Form.COLUMNS
QUANTIZERS = {
    "1×128": (Form.ROWS, ROW_BLOCK, torch.bfloat16),
    "1×128 transposed": (Form.COLUMNS, ROW_BLOCK, torch.bfloat16),
    "1×128 both ways": (BOTH, ROW_BLOCK, torch.bfloat16),
    "128×128": (Form.ROWS, SQUARE_BLOCK, torch.bfloat16),
    "128×128 both ways": (BOTH, SQUARE_BLOCK, torch.bfloat16),
    "128×128 both ways from fp32": (BOTH, SQUARE_BLOCK, torch.float32),
}


def bench_gemm(device: torch.device, *, quick: bool = False) -> list[BenchRow]:
    """The dense FP8 GEMM, M×N×K, beside BF16, cuBLAS's blockwise GEMM and DeepGEMM."""
    tables = {"nine shapes": NINE_SHAPES, "other widths": [] if quick else OTHER_SHAPES}
    if device.type != "cuda":
        tables = {"small shapes": [(64, 256, 256)]}
    return [_dense(*shape, table, device, quick) for table, shapes in tables.items() for shape in shapes]


def _dense(M: int, N: int, K: int, table: str, device: torch.device, quick: bool) -> BenchRow:
    x, weight = normal(M, K, device=device), normal(1, N, K, device=device)[0]
    a, b, expected = quantize(x), quantize(weight, SQUARE_BLOCK), x @ weight.T
    contenders = {
        OURS: writing(expected, lambda out: blockwise_gemm(a, b, out=out)),
        "bf16": lambda: x @ weight.T,
        **_cublas(a, b, torch.bfloat16),
    }
    if peer := _deep_gemm(device):
        contenders["deepgemm"] = writing(expected, lambda out: peer.fp8_gemm_nt(_pair(a), _pair(b), out))
        if not quick:  # with N and K as constants, which costs a compilation of seconds for each shape
            contenders["deepgemm nk"] = writing(
                expected, lambda out: peer.fp8_gemm_nt(_pair(a), _pair(b), out, compiled_dims="nk")
            )
    peers = ("deepgemm", "deepgemm nk", "cublas")
    return measure(f"{M}×{N}×{K}", contenders, expected, peers=peers, table=table, flops=2 * M * N * K)


def bench_weight_gradient(device: torch.device, *, quick: bool = False) -> list[BenchRow]:
    """The weight gradient's GEMM, with 1×128 scales on both sides, beside BF16, cuBLAS and DeepGEMM."""
    shapes = [(128, 256, 256)] if device.type != "cuda" else GRADIENT_SHAPES[:2] if quick else GRADIENT_SHAPES
    return [row for shape in shapes for row in _weight_gradient(*shape, device, quick)]


def _weight_gradient(N: int, K: int, tokens: int, device: torch.device, quick: bool) -> list[BenchRow]:
    grad_output, x = normal(tokens, N, device=device), normal(1, tokens, K, device=device)[0]
    a, b, expected = quantize(grad_output.T), quantize(x.T), grad_output.T @ x
    total = expected.float()
    # DeepGEMM only adds to fp32, and torch's cuBLAS call only overwrites, so it is spared the sum.
    adding = {
        OURS: writing(total, lambda out: blockwise_gemm(a, b, out=out, accumulate=True), fill=0),
        **_cublas(a, b, torch.float32),
    }
    if peer := _deep_gemm(device):
        options = {"recipe": (1, 1, 128), "compiled_dims": "" if quick else "mn"}
        adding["deepgemm"] = writing(
            total, lambda out: peer.fp8_gemm_nt(_pair(a), _pair(b), out, c=out, **options), fill=0
        )
    overwriting = {
        OURS: writing(expected, lambda out: blockwise_gemm(a, b, out=out)),
        "bf16": lambda: grad_output.T @ x,
        **_cublas(a, b, torch.bfloat16),
    }
    case, flops = f"{N}×{K}, {tokens} tokens", 2 * N * K * tokens
    return [
        measure(case, contenders, expected, peers=("deepgemm", "cublas"), table=table, flops=flops)
        for table, contenders in (("added to fp32", adding), ("written as BF16", overwriting))
    ]


def bench_grouped(device: torch.device, *, quick: bool = False) -> list[BenchRow]:
    """The grouped FP8 GEMMs beside DeepGEMM's, whose masked kernel stands in for the offset layout."""
    cases = [(*groups, K, N) for K, N in (EXPERT_WIDTHS[:1] if quick else EXPERT_WIDTHS) for groups in GROUPS]
    if device.type != "cuda":
        cases = [(2, 32, ("masked", "offset", "contiguous"), 256, 128)]
    return [row for case in cases for row in _grouped(*case, device)]


def _grouped(
    groups: int, rows: int, layouts: tuple[str, ...], K: int, N: int, device: torch.device
) -> list[BenchRow]:
    x, weight = normal(groups, rows, K, device=device), normal(groups, N, K, device=device)
    # DeepGEMM's masked kernel writes whole tiles, so each group needs room for one.
    room = max(rows, 128)
    stacked = quantize(F.pad(x, (0, 0, 0, room - rows)))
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
    peer = _deep_gemm(device)

    def theirs(layout: str, out: Tensor) -> None:
        if layout == "contiguous":
            peer.m_grouped_fp8_gemm_nt_contiguous(_pair(flat), _pair(b), out.flatten(0, 1), indices)
        else:
            peer.fp8_m_grouped_gemm_nt_masked(_pair(stacked), _pair(b), out, counts, rows)

    def roomy(call: Callable[[Tensor], object]) -> Callable[[], Tensor]:
        contender = writing(expected.new_empty(groups, room, N), call)
        return lambda: contender()[:, :rows]

    def row(layout: str) -> BenchRow:
        mine = roomy(ours[layout]) if layout == "masked" else writing(expected, ours[layout])
        contenders = {OURS: mine, "bf16": lambda: x @ weight.mT}
        if peer:
            contenders["deepgemm"] = roomy(lambda out: theirs(layout, out))
        case = f"{layout}, {groups}×{rows}, K={K}, N={N}"
        return measure(case, contenders, expected, peers=("deepgemm",), flops=2 * groups * rows * N * K)

    return [row(layout) for layout in layouts]


def bench_experts(device: torch.device, *, quick: bool = False) -> list[BenchRow]:
    """`GroupedFP8Linear` forward and backward, with its quantization, beside torch's BF16 grouped GEMM."""
    if device.type != "cuda":
        return [_experts([32, 48], 128, 256, device)]
    return [_experts(EXPERT_ROWS, K, N, device) for K, N in (EXPERT_WIDTHS[:1] if quick else EXPERT_WIDTHS)]


def _experts(sizes: list[int], K: int, N: int, device: torch.device) -> BenchRow:
    with device:
        layer = GroupedFP8Linear(len(sizes), K, N).bfloat16()
        offsets = torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32)
    x, grad_output = normal(sum(sizes), K, device=device), normal(sum(sizes), N, device=device)
    pieces = zip(grad_output.split(sizes), x.split(sizes), strict=True)
    expected = torch.stack([grad.T @ rows for grad, rows in pieces])
    x.requires_grad_()

    def backward(output: Tensor) -> Tensor:
        return torch.autograd.grad(output, (layer.weight, x), grad_output)[0]

    contenders = {
        OURS: lambda: backward(layer(x, offsets)),
        "bf16": lambda: backward(F.grouped_mm(x, layer.weight.mT, offs=offsets[1:])),
    }
    case = f"{len(sizes)} groups, {sum(sizes)} rows, {K}→{N}"
    return measure(case, contenders, expected, peers=("bf16",), flops=6 * sum(sizes) * N * K)


def bench_quantize(device: torch.device, *, quick: bool = False) -> list[BenchRow]:
    """The quantizers beside a device copy of as many bytes, so each ratio is a share of its bandwidth."""
    shapes = [(256, 256)] if device.type != "cuda" else QUANTIZER_SHAPES[:1] if quick else QUANTIZER_SHAPES
    return [_quantizer(*shape, kind, device) for shape in shapes for kind in QUANTIZERS]


def _quantizer(height: int, width: int, kind: str, device: torch.device) -> BenchRow:
    wanted, block, dtype = QUANTIZERS[kind]
    x = normal(height, width, device=device).to(dtype)
    forms = forms_of(x, wanted, block)
    moved = x.nbytes + sum(q.data.nbytes + q.scale.nbytes for q in (forms.rows, forms.columns) if q)
    source = normal(moved // 4, device=device)
    target = torch.empty_like(source)
    # The driver's copy and a kernel's are not equally fast in a graph, and the faster one is the ceiling.
    copies = {"copy": lambda: target.copy_(source), "negate": lambda: torch.neg(source, out=target)}
    seconds = compare({OURS: lambda: forms_of(x, wanted, block), **copies}, device=device)
    seconds = {OURS: seconds[OURS], "copy": min(seconds[name] for name in copies)}
    return timed_row(f"{height}×{width}, {kind}", seconds, "copy", bytes=moved)


@functools.cache
def _deep_gemm(device: torch.device) -> Any:
    """The DeepGEMM module, or None. It takes our quantizer's results with no change of layout."""
    if device.type != "cuda":
        return None
    try:
        return import_module("deep_gemm")
    except Exception as error:  # it loads a compiled library, which can fail in many ways
        warnings.warn(f"deepgemm is skipped: {error!r}. Install sgl-deep-gemm==0.1.4", stacklevel=2)
        return None


def _pair(q: Quantized) -> tuple[Tensor, Tensor]:
    return q.data, q.scale


def _cublas(a: Quantized, b: Quantized, out_dtype: torch.dtype) -> dict[str, Callable[[], Tensor]]:
    """cuBLAS's blockwise GEMM, where there is a GPU."""
    if a.data.device.type != "cuda":
        return {}
    b_scale = b.scale
    if b.block == SQUARE_BLOCK:  # it steps between rows of scales by a multiple of 4, whatever their stride
        height, blocks = b_scale.shape
        b_scale = b_scale.new_zeros(height, round_up(blocks, 4))[:, :blocks].copy_(b_scale)
    return {"cublas": lambda: torch._scaled_mm(a.data, b.data.T, a.scale, b_scale.T, out_dtype=out_dtype)}
