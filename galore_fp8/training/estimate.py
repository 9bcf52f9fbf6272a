"""The peak GPU memory of a run by part, worked out from its config.

A run goes through phases that hold different things. The peak is that of the largest.
"""

import copy
import math
from collections.abc import Sequence
from itertools import chain, groupby

from galore_fp8.data.tokens import choose_tokenizer
from galore_fp8.kernels.fp8.quantized import BLOCK
from galore_fp8.kernels.layers.routing import padded_rows
from galore_fp8.models import Architecture
from galore_fp8.models.block import Block
from galore_fp8.models.families import has_qk_norm
from galore_fp8.ops.head import GRADIENT_ROWS, chunk_rows
from galore_fp8.ops.weight import Role, Weight
from galore_fp8.optim.coded import scratch_length
from galore_fp8.optim.experts import ExpertBucket
from galore_fp8.optim.galore import MatrixBucket
from galore_fp8.optim.projection import Projection
from galore_fp8.optim.rules import RULES
from galore_fp8.training.build import build_optimizer, model_config, outline_model
from galore_fp8.training.config import Config
from galore_fp8.training.corpus import load_data
from galore_fp8.training.parallel.fsdp import IN_FLIGHT, WHOLE_LAYERS
from galore_fp8.training.step import first_bases_passes, prefers_graph

Usage = dict[str, int]

_BYTES = {"fp32": 4, "bf16": 2, "fp8": 1, "8bit": 2}  # Beside 8-bit matrices, all else is BF16.
_FULL_GRADIENTS = "full gradients of a refresh"
_TO_GATHER = "weights to gather, in FP8"
# cuBLAS keeps 32 MiB for each thread and stream, and the allocator maps whole pages of 20 MiB.
OVERHEAD = 200 * 2**20


class Sizes:
    """The run's own model and optimizer on the meta device, as one GPU without sharding holds them.

    Attributes:
        weight, operand, compute: The bytes of a parameter, of a value that a layer's GEMM reads, and of one
            that it writes.
        stream: The bytes of a value of the residual stream.
        queries, keys: The widths of q and of k.
        held: The bytes of the "weights", "gradients", "moments" and "bases", which stay from step to step.
        matrices: The elements of each matrix.
        gemms: How one block's matrices are projected, in the sets that share a GEMM.
        layer_matrices: The elements of all those.
        experts: Likewise, one expert's two matrices, if the blocks have experts.
    """

    def __init__(self, config: Config, model: Architecture) -> None:
        self.config, self.model = config, model
        self.weight, self.operand = _BYTES[config.model.dtype], _BYTES[config.precision]
        self.compute = max(2, self.operand)
        self.stream = min(self.weight, self.compute) if config.model.fused else self.weight
        self.sharded = config.parallel.strategy == "fsdp"
        self.queries, self.keys = (
            n * model.head_size for n in (model.num_attention_heads, model.key_value_heads)
        )

        outline = outline_model(config, model, config.precision)
        self.optimizer, weights, block = (
            build_optimizer(config, outline),
            outline.weights(),
            outline.model.layers[0],
        )
        assert isinstance(block, Block)
        self.weights = weights
        self.parameters = sum(weight.shape.numel() for weight in weights)
        footprint = self.optimizer.footprint()
        self.held = {"weights": sum(weight.nbytes for weight in weights)}
        self.held |= {part: footprint[part] for part in ("gradients", "moments", "bases")}
        self.matrices = [weight.shape.numel() for weight in weights if weight.role.is_matrix]
        self.fused = config.model.fused and not block.obstacle_to_fusing()
        group = self.optimizer.param_groups[0]
        group = group | {"rank": group["rank"] or "full"}
        self.gemms = [[Projection.of(Weight.of(x.weight), group) for x in gemm] for gemm in block.gemms()]
        self.layer_matrices = sum(each.rows * each.columns for gemm in self.gemms for each in gemm)
        stacks = [weight for weight in map(Weight.of, block.parameters()) if weight.role is Role.EXPERTS]
        self.experts = [Projection.of(weight, group) for weight in stacks]

    @property
    def rows_per_token(self) -> float:
        """Of the experts' GEMMs, with their padding."""
        model, tokens = self.model, self.config.train.micro_batch_size * self.config.train.seq_len
        return padded_rows(tokens * (model.num_experts_per_tok or 0), model.num_experts or 0) / tokens

    @property
    def reuses_weights(self) -> bool:
        return self.config.reuses_weights(self.config.precision)

    @property
    def has_fp8_head(self) -> bool:
        return self.config.has_fp8_head(self.config.precision, self.model.vocab_size * self.model.hidden_size)

    def under(self, config: Config) -> "Sizes":
        """For a config with the same weights and optimizer."""
        sizes = copy.copy(self)
        sizes.config = config
        return sizes


def model_without_data(config: Config) -> Architecture:
    """The model that `config` would build. Only a tokenizer that is named may have to be loaded."""
    if config.model.pretrained is not None or config.model.vocab_size is not None:
        return model_config(config, 1)
    if str(config.data.path).startswith("random:"):
        return model_config(config, load_data(config).vocab_size)
    choice = choose_tokenizer(config.data.tokenizer or "bytes")
    return model_config(config, choice if isinstance(choice, int) else choice.vocab_size)


def estimate(config: Config, model: Architecture) -> Usage:
    """The bytes that each part holds on one GPU, at the moment when torch has reserved the most."""
    return _usage(Sizes(config, model))


def peak_bytes(sizes: Sizes, ranks: int) -> int:
    """On each of `ranks` GPUs."""
    shared = ("weights", "gradients", "moments", _FULL_GRADIENTS, _TO_GATHER) if sizes.sharded else ()
    own = sum(size // (ranks if part in shared else 1) for part, size in _usage(sizes).items())
    return own + (_in_flight(sizes) if sizes.sharded and ranks > 1 else 0)


def _in_flight(sizes: Sizes) -> int:
    """What FSDP has whole: the embedding, the head, two layers, and the gradients that are on their way."""
    tables = sum(weight.nbytes for weight in sizes.weights if weight.role in (Role.EMBEDDING, Role.HEAD))
    matrices = sum(weight.nbytes for weight in sizes.weights if weight.role.is_matrix)
    layers = WHOLE_LAYERS * matrices // sizes.model.num_hidden_layers
    return tables + layers + IN_FLIGHT * sizes.weight * max(sizes.matrices)


def _usage(sizes: Sizes) -> Usage:
    config, model, held = sizes.config, sizes.model, dict(sizes.held)
    passing = _forward_backward(sizes)
    needs = [
        need(sizes, b)
        for b in sizes.optimizer.matrix_buckets
        for need in (_refresh_workspace, _rule_workspace, _coding_workspace)
    ]
    optimizer = {"optimizer's workspace": max(needs, default=0)}
    optim, cohorts, phases = config.optim, 0, []
    if optim.projected and optim.rank != "full":
        cohorts = min(optim.cohorts, optim.update_proj_gap)
        before_first_step = {part: held[part] for part in ("weights", "gradients", "bases")}
        phases += _refreshing(sizes, before_first_step, first_bases_passes(config, model), passing, optimizer)
    if prefers_graph(config, model.hidden_size):
        # The graphs keep their memory while anything else runs, unless a cap makes them yield to evaluation.
        held |= passing | {_FULL_GRADIENTS: _full_gradients(sizes, cohorts)}
        phases.append(held | optimizer)
        if config.train.memory_limit_gib is None:
            phases.append(held | {"evaluation": _evaluation(sizes)})
    else:
        phases += _refreshing(sizes, held, cohorts, passing, optimizer)
    peak = max(phases, key=lambda parts: sum(parts.values()))
    return {part: size for part, size in peak.items() if size} | {"cuBLAS and allocator": OVERHEAD}


def _refreshing(sizes: Sizes, held: Usage, parts: int, passing: Usage, optimizer: Usage) -> list[Usage]:
    """The phases of a step that forms the full gradients of one of so many `parts` of the model, if any."""
    full = {_FULL_GRADIENTS: _full_gradients(sizes, parts)}
    if sizes.config.train.micro_batches(1) > 1:
        return [held | passing | full, held | full | optimizer]
    # In a lone micro-batch they appear as that part's activations go. The top part leaves all the others'.
    late = passing | {"activations": round(passing["activations"] * (1 - 1 / max(parts, 1)))}
    return [held | passing, held | late | full, held | full | optimizer]


def _full_gradients(sizes: Sizes, parts: int) -> int:
    """Of the largest of `parts` runs of consecutive matrices."""
    matrices, parts = sizes.matrices, min(parts, len(sizes.matrices))
    runs = groupby(enumerate(matrices), lambda entry: entry[0] * parts // len(matrices))
    return sizes.weight * max(sum(size for _, size in run) for _, run in runs) if parts else 0


def _forward_backward(sizes: Sizes) -> Usage:
    """What a micro-batch holds at the turn from forward to backward."""
    config, model = sizes.config, sizes.model
    tokens, layer = config.train.micro_batch_size * config.train.seq_len, _saved_per_token(sizes)
    saved, backward = model.num_hidden_layers * layer, _backward_per_token(sizes)
    if config.model.activation_checkpointing:
        span = min(config.model.checkpoint_span, model.num_hidden_layers)
        inputs = math.ceil(model.num_hidden_layers / span) + span - 1
        saved, backward = inputs * sizes.stream * model.hidden_size, backward + layer
    copies = _layer_copies(sizes)
    reuses = sizes.reuses_weights
    gathers_fp8 = sizes.sharded and sizes.operand == 1 and config.model.dtype != "8bit"
    workspace = max(_head_workspace(sizes, tokens), tokens * backward + (0 if reuses else max(copies) / 2))
    return {
        "copies of the weights": round(model.num_hidden_layers * sum(copies)) if reuses else 0,
        _TO_GATHER: model.num_hidden_layers * sizes.layer_matrices if gathers_fp8 else 0,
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
    copies = [size / (2 if sizes.operand == 1 else 1) for size in _layer_copies(sizes)]
    stream = (3 * sizes.stream + 2 * sizes.compute) * model.hidden_size
    stream += sizes.compute * (sizes.queries + 2 * sizes.keys)
    inner = (2 * sizes.compute + _operand(sizes)) * (model.moe_intermediate_size or model.intermediate_size)
    layer = tokens * (stream + (sizes.rows_per_token * (inner + sizes.compute * model.hidden_size) or inner))
    head = _head_workspace(sizes, tokens, trains=False)
    kept = model.num_hidden_layers * sum(copies) if sizes.reuses_weights else max(copies)
    return round(kept + max(layer, head))


def _operand(sizes: Sizes) -> float:
    """The bytes of one activation that a GEMM reads, with its share of a scale."""
    return 1 + 4 / BLOCK if sizes.operand == 1 else sizes.operand


def _saved_per_token(sizes: Sizes) -> float:
    """What one layer keeps for backward."""
    model, operand, fused = sizes.model, _operand(sizes), sizes.fused
    total: float = 2 * sizes.stream * model.hidden_size + 4 * model.num_attention_heads
    total += sizes.compute * 2 * (sizes.queries + sizes.keys)
    if sizes.experts:
        total += _saved_by_experts(sizes)
    else:
        total += (2 * operand if fused else 3 * sizes.compute) * model.intermediate_size
    if has_qk_norm(model):
        total += sizes.compute * (sizes.queries + sizes.keys)
    if sizes.compute == 4 and (sizes.config.data.mask_documents or any(model.windows)):  # the dense mask
        total += sizes.compute * sizes.config.train.seq_len
    for gemm in sizes.gemms if fused else [[each] for each in chain(*sizes.gemms)]:
        projecting = [each for each in gemm if sizes.config.optim.projected and each.on_right]
        total += operand * sum(each.width for each in projecting)
        # The fused path forms the last GEMM's input again, and the second one's is attention's result.
        is_last = fused and not sizes.experts and gemm is sizes.gemms[-1]
        is_free = is_last or (sizes.operand > 1 and gemm[0] is sizes.gemms[1][0])
        if len(projecting) < len(gemm) and not is_free:
            total += operand * gemm[0].columns
    return total


def _saved_by_experts(sizes: Sizes) -> float:
    """Their input, the router's probabilities, and for each row its gates and projected inputs."""
    gate_up, is_projected = sizes.experts[0], sizes.config.optim.projected
    row = gate_up.rows + sum(each.width for each in sizes.experts if is_projected and each.on_right)
    routing = 4 * (sizes.model.num_experts or 0) + 24 * sizes.rows_per_token
    return sizes.compute * gate_up.columns + routing + sizes.rows_per_token * _operand(sizes) * row


def _backward_per_token(sizes: Sizes) -> float:
    """A layer's backward peaks in SwiGLU's: the gradients of inner and of gate and up, and inner again."""
    model, forms = sizes.model, 2 * _operand(sizes) if sizes.operand == 1 else sizes.operand
    stream = (sizes.stream + sizes.compute + forms) * model.hidden_size
    inner = (sizes.compute + 2 * forms + _operand(sizes)) * (
        model.moe_intermediate_size or model.intermediate_size
    )
    return stream + (sizes.rows_per_token * (inner + forms * model.hidden_size) if sizes.experts else inner)


def _head_workspace(sizes: Sizes, tokens: int, trains: bool = True) -> int:
    vocabulary, width = sizes.model.vocab_size, sizes.model.hidden_size
    cast = 0 if sizes.weight == sizes.compute else sizes.compute * vocabulary * width
    stream = 2 * (sizes.stream + sizes.compute) * tokens * width
    if not sizes.config.model.fused:
        return stream + cast + 3 * 4 * tokens * vocabulary
    chunk = sizes.compute * min(tokens, chunk_rows(tokens, vocabulary)) * vocabulary
    # A shard's gradient is formed whole before it is scattered. Others pass only through a cast's buffer.
    whole = sizes.sharded * sizes.weight * vocabulary * width
    if trains and sizes.has_fp8_head:  # Its two forms of the head, of the input, and of a chunk's gradient.
        forms = 2 * (vocabulary + tokens) * width + round(chunk * _operand(sizes))
        return stream + forms + chunk + whole
    return stream + cast + chunk + trains * round(whole + cast * min(GRADIENT_ROWS / vocabulary, 1))


def _layer_copies(sizes: Sizes) -> list[float]:
    stacks = [(sizes.model.num_experts or 0) * _copies(sizes, [each]) for each in sizes.experts]
    return [_copies(sizes, gemm) for gemm in sizes.gemms] + stacks


def _copies(sizes: Sizes, gemm: Sequence[Projection]) -> float:
    """Of one GEMM's weights and bases: FP8 by rows and by columns, or else stacked and cast."""
    weights = sum(each.rows * each.columns for each in gemm)
    bases = sum(each.basis_elements for each in gemm) if sizes.config.optim.projected else 0
    if sizes.operand == 1:
        copied = [each for each in gemm if bases and each.stripe_in_blocks]
        return 2 * weights + bases - sum(e.basis_elements * e.stripe_width / e.width for e in copied)
    if (sizes.fused and len(gemm) > 1) or sizes.weight != sizes.compute:
        return sizes.compute * (weights + bases)
    return sizes.compute * weights if sizes.config.model.dtype == "8bit" else 0


def _refresh_workspace(sizes: Sizes, bucket: MatrixBucket) -> int:
    """The gradients stacked, fp64 copies of their bases, and one matrix's moments in fp32."""
    optim, projection, batch = sizes.config.optim, bucket.projection, bucket.refresh_batch
    elements, basis = projection.rows * projection.columns, projection.basis_elements
    if not basis:
        return 0
    if optim.refresh == "svd":
        return 4 * (3 * elements + 4 * min(projection.rows, projection.columns) ** 2)
    is_stack = isinstance(bucket, ExpertBucket)
    is_copied = (batch > 1 and not is_stack) or sizes.weight == 4  # A lone BF16 one is read where it lies.
    finding = batch * (is_copied * sizes.weight * elements + 4 * 8 * basis)
    moments = 3 if optim.moments == "8bit" else 5
    carried = min(bucket.count, bucket.chunk_length) if is_stack else 1
    return max(finding, carried * 4 * (moments * math.prod(projection.moment_shape) + 3 * basis))


def _coding_workspace(sizes: Sizes, bucket: MatrixBucket) -> int:
    """The updates of 8-bit weights at full size; with a drift, that and a chunk's sums, before and after."""
    projection, chunk = bucket.projection, min(bucket.count, bucket.chunk_length)
    if bucket.slots[0].weight.coded is None or projection.side == "none":
        return 0
    elements = projection.rows * projection.columns
    is_stack = isinstance(bucket, ExpertBucket)
    scratch = elements * min(chunk, scratch_length(elements, is_stack))
    if bucket.keeps_drift:
        sums = chunk * math.prod(projection.moment_shape)
        return 2 * sizes.weight * ((scratch if is_stack else elements) + sums)
    return sizes.weight * scratch


def _rule_workspace(sizes: Sizes, bucket: MatrixBucket) -> int:
    """A chunk's Rs, unless backward has formed them, and what the rule makes of them."""
    optim, projection = sizes.config.optim, bucket.projection
    gradient = 0 if optim.projected else sizes.weight * math.prod(projection.grad_shape)
    chunk = min(bucket.count, bucket.chunk_length)
    return chunk * (gradient + RULES[optim.rule].workspace(*projection.moment_shape))
