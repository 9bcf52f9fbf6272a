"""The bytes that a run holds from step to step, worked out from its config."""

import math

import torch

from galore_fp8.kernels.update.moments import MOMENT_BLOCK
from galore_fp8.models import LlamaConfig
from galore_fp8.optim.layout import Layout
from galore_fp8.training.config import Config

MATRICES_PER_LAYER = 7
_BYTES = {"fp32": 4, "bf16": 2, "fp8": 1}


class Sizes:
    """For the whole model, as one GPU without sharding holds it.

    Attributes:
        weight, operand, compute: The bytes of a parameter, of a value that a layer's GEMM reads, and of one
            that it writes.
        queries, keys: The widths of q and of k.
        layouts: Of q, k, v, o, gate, up and down. AdamW counts as full rank.
        layer_matrices, others: The parameters in one layer's matrices, and outside all layers' matrices.
    """

    def __init__(self, config: Config, model: LlamaConfig) -> None:
        self.config, self.model = config, model
        self.weight, self.operand = _BYTES[config.model.dtype], _BYTES[config.precision]
        self.compute = max(2, self.operand)
        self.sharded = config.parallel.strategy == "fsdp"
        self.reuses_weights = config.train.reuse_weights and not self.sharded
        width, inner = model.hidden_size, model.intermediate_size
        self.queries = queries = model.num_attention_heads * model.head_size
        self.keys = keys = model.key_value_heads * model.head_size
        shapes = [(queries, width), (keys, width), (keys, width), (width, queries)]
        shapes += [(inner, width), (inner, width), (width, inner)]
        self.layouts = [self._layout(*shape) for shape in shapes]
        self.layer_matrices = sum(map(math.prod, shapes))
        tables = 1 if model.tie_word_embeddings else 2
        self.others = width * (tables * model.vocab_size + 2 * model.num_hidden_layers + 1)

    @property
    def parameters(self) -> int:
        return self.model.num_hidden_layers * self.layer_matrices + self.others

    @property
    def weights(self) -> int:
        return self.weight * self.parameters

    @property
    def gradients(self) -> int:
        if not self.config.optim.projected:
            return self.weights
        layer = sum(math.prod(layout.grad_shape) for layout in self.layouts)
        return self.weight * (self.model.num_hidden_layers * layer + self.others)

    @property
    def bases(self) -> int:
        if self.config.optim.method == "adamw":
            return 0
        return self.weight * self.model.num_hidden_layers * sum(map(basis_elements, self.layouts))

    @property
    def moments(self) -> int:
        optim = self.config.optim
        one = 1 + 4 / MOMENT_BLOCK if optim.moments == "8bit" else _BYTES.get(optim.moments, self.weight)
        only_momentum = optim.method == "galore" and optim.rule == "orthogonal"
        matrices = self.model.num_hidden_layers * sum(
            math.prod(layout.moment_shape) for layout in self.layouts
        )
        return round((max(2, one) if only_momentum else 2 * one) * matrices + 2 * one * self.others)

    def _layout(self, rows: int, columns: int) -> Layout:
        optim = self.config.optim
        rank = optim.rank_for(self.model.hidden_size)
        if rank is None:
            return Layout(rows, columns, "right", columns)
        group = vars(optim) | {"rank": rank, "residual_share": optim.stripe_share}
        return Layout.of(torch.empty(rows, columns, device="meta"), group)


def basis_elements(layout: Layout) -> int:
    lengths = {"left": layout.rows, "right": layout.columns, "both": layout.rows + layout.columns}
    return (layout.rank + layout.stripe_width) * lengths[layout.side]
