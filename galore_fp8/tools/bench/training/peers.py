"""Other libraries' training steps, each on transformers' Llama with BF16 weights and SDPA."""

import dataclasses
import importlib
import itertools
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from galore_fp8.tools.bench import BenchRow
from galore_fp8.tools.bench.timing import FEWEST_SECONDS, memory, speed
from galore_fp8.tools.bench.trainer import import_galore_torch, timed_svds
from galore_fp8.tools.bench.training.jobs import Job
from galore_fp8.training.build import model_config, start_world
from galore_fp8.training.corpus import load_data
from galore_fp8.training.device import limit_memory
from galore_fp8.training.step import Moment

# The second step is the first that has the optimizer's state beside its activations.
_WARM_UP_STEPS = 2
_LEARNING_RATE = 1e-4


def rehearse(job: Job) -> None:
    """Compile on a model of one layer. The layers of the real one then find their code ready."""
    _Trainer(job, layers=1).find_gradients()


def measure(job: Job) -> BenchRow:
    trainer = _Trainer(job)
    trainer.find_gradients()
    trainer.make_optimizer()
    timer: Any = timed_svds(trainer.device) if job.contender == "galore_torch" else nullcontext([])
    with timer as svds:
        trainer.update()  # the only one that refreshes
    for _ in range(_WARM_UP_STEPS - 1):
        trainer.find_gradients()
        trainer.update()

    moments = [Moment(trainer.device)]
    end = time.perf_counter() + (FEWEST_SECONDS if trainer.device.type == "cuda" else 0.0)
    while len(moments) <= job.steps or time.perf_counter() < end:
        loss = trainer.find_gradients()
        trainer.update()
        moments.append(Moment(trainer.device))
    plain = [later.seconds_since(earlier) for earlier, later in itertools.pairwise(moments)]
    if not loss.isfinite():
        raise FloatingPointError("the loss is not finite")

    refreshing = [seconds + sum(svds) for seconds in plain] if svds else []
    frequency = 1 / job.config.optim.update_proj_gap if refreshing else 0.0
    row = speed(trainer.batch[..., 1:].numel(), plain, refreshing, frequency)
    return row | memory(trainer.device) | {"loss": loss.item()}


class _Trainer:
    def __init__(self, job: Job, layers: int | None = None) -> None:
        self.name, self.config = job.contender, job.config
        train = job.config.train
        # The same allocator settings as ours, so that reserved memory compares.
        self.device = start_world(job.config).device
        limit_memory(self.device, train.memory_limit_gib)
        corpus = load_data(job.config)
        batch = corpus.train_loader(train.sequences(1), job.config.seed).batch(0, 0, 1)
        self.batch = batch.view(-1, train.micro_batch_size, train.seq_len + 1).to(self.device)

        sizes = dataclasses.asdict(model_config(job.config, corpus.vocab_size))
        sizes["num_hidden_layers"] = layers or sizes["num_hidden_layers"]
        self.model = _llama(self.name, sizes, self.device)
        if job.config.model.activation_checkpointing:
            self.model.gradient_checkpointing_enable()
        self.loss = _own_loss if self.name in ("galore_torch", "liger") else _compile(self.model)

    def make_optimizer(self) -> None:
        if self.name != "galore_torch":
            self.optimizer: Any = torch.optim.AdamW(self.model.parameters(), _LEARNING_RATE, fused=True)
            return
        optim = self.config.optim
        matrices = [weight for weight in self.model.model.layers.parameters() if weight.dim() == 2]
        options = {
            "rank": optim.rank_for(self.model.config.hidden_size),
            "update_proj_gap": sys.maxsize,
            "scale": optim.scale,
            "proj_type": "std",
        }
        others = [param for param in self.model.parameters() if not any(param is m for m in matrices)]
        groups = [{"params": others}, {"params": matrices, **options}]
        self.optimizer = import_galore_torch().AdamW(groups, _LEARNING_RATE, no_deprecation_warning=True)

    def find_gradients(self) -> Tensor:
        for tokens in self.batch:
            loss = self.loss(self.model, tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())
            (loss / len(self.batch)).backward()
        return loss.detach()

    def update(self) -> None:
        if self.config.train.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.config.train.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()


def _llama(name: str, sizes: dict[str, Any], device: torch.device) -> Any:
    if name == "galore_torch":
        import_galore_torch()
    if name == "liger":
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama()
    del sizes["model_type"], sizes["rope_scaling"]  # It changes a table of angles, and no time.
    config = transformers.LlamaConfig(**sizes, use_cache=False)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if name == "torchao":
        float8 = importlib.import_module("torchao.float8")
        recipe = float8.Float8LinearConfig.from_recipe_name("tensorwise")
        widths = (config.hidden_size, config.intermediate_size)
        recipe = dataclasses.replace(recipe, pad_inner_dim=any(width % 16 for width in widths))
        float8.convert_to_float8_training(model.model.layers, config=recipe)
    return model.train()


def _own_loss(model: Any, inputs: Tensor, targets: Tensor) -> Tensor:
    """The model shifts its labels itself. This is the way into Liger's fused head."""
    return model(input_ids=inputs, labels=inputs).loss


def _compile(model: Any) -> Callable[[Any, Tensor, Tensor], Tensor]:
    """Layer by layer and then the head with its loss, as torchtitan does."""
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    head = torch.compile(_head_loss, dynamic=False)
    return lambda model, inputs, targets: head(
        model.model(input_ids=inputs).last_hidden_state, model.lm_head.weight, targets
    )


def _head_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).flatten(0, 1).float(), targets.flatten())
