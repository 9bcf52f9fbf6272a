"""The quantizers beside a device copy of as many bytes, so that each ratio is a share of its bandwidth."""

import torch

from galore_fp8.kernels.fp8.forms import Form
from galore_fp8.kernels.fp8.quantize import forms_of
from galore_fp8.kernels.fp8.quantized import ROW_BLOCK, SQUARE_BLOCK
from galore_fp8.tools.bench.rivals import OURS, Row, normal, timed_row
from galore_fp8.tools.bench.timing import compare

SHAPES = [(8192, 4096), (16384, 5632), (8192, 22016)]
CPU_SHAPES = [(256, 256)]
BOTH = Form.ROWS | Form.COLUMNS
KINDS = {
    "1×128": (Form.ROWS, ROW_BLOCK, torch.bfloat16),
    "1×128 transposed": (Form.COLUMNS, ROW_BLOCK, torch.bfloat16),
    "1×128 both ways": (BOTH, ROW_BLOCK, torch.bfloat16),
    "128×128": (Form.ROWS, SQUARE_BLOCK, torch.bfloat16),
    "128×128 both ways": (BOTH, SQUARE_BLOCK, torch.bfloat16),
    "128×128 both ways from fp32": (BOTH, SQUARE_BLOCK, torch.float32),
}


def run(device: torch.device, *, quick: bool = False) -> list[Row]:
    shapes = CPU_SHAPES if device.type != "cuda" else SHAPES[:1] if quick else SHAPES
    return [_measure(*shape, kind, device) for shape in shapes for kind in KINDS]


def _measure(height: int, width: int, kind: str, device: torch.device) -> Row:
    wanted, block, dtype = KINDS[kind]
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
