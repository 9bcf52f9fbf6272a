"""The peak GPU memory of a run by part, worked out from its config.

A run goes through phases that hold different things. The peak is that of the largest.
"""

import math
from collections import Counter
from itertools import groupby

from galore_fp8.data.tokens import choose_tokenizer
from galore_fp8.kernels.fp8.quantized import BLOCK
from galore_fp8.models import LlamaConfig
from galore_fp8.ops.head import chunk_rows
from galore_fp8.optim.layout import Layout
from galore_fp8.optim.low_rank import refresh_batch
from galore_fp8.optim.rules import RULES
from galore_fp8.tools.sizes import Sizes, basis_elements
from galore_fp8.training.build import model_config
from galore_fp8.training.config import Config
from galore_fp8.training.corpus import load_data
from galore_fp8.training.step import first_bases_passes, prefers_graph

Parts = dict[str, int]

# The matrices that share an input, and so a GEMM: q, k, v; o; gate, up; down.
_GROUPS = (slice(0, 3), slice(3, 4), slice(4, 6), slice(6, 7))
_FULL_GRADIENTS = "full gradients of a refresh"
# cuBLAS keeps 32 MiB for each thread and stream, and the allocator maps whole pages of 20 MiB.
OVERHEAD = 200 * 2**20


def model_without_data(config: Config) -> LlamaConfig:
    """The model that `config` would build. Only a tokenizer that is named may have to be loaded."""
    if config.model.pretrained is not None or config.model.vocab_size is not None:
        return model_config(config, 1)
    if str(config.data.path).startswith("random:"):
        return model_config(config, load_data(config).vocab_size)
    choice = choose_tokenizer(config.data.tokenizer or "bytes")
    return model_config(config, choice if isinstance(choice, int) else choice.vocab_size)


def estimate(config: Config, model: LlamaConfig) -> Parts:
    """The bytes that each part holds on one GPU, at the moment when torch has reserved the most."""
    sizes = Sizes(config, model)
    held = {
        "weights": sizes.weights,
        "gradients": sizes.gradients,
        "moments": sizes.moments,
        "bases": sizes.bases,
    }
    passing = _forward_backward(sizes)
    optimizer = {"optimizer's workspace": max(_optimizer_workspace(sizes), _orthogonal_workspace(sizes))}
    optim, cohort, phases = config.optim, 0, []
    if optim.projected:
        cohort = _full_gradients(sizes, min(optim.cohorts, optim.update_proj_gap))
        first = _full_gradients(sizes, first_bases_passes(config, model.hidden_size))
        before_first_step = {part: held[part] for part in ("weights", "gradients", "bases")}
        phases += _refreshing(sizes, before_first_step, first, passing, optimizer)
    if prefers_graph(config, model.hidden_size):
        # The graphs keep their memory while anything else runs, unless a cap makes them yield to evaluation.
        held |= passing | {_FULL_GRADIENTS: cohort}
        phases.append(held | optimizer)
        if config.train.memory_limit_gib is None:
            phases.append(held | {"evaluation": _evaluation(sizes)})
    else:
        phases += _refreshing(sizes, held, cohort, passing, optimizer)
    peak = max(phases, key=lambda parts: sum(parts.values()))
    return {part: size for part, size in peak.items() if size} | {"cuBLAS and allocator": OVERHEAD}


def _refreshing(sizes: Sizes, held: Parts, gradients: int, passing: Parts, optimizer: Parts) -> list[Parts]:
    """The phases of a step that forms `gradients` bytes of full gradients."""
    full = {_FULL_GRADIENTS: gradients}
    if sizes.config.train.micro_batches(1) > 1:
        return [held | passing | full, held | full | optimizer]
    # In a lone micro-batch they appear only as the activations go.
    late = passing | {"activations": 0}
    return [held | passing, held | late | full, held | full | optimizer]


def _full_gradients(sizes: Sizes, parts: int) -> int:
    """Of the largest of `parts` runs of consecutive matrices."""
    matrices = [layout.rows * layout.columns for layout in sizes.layouts] * sizes.model.num_hidden_layers
    parts = min(parts, len(matrices))
    runs = groupby(enumerate(matrices), lambda entry: entry[0] * parts // len(matrices))
    return sizes.weight * max(sum(size for _, size in run) for _, run in runs)


def _forward_backward(sizes: Sizes) -> Parts:
    """What a micro-batch holds at the turn from forward to backward."""
    config, model = sizes.config, sizes.model
    tokens, layer = config.train.micro_batch_size * config.train.seq_len, _saved_per_token(sizes)
    saved, backward = model.num_hidden_layers * layer, _backward_per_token(sizes)
    if config.model.activation_checkpointing:
        span = min(config.model.checkpoint_span, model.num_hidden_layers)
        inputs = math.ceil(model.num_hidden_layers / span) + span - 1
        saved, backward = inputs * sizes.weight * model.hidden_size, backward + layer
    copies = [_copies(sizes, sizes.layouts[group]) for group in _GROUPS]
    reuses = sizes.reuses_weights
    gathers_fp8 = sizes.sharded and sizes.operand == 1
    workspace = max(_head_workspace(sizes, tokens), tokens * backward + (0 if reuses else max(copies) / 2))
    return {
        "copies of the weights": round(model.num_hidden_layers * sum(copies)) if reuses else 0,
        "weights to gather, in FP8": model.num_hidden_layers * sizes.layer_matrices if gathers_fp8 else 0,
        "activations": round(tokens * saved),
        "workspace": round(workspace),
    }


def _evaluation(sizes: Sizes) -> int:
    """A forward pass that saves nothing. It peaks in the MLP or in the head."""
    train, model = sizes.config.train, sizes.model
    tokens = min(train.micro_batch_size, train.eval_sequences) * train.seq_len
    if not tokens:
        return 0
    # Only the form that forward reads.
    copies = [_copies(sizes, sizes.layouts[group]) / (2 if sizes.operand == 1 else 1) for group in _GROUPS]
    stream = (3 * sizes.weight + 2 * sizes.compute) * model.hidden_size
    stream += sizes.compute * (sizes.queries + 2 * sizes.keys)
    layer = tokens * (stream + (2 * sizes.compute + _operand(sizes)) * model.intermediate_size)
    head = _head_workspace(sizes, tokens) - sizes.weight * model.vocab_size * model.hidden_size
    kept = model.num_hidden_layers * sum(copies) if sizes.reuses_weights else max(copies)
    return round(kept + max(layer, head))


def _operand(sizes: Sizes) -> float:
    """The bytes of one activation that a GEMM reads, with its share of a scale."""
    return 1 + 4 / BLOCK if sizes.operand == 1 else sizes.operand


def _saved_per_token(sizes: Sizes) -> float:
    """What one layer keeps for backward."""
    model, operand, fused = sizes.model, _operand(sizes), sizes.config.model.fused
    total: float = 2 * sizes.weight * model.hidden_size + 4 * model.num_attention_heads
    total += sizes.compute * 2 * (sizes.queries + sizes.keys)
    total += (2 * operand if fused else 3 * sizes.compute) * model.intermediate_size
    if sizes.config.data.mask_documents:
        total += sizes.compute * sizes.config.train.seq_len
    groups = [sizes.layouts[group] for group in _GROUPS] if fused else [[each] for each in sizes.layouts]
    for group in groups:
        projecting = [each for each in group if sizes.config.optim.projected and each.side != "left"]
        total += operand * sum(each.rank + each.stripe_width for each in projecting)
        # The fused path forms the down projection's input again, and o's is attention's result.
        is_free = fused and group[0] is sizes.layouts[6]
        is_free |= sizes.operand > 1 and group[0] is sizes.layouts[3]
        if len(projecting) < len(group) and not is_free:
            total += operand * group[0].columns
    return total


def _backward_per_token(sizes: Sizes) -> float:
    """A layer's backward peaks in SwiGLU's: the gradients of inner and of gate and up, and inner again."""
    model, forms = sizes.model, 2 * _operand(sizes) if sizes.operand == 1 else sizes.operand
    stream = (sizes.weight + sizes.compute + forms) * model.hidden_size
    return stream + (sizes.compute + 2 * forms + _operand(sizes)) * model.intermediate_size


def _head_workspace(sizes: Sizes, tokens: int) -> int:
    vocabulary, width = sizes.model.vocab_size, sizes.model.hidden_size
    cast = 0 if sizes.weight == sizes.compute else sizes.compute * vocabulary * width
    stream = 2 * (sizes.weight + sizes.compute) * tokens * width
    gradient = sizes.weight * vocabulary * width
    if not sizes.config.model.fused:
        return stream + cast + 3 * 4 * tokens * vocabulary
    chunk = sizes.compute * min(tokens, chunk_rows(tokens, vocabulary)) * vocabulary
    return stream + gradient + max(cast + chunk + max(chunk, cast), gradient)


def _copies(sizes: Sizes, group: list[Layout]) -> float:
    """Of one group's weights and bases: FP8 by rows and by columns, or else stacked and cast."""
    weights = sum(layout.rows * layout.columns for layout in group)
    bases = sum(map(basis_elements, group)) if sizes.config.optim.projected else 0
    if sizes.operand == 1:
        copied = [each for each in group if bases and each.stripe_in_blocks]
        stripes = sum(basis_elements(e) * e.stripe_width / (e.rank + e.stripe_width) for e in copied)
        return 2 * weights + bases - stripes
    is_stacked = sizes.config.model.fused and len(group) > 1
    return sizes.compute * (weights + bases) if is_stacked or sizes.weight != sizes.compute else 0


def _optimizer_workspace(sizes: Sizes) -> int:
    """A refresh's: the gradients stacked, fp64 copies of their bases, and one matrix's moments in fp32."""
    optim = sizes.config.optim
    if optim.method == "adamw":
        return 0
    largest = max(sizes.layouts, key=lambda layout: layout.rows * layout.columns)
    elements = largest.rows * largest.columns
    if optim.refresh == "svd":
        return 4 * (3 * elements + 4 * min(largest.rows, largest.columns) ** 2)
    batch, basis = refresh_batch(elements), basis_elements(largest)
    is_copied = batch > 1 or sizes.weight == 4  # A lone BF16 gradient is read where it lies.
    finding = batch * (is_copied * sizes.weight * elements + 4 * 8 * basis)
    moments = 3 if optim.moments == "8bit" else 5
    return max(finding, 4 * (moments * math.prod(largest.moment_shape) + 3 * basis))


def _orthogonal_workspace(sizes: Sizes) -> int:
    """Newton-Schulz holds a chunk's momenta twice and six r × r matrices for each, in 16 bits."""
    optim, largest = sizes.config.optim, 0
    if optim.method == "adamw" or optim.rule != "orthogonal":
        return 0
    for layout, count in Counter(sizes.layouts * sizes.model.num_hidden_layers).items():
        chunk = min(count, layout.chunk_length(RULES[optim.rule].chunk_elements))
        projection = 0 if optim.projected else sizes.weight * math.prod(layout.grad_shape)
        iteration = 2 * (2 * math.prod(layout.moment_shape) + 6 * layout.rank**2)
        largest = max(largest, chunk * (projection + iteration))
    return largest
