"""A Llama with the parameter names and the logits of transformers' `LlamaForCausalLM`."""

import functools
import zlib
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from galore_fp8.models.block import DecoderLayer, RMSNorm
from galore_fp8.models.config import LlamaConfig
from galore_fp8.models.rotary import rotary_table
from galore_fp8.nn.linear import FP8Linear
from galore_fp8.nn.mode import in_fp8_mode
from galore_fp8.ops.head import head_loss
from galore_fp8.ops.precision import compute_dtype


class Backbone(nn.Module):
    """Holds the parameters that transformers names `model.*`."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config)


class Llama(nn.Module):
    """`convert_to_fp8` makes its layers FP8. It computes in autocast's dtype, or else in its weights'.

    Attributes:
        fused: Run the layers and the loss on the fused ops. These add a matrix's gradient straight to a
            `.grad` that exists, so use `backward()` with them, not `torch.autograd.grad`.
        activation_checkpointing: Keep only each layer's input, and recompute the layer in backward.
        checkpoint_span: With that, keep only every so many layers' input, for up to one more forward pass.
        after_layer_backward: Called with a layer's index once backward has formed that layer's gradients.
    """

    def __init__(
        self,
        config: LlamaConfig,
        *,
        fused: bool = True,
        activation_checkpointing: bool = False,
        checkpoint_span: int = 1,
    ):
        super().__init__()
        self.config = config
        self.fused = fused
        self.activation_checkpointing = activation_checkpointing
        self.checkpoint_span = checkpoint_span
        self.after_layer_backward: Callable[[int], None] | None = None
        self.model = Backbone(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self._tie()
        if not self.lm_head.weight.is_meta:
            self.reset_parameters(int(torch.randint(2**31, (), device="cpu")))

    def forward(self, tokens: Tensor, targets: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        """The summed cross-entropy of a `Batch`, or without its targets the logits [B, T, vocabulary]."""
        _check_batch(tokens, targets=targets)
        fused = self.fused and not in_fp8_mode()
        hidden, pending = self._run_layers(tokens, offsets, fused)
        norm = self.model.norm
        if targets is not None and fused and not isinstance(self.lm_head, FP8Linear):
            return head_loss(hidden, pending, norm.weight, norm.eps, self.lm_head.weight, targets.flatten())
        logits = self.lm_head(norm(hidden + pending))
        if targets is None:
            return logits.unflatten(0, tokens.shape)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(logits, targets.flatten(), reduction="sum")

    def _run_layers(self, tokens: Tensor, offsets: Tensor | None, fused: bool) -> tuple[Tensor, Tensor]:
        hidden, pending = self.model.embed_tokens(tokens.flatten()), None
        rotary = rotary_table(self.config, tokens.shape[1], compute_dtype(hidden), hidden.device)
        mask = None
        if offsets is not None:
            places = torch.arange(tokens.numel(), device=tokens.device).view_as(tokens)
            documents = torch.bucketize(places, offsets, right=True)
            mask = (documents[:, None, :, None] == documents[:, None, None]).tril()
        layers, hooked = range(len(self.model.layers)), set()

        def run_layer(index: int, hidden: Tensor, pending: Tensor | None = None) -> tuple[Tensor, Tensor]:
            if self.after_layer_backward is not None and hidden.requires_grad and index not in hooked:
                hooked.add(index)  # not again when it is recomputed
                hidden.register_hook(functools.partial(self._announce, index))
            return self.model.layers[index](hidden, pending, rotary, mask, fused)

        if self.activation_checkpointing and torch.is_grad_enabled():
            return _checkpointed(run_layer, layers, hidden, self.checkpoint_span)
        for index in layers:
            hidden, pending = run_layer(index, hidden, pending)
        assert pending is not None
        return hidden, pending

    def _announce(self, index: int, grad: Tensor) -> None:
        if self.after_layer_backward is not None:
            self.after_layer_backward(index)

    @torch.no_grad()
    def reset_parameters(self, seed: int) -> None:
        """Values depend only on the seed, the name and the kind of device. Meta and sharded ones stay."""
        for name, param in self.named_parameters():
            if param.is_meta or type(param) is not nn.Parameter:
                continue
            if param.dim() == 1:
                param.fill_(1)
                continue
            generator = torch.Generator(param.device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            values = torch.empty_like(param, dtype=torch.float32)
            param.copy_(values.normal_(0, self.config.initializer_range, generator=generator))

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        super().to_empty(device=device, recurse=recurse)
        self._tie()  # leaving the meta device makes new Parameter objects
        return self

    def _tie(self) -> None:
        if self.config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight


def _check_batch(tokens: Tensor, **others: Tensor | None) -> None:
    if tokens.dim() != 2:
        raise ValueError(f"tokens must be [batch, length], not {list(tokens.shape)}")
    for name, other in others.items():
        if other is not None and other.shape != tokens.shape:
            raise ValueError(f"{name} {list(other.shape)} must have the shape of tokens {list(tokens.shape)}")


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
