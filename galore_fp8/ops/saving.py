"""`save_for_backward` for operands that may be quantized, so that activation checkpointing sees them."""

from typing import Any

from galore_fp8.kernels.fp8.forms import Operand
from galore_fp8.kernels.fp8.quantized import Quantized


def save(ctx: Any, *operands: Operand | None) -> None:
    ctx.blocks = [x.block if isinstance(x, Quantized) else None for x in operands]
    pairs = [(x.data, x.scale) if isinstance(x, Quantized) else (x, None) for x in operands]
    ctx.save_for_backward(*(tensor for pair in pairs for tensor in pair))


def restore(ctx: Any) -> list[Any]:
    tensors = ctx.saved_tensors
    triples = zip(tensors[::2], tensors[1::2], ctx.blocks, strict=True)
    return [data if block is None else Quantized(data, scale, block) for data, scale, block in triples]
