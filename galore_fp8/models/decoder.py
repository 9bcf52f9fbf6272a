"""A causal language model with the parameter names and the logits of its family in transformers."""

import functools
import zlib
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from galore_fp8.models.block import Block, Embedding, RMSNorm, obstacle_to_skipping
from galore_fp8.models.config import OPTIONS, Architecture
from galore_fp8.models.families import family_of
from galore_fp8.models.mixture import Choices, Router
from galore_fp8.models.positions import Positions
from galore_fp8.nn.linear import FP8Linear, Linear, fp8_mode
from galore_fp8.ops.head import embed, head_loss
from galore_fp8.ops.operands import compute_dtype
from galore_fp8.ops.weight import Role, Weight

# A wider model's head starts smaller. The embedding's first steps line up with the head's rows, and so move
# the logits by the width times the head's size: at full size, the loss of Qwen3 32B's shape jumps.
_FULL_HEAD_WIDTH = 2048


class Backbone(nn.Module):
    """Holds the parameters that transformers names `model.*`."""

    def __init__(self, config: Architecture, linear: type[Linear]) -> None:
        super().__init__()
        family = family_of(config.model_type)
        for name, absent in OPTIONS.items():
            if name not in family.options and getattr(config, name) != absent:
                raise ValueError(f"model_type {config.model_type} has no {name}")
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config, family, linear, window) for window in config.windows)
        self.norm = RMSNorm(config)


class Decoder(nn.Module):
    """It computes in autocast's dtype, or else in its weights'. With `fp8`, the blocks' GEMMs are in FP8.

    Attributes:
        fused: Run the layers and the loss on the fused ops. These add a matrix's gradient straight to a
            `.grad` that exists, so use `backward()` with them, not `torch.autograd.grad`.
        fp8_head: With that, the head's GEMMs are in FP8 in a pass that trains.
        activation_checkpointing: Keep only each layer's input, and recompute the layer in backward.
        checkpoint_span: With that, keep only every so many layers' input, for up to one more forward pass.
        after_layer_backward: Called with a layer's index once backward has formed that layer's gradients.
    """

    def __init__(
        self,
        config: Architecture,
        *,
        fp8: bool = False,
        fp8_head: bool = False,
        fused: bool = True,
        activation_checkpointing: bool = False,
        checkpoint_span: int = 1,
    ):
        super().__init__()
        self.config = config
        self.fused = fused
        self.fp8_head = fp8_head
        self.activation_checkpointing = activation_checkpointing
        self.checkpoint_span = checkpoint_span
        self.after_layer_backward: Callable[[int], None] | None = None
        self.model = Backbone(config, FP8Linear if fp8 else Linear)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight
        self._weights: list[Weight] = []
        if not self.lm_head.weight.is_meta:
            self.reset_parameters(int(torch.randint(2**31, (), device="cpu")))

    def weights(self) -> list[Weight]:
        """Every parameter once, with its name and role. Nothing else needs to know what the blocks hold."""
        roles = {id(self.lm_head.weight): Role.HEAD} | {id(self.model.embed_tokens.weight): Role.EMBEDDING}
        roles |= {id(module.weight): Role.ROUTER for module in self.modules() if isinstance(module, Router)}
        by_dims = {2: Role.MATRIX, 3: Role.EXPERTS}
        self._weights = [
            Weight.of(param, name, roles.get(id(param), by_dims.get(param.dim(), Role.OTHER)))
            for name, param in self.named_parameters()
        ]
        return self._weights

    def flops_per_token(self, seq_len: int) -> int:
        """Of forward and a full backward, counted as for PaLM: work saved or repeated does not show."""
        config, head = self.config, Weight.of(self.lm_head.weight)
        matrices = sum(
            w.shape[-2:].numel() * ((config.num_experts_per_tok or 1) if w.role is Role.EXPERTS else 1)
            for w in self.weights()
            if w.role in (Role.MATRIX, Role.EXPERTS, Role.ROUTER) or w is head
        )
        queries = config.num_attention_heads * config.head_size
        seen = sum(min(window or seq_len, seq_len) for window in config.windows)
        return 6 * matrices + 12 * queries * seen

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        offsets: Tensor | None = None,
        *,
        divisor: Tensor | None = None,
        choices: Choices | None = None,
        counted: int | None = None,
    ) -> Tensor:
        """The summed cross-entropy of a `Batch`, or without its targets the logits [B, T, vocabulary].

        Args:
            divisor: Says that `(result / divisor).backward()` comes next. The head's gradient, which is
                formed in this pass, can then go straight to its `.grad`.
            choices: Receives those of every router.
            counted: The batch's, if the host knows it. The head then skips the tokens that do not count.
        """
        if tokens.dim() != 2:
            raise ValueError(f"tokens must be [batch, length], not {list(tokens.shape)}")
        if targets is not None and targets.shape != tokens.shape:
            raise ValueError(
                f"targets {list(targets.shape)} must have the shape of tokens {list(tokens.shape)}"
            )
        fused, norm, head = self.fused and not fp8_mode.open, self.model.norm, self.lm_head
        hidden, pending = self._run_layers(tokens, offsets, fused, choices)
        is_bare = not obstacle_to_skipping([norm, head]) and head.bias is None and not head.fp8
        if targets is not None and fused and is_bare:
            weight = Weight.of(head.weight).value()
            flat = targets.flatten()
            return head_loss(
                hidden, pending, norm.weight, norm.eps, weight, flat, divisor, counted, self.fp8_head
            )
        logits = head(norm(hidden + pending))
        if targets is None:
            return logits.unflatten(0, tokens.shape)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(logits, targets.flatten(), reduction="sum")

    def _run_layers(
        self, tokens: Tensor, offsets: Tensor | None, fused: bool, choices: Choices | None
    ) -> tuple[Tensor, Tensor]:
        embedding, ids, pending = self.model.embed_tokens, tokens.flatten(), None
        is_bare = fused and not obstacle_to_skipping([embedding])
        hidden = embed(ids, Weight.of(embedding.weight).value()) if is_bare else embedding(ids)
        if fused and compute_dtype(hidden) == torch.bfloat16:  # fp16 lacks the range for a residual stream.
            hidden = hidden.bfloat16()
        positions = Positions.of(tokens, offsets, self.config, compute_dtype(hidden))
        layers, hooked = range(len(self.model.layers)), set()

        def run_layer(index: int, hidden: Tensor, pending: Tensor | None = None) -> tuple[Tensor, Tensor]:
            if self.after_layer_backward is not None and hidden.requires_grad and index not in hooked:
                hooked.add(index)  # not again when it is recomputed
                hidden.register_hook(functools.partial(self._announce, index))
            return self.model.layers[index](hidden, pending, positions, fused, choices)

        if self.activation_checkpointing and torch.is_grad_enabled():
            return _checkpointed(run_layer, layers, hidden, self.checkpoint_span)
        for index in layers:
            hidden, pending = run_layer(index, hidden, pending)
        assert pending is not None
        return hidden, pending

    def _announce(self, index: int, grad: Tensor) -> None:
        if self.after_layer_backward is not None:
            self.after_layer_backward(index)

    def reset_parameters(self, seed: int) -> None:
        """Values depend only on the seed, the name and the kind of device, however the weights are cut."""
        for weight in self.weights():
            values = torch.empty(weight.shape, dtype=torch.float32, device=weight.param.device)
            if weight.role is Role.OTHER:
                weight.fill(values.fill_(0 if weight.name.endswith("bias") else 1))
                continue
            generator = torch.Generator(values.device).manual_seed(
                zlib.crc32(f"{seed} {weight.name}".encode())
            )
            std = self.config.initializer_range
            if weight.role is Role.HEAD:
                std *= min(1, _FULL_HEAD_WIDTH / self.config.hidden_size) ** 2
            weight.fill(values.normal_(0, std, generator=generator))

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """torch's would make new Parameter objects, and so lose ties and shards."""
        for weight in self.weights():
            weight.allocate(device)
        return self


def _checkpointed(
    run_layer: Callable[[int, Tensor], tuple[Tensor, Tensor]], layers: range, hidden: Tensor, span: int
) -> tuple[Tensor, Tensor]:
    """Keep one input for every `span` layers. Backward recomputes the other inputs, then each layer."""
    pending = None
    for start in range(0, len(layers), span):
        part = layers[start : start + span]
        run = functools.partial(run_layer, part[0])
        if len(part) > 1:
            run = functools.partial(_checkpointed, run_layer, part, span=1)
        hidden = hidden if pending is None else hidden + pending  # half as much to keep
        hidden, pending = checkpoint(run, hidden, use_reentrant=False, preserve_rng_state=False)
    assert pending is not None
    return hidden, pending
