"""The least time that each family of kernels could take: its arithmetic or traffic over a card's ceiling."""

from typing import NamedTuple

from galore_fp8.optim.projection import Projection
from galore_fp8.optim.rules import RULES
from galore_fp8.optim.rules.orthogonal import newton_schulz_flops
from galore_fp8.training.estimate import Sizes


class Ceilings(NamedTuple):
    """cuBLAS on 8192³, in FP8 with one scale a tensor and fast accumulation; and a copy on the device."""

    fp8_flops: float
    bf16_flops: float
    bytes_per_s: float


def floors(sizes: Sizes, ceilings: Ceilings, ranks: int = 1) -> dict[str, float]:
    """Seconds of one plain step on each of `ranks` GPUs, without the collectives.

    Traffic counts each input read once and each output written once, in one layout and without scales.
    """
    config, model, train = sizes.config, sizes.model, sizes.config.train
    tokens, layers = train.sequences(ranks) // ranks * train.seq_len, model.num_hidden_layers
    forwards = 3 - 1 / config.model.checkpoint_span if config.model.activation_checkpointing else 1
    fp8, operand, stream = config.precision == "fp8", sizes.operand, sizes.stream
    width, inner, queries, keys = model.hidden_size, model.intermediate_size, sizes.queries, sizes.keys
    top_k = model.num_experts_per_tok or 0
    inner = top_k * (model.moe_intermediate_size or 0) or inner
    matrices = [each for gemm in sizes.gemms for each in gemm] + top_k * sizes.experts  # that a token meets
    widths = [each.width if config.optim.projected and each.basis_elements else 0 for each in matrices]

    # These are for one token in one layer.
    gemms = 2 * (forwards + 1) * sum(each.rows * each.columns for each in matrices) + 2 * sum(
        rank * (each.rows + each.columns) if rank else each.rows * each.columns
        for rank, each in zip(widths, matrices, strict=True)
    )
    if config.model.activation_checkpointing and (sizes.fused or top_k):
        gemms -= 2 * inner * width  # A layer's own recomputation ends before its last GEMM.
    attention = (2 * forwards + 5) * queries * train.seq_len  # causal, with the scores formed again
    traffic = {
        "norm": 2 * width * (forwards * (2 * stream + 2 + operand) + 3 * stream + 2),
        "swiglu": inner * (forwards * (4 + operand + 2 * fp8) + 2 + 5 * operand),
        "rope": forwards * 4 * (queries + keys) + (2 + operand) * (queries + 2 * keys),
        "quantize": fp8 * (3 * (forwards * queries + sum(widths)) + (stream + 1) * width),
    }
    least = {family: tokens * layers * size / ceilings.bytes_per_s for family, size in traffic.items()}
    passes = (forwards + 1) * train.micro_batches(ranks)
    copies = 2 + sizes.weight if sizes.reuses_weights else passes * (1 + sizes.weight)
    stored = sum(each.rows * each.columns for each in _layer(sizes))
    least["quantize"] += fp8 * layers * stored * copies / ceilings.bytes_per_s
    head_flops = ceilings.fp8_flops if sizes.has_fp8_head else ceilings.bf16_flops
    return least | {
        "layer GEMMs": tokens * layers * gemms / (ceilings.fp8_flops if fp8 else ceilings.bf16_flops),
        "attention": tokens * layers * attention / ceilings.bf16_flops,
        "head GEMMs": tokens * 6 * width * model.vocab_size / head_flops,
        "cross-entropy": tokens * 4 * model.vocab_size / ceilings.bytes_per_s,
        "optimizer": _optimizer_floor(sizes, ceilings, ranks),
    }


def _layer(sizes: Sizes) -> list[Projection]:
    return [each for gemm in sizes.gemms for each in gemm] + (sizes.model.num_experts or 0) * sizes.experts


def _optimizer_floor(sizes: Sizes, ceilings: Ceilings, ranks: int) -> float:
    """Weights and moments are read and written. Gradients are read for their norm, applied and zeroed."""
    held, optim, layers = sizes.held, sizes.config.optim, sizes.model.num_hidden_layers
    traffic = 2 * held["weights"] + 2 * held["moments"] + 3 * held["gradients"] + held["bases"]
    low_rank = [each for each in _layer(sizes) if each.basis_elements]
    layer = sum(2 * each.rows * each.columns * each.width for each in low_rank)
    flops = (1 if optim.projected else 2) * layers * layer
    update = max(traffic / ceilings.bytes_per_s, flops / ceilings.bf16_flops) / (
        ranks if sizes.sharded else 1
    )
    if not sizes.config.optim.orthogonalises:
        return update
    runs = RULES[optim.rule].runs
    orthogonalising = layers * sum(newton_schulz_flops(*each.moment_shape, runs) for each in _layer(sizes))
    return update + orthogonalising / ceilings.bf16_flops / (ranks if sizes.sharded or not low_rank else 1)
