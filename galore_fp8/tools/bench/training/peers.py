"""Other libraries' training steps, each on transformers' own model with SDPA."""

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

from galore_fp8.models.hf import to_transformers
from galore_fp8.tools.bench import BenchRow
from galore_fp8.tools.bench.lora import deepened_in_4_bits, with_adapters
from galore_fp8.tools.bench.timing import FEWEST_SECONDS, memory, speed, whole_run
from galore_fp8.tools.bench.trainer import import_galore_torch, timed_svds
from galore_fp8.tools.bench.training import torchao_experts
from galore_fp8.tools.bench.training.jobs import Job, check_comparable, check_unrepeated
from galore_fp8.training.build import learning_rate, model_config, start_world
from galore_fp8.training.corpus import fit_to_data, load_data
from galore_fp8.training.device import limit_memory
from galore_fp8.training.step import Instant

# The second step is the first that has the optimizer's state beside its activations.
_WARM_UP_STEPS = 2
_MUON_RMS = 0.2  # of torch.optim.Muon's update under match_rms_adamw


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

    instants = [Instant(trainer.device)]
    end = time.perf_counter() + (FEWEST_SECONDS if trainer.device.type == "cuda" else 0.0)
    while len(instants) <= job.steps or time.perf_counter() < end:
        loss = trainer.find_gradients()
        trainer.update()
        instants.append(Instant(trainer.device))
    plain = [later.seconds_since(earlier) for earlier, later in itertools.pairwise(instants)]
    if not loss.isfinite():
        raise FloatingPointError("the loss is not finite")

    refreshing = [seconds + sum(svds) for seconds in plain] if svds else []
    frequency = 1 / job.config.optim.update_proj_gap if refreshing else 0.0
    row = speed(trainer.batch[..., 1:].numel(), plain, refreshing, frequency)
    return row | memory(trainer.device) | {"loss": loss.item()}


def train(job: Job) -> BenchRow:
    trainer = _Trainer(job)
    check_comparable(job, config := trainer.config)
    check_unrepeated(job, config, trainer.corpus.train_sequences)
    trainer.make_optimizer()
    instants = [Instant(trainer.device)]
    for step in range(1, config.train.steps + 1):
        trainer.load(trainer.loader.batch(step - 1))
        trainer.find_gradients()
        trainer.update(step)
        instants.append(Instant(trainer.device))
    seconds = [later.seconds_since(earlier) for earlier, later in itertools.pairwise(instants)]
    held = memory(trainer.device)
    return whole_run(trainer.batch[..., 1:].numel(), seconds, trainer.validation_loss()) | held


class _Trainer:
    def __init__(self, job: Job, layers: int | None = None) -> None:
        self.name, self.gap = job.contender, job.config.optim.update_proj_gap if job.whole else sys.maxsize
        # The same allocator settings as ours, so that reserved memory compares.
        self.device = start_world(job.config).device
        limit_memory(self.device, job.config.train.memory_limit_gib)
        self.corpus = load_data(job.config)
        self.config = fit_to_data(job.config, self.corpus, 1)
        self.loader = self.corpus.train_loader(self.config.train.sequences(1), job.config.seed)
        self.load(self.loader.batch(0))

        sizes = model_config(job.config, self.corpus.vocab_size)
        if layers:
            sizes = dataclasses.replace(sizes, num_hidden_layers=layers, layer_types=None)
        self.has_master_weights = job.config.model.dtype == "fp32"
        dtype = torch.float32 if self.has_master_weights else torch.bfloat16
        torch.manual_seed(job.config.seed)
        if self.name == "qlora":
            one_layer = to_transformers(dataclasses.replace(sizes, num_hidden_layers=1, layer_types=None))
            base = _model("liger" if self.device.type == "cuda" else "plain", one_layer, self.device, dtype)
            self.model = with_adapters(deepened_in_4_bits(base, sizes.num_hidden_layers)).get_base_model()
        else:
            self.model = _model(self.name, to_transformers(sizes), self.device, dtype)
        if self.has_master_weights:  # Autocast alone leaves the residual stream in fp32. Ours is in BF16.
            self.model.get_input_embeddings().register_forward_hook(lambda _, __, rows: rows.bfloat16())
        if job.config.model.activation_checkpointing:
            self.model.gradient_checkpointing_enable()
        self.loss = _own_loss if self.name in ("galore_torch", "liger", "qlora") else _compile(self.model)

    def load(self, sequences: Tensor) -> None:
        batch = sequences.unflatten(0, (-1, self.config.train.micro_batch_size))
        self.batch = (batch.pin_memory() if self.device.type == "cuda" else batch).to(
            self.device, non_blocking=True
        )

    def make_optimizer(self) -> None:
        """Each group's "share" is its rate over `optim.lr`, and its decay a step is that of ours."""
        optim, params = self.config.optim, list(self.model.named_parameters())
        matrices = [param for name, param in params if param.dim() > 1 and "_proj" in name]
        head = self.model.lm_head.weight
        tables = [p for name, p in params if "embed_tokens" in name and p is not head]
        routers = [param for name, param in params if name.endswith(".gate.weight")]
        vectors = [param for _, param in params if param.dim() == 1]
        adam: dict[str, Any] = {"betas": optim.betas, "eps": optim.eps, "weight_decay": optim.weight_decay}

        def at(share: float, members: list[Tensor]) -> dict[str, Any]:
            return {"params": members, "share": share, "weight_decay": optim.weight_decay / share}

        plain = [at(1.0, tables), at(optim.head_scale, [head]), at(1.0, vectors) | {"weight_decay": 0.0}]
        plain += [at(optim.router_scale, routers)] if routers else []
        if self.name == "galore_torch":
            rank = optim.rank_for(self.model.config.hidden_size)
            low_rank = {"rank": rank, "update_proj_gap": self.gap, "scale": optim.scale, "proj_type": "std"}
            groups = [*plain, at(1.0, matrices) | low_rank]
            self.optimizers = [import_galore_torch().AdamW(groups, no_deprecation_warning=True, **adam)]
        elif self.name == "torchao_muon":
            group = at(optim.scale * optim.orthogonal_rms / _MUON_RMS, matrices)
            muon = torch.optim.Muon([group], momentum=optim.betas[0], adjust_lr_fn="match_rms_adamw")
            self.optimizers = [muon, torch.optim.AdamW(plain, fused=True, **adam)]
        else:
            self.optimizers = [torch.optim.AdamW([*plain, at(optim.scale, matrices)], fused=True, **adam)]

    def find_gradients(self) -> Tensor:
        for tokens in self.batch:
            loss = self._loss_of(tokens)
            (loss / len(self.batch)).backward()
        return loss.detach()

    def update(self, step: int = 1) -> None:
        if self.config.train.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.config.train.clip)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(self.config, step) * group["share"]
            optimizer.step()
            optimizer.zero_grad()

    def validation_loss(self) -> float:
        """Outside the compiled graphs, which would be compiled again for it."""
        sequences = self.corpus.validation(self.config.train.eval_sequences).to(self.device)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            parts = sequences.split(self.config.train.micro_batch_size)
            return sum(self._loss_of(part).item() * len(part) for part in parts) / len(sequences)

    def _loss_of(self, tokens: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.has_master_weights):
            return self.loss(self.model, tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())


def _model(name: str, sizes: dict[str, Any], device: torch.device, dtype: torch.dtype) -> Any:
    if name == "galore_torch":
        import_galore_torch()
    if name == "liger":
        liger = importlib.import_module("liger_kernel.transformers")
        getattr(liger, f"apply_liger_kernel_to_{sizes['model_type']}")()
    config = transformers.AutoConfig.for_model(**sizes, use_cache=False)
    experts = {}
    if "num_experts" in sizes:
        experts["experts_implementation"] = (
            torchao_experts.register() if name == "torchao_experts" else "grouped_mm"
        )
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **experts)
    if name.startswith("torchao"):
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
