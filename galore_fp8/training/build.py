"""From a `Config` to the objects that train: data, model, optimizer."""

import dataclasses
import functools
import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from galore_fp8.data import Corpus, Loader
from galore_fp8.data.batch import Batch
from galore_fp8.kernels.dispatch import describe_paths
from galore_fp8.kernels.language import round_up
from galore_fp8.models import Llama, LlamaConfig
from galore_fp8.nn import convert_to_fp8
from galore_fp8.optim import GaLoreAdamW, galore_param_groups, project_gradients
from galore_fp8.optim.schedules import lr_factor
from galore_fp8.training.config import Config
from galore_fp8.training.corpus import load_on_all, open_once
from galore_fp8.training.device import configure_torch, device_name, limit_memory, usable_precision
from galore_fp8.training.parallel import Parallel, World, join_world, make_parallel

logger = logging.getLogger(__name__)

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# Rows of logits must be 16-byte aligned for the head's GEMMs to use the tensor cores well.
_VOCAB_MULTIPLE = 8


@dataclass(eq=False)
class Run:
    """Everything that a step needs.

    Attributes:
        precision: The one in use, which on a GPU without FP8 is not the config's.
        owned: This rank's parameters, which are the optimizer's. Without sharding it is `model`.
    """

    config: Config
    precision: str
    world: World
    parallel: Parallel
    corpus: Corpus
    loader: Loader
    model_config: LlamaConfig
    model: Llama
    owned: nn.Module
    optimizer: GaLoreAdamW

    @property
    def tokens_per_step(self) -> int:
        return self.loader.batch_size * self.config.train.seq_len

    def batch(self, sequences: Tensor) -> Batch:
        """Of some of the corpus's sequences."""
        return Batch.of(sequences, self.corpus.eos_token_id if self.config.data.mask_documents else None)


def summed_loss(model: Llama, batch: Batch, precision: str) -> Tensor:
    """Over the batch's counted tokens."""
    # Autocast's cache of cast weights would outlive a CUDA graph's capture.
    mixed = precision != "fp32"
    with torch.autocast(batch.inputs.device.type, torch.bfloat16, enabled=mixed, cache_enabled=False):
        return model(*batch)


def start_world(config: Config) -> World:
    configure_torch(config)
    return join_world(timeout_minutes=config.parallel.timeout_minutes)


def build(config: Config, world: World | None = None, corpus: Corpus | None = None) -> Run:
    """A run at step 0. It touches no file of `run_dir`."""
    world = world or start_world(config)
    corpus = corpus or load_on_all(config, world)
    sizes = model_config(config, corpus.vocab_size)
    loader = corpus.train_loader(config.train.sequences(world.size), config.seed)
    precision = usable_precision(config.precision, world.device)
    parallel = make_parallel(
        config.parallel.strategy,
        world,
        fp8=precision == "fp8",
        proj_type=config.optim.proj_type if config.optim.method == "galore" else None,
        reuse_weights=config.train.reuse_weights,
    )
    limit_memory(world.device, config.train.memory_limit_gib)
    torch.manual_seed(config.seed)

    with torch.device("meta"):
        model = Llama(
            sizes,
            fused=config.model.fused,
            activation_checkpointing=config.model.activation_checkpointing,
            checkpoint_span=config.model.checkpoint_span,
        )
    model.to(_DTYPES[config.model.dtype])
    if precision == "fp8":
        convert_to_fp8(model)
    owned = parallel.place(model, functools.partial(_initialize, config))
    optimizer = _build_optimizer(config, owned, sizes)
    parallel.connect(optimizer)
    return Run(config, precision, world, parallel, corpus, loader, sizes, model, owned, optimizer)


def model_config(config: Config, vocab_size: int) -> LlamaConfig:
    """The model's sizes, for a tokenizer of `vocab_size` entries."""
    if config.model.pretrained is not None:
        sizes, source = open_once(config.model.pretrained).config, "that of model.pretrained"
    else:
        values = {field.name: getattr(config.model, field.name) for field in dataclasses.fields(LlamaConfig)}
        values["vocab_size"] = values["vocab_size"] or round_up(vocab_size, _VOCAB_MULTIPLE)
        values["max_position_embeddings"] = max(values["max_position_embeddings"], config.train.seq_len)
        sizes, source = LlamaConfig(**values), "model.vocab_size"
    if vocab_size > sizes.vocab_size:
        raise ValueError(
            f"data.tokenizer has {vocab_size} entries, more than the model's vocabulary: "
            f"{source} is {sizes.vocab_size}"
        )
    return sizes


def learning_rate(config: Config, step: int) -> float:
    """The rate of step number `step`, from 1."""
    optim = config.optim
    shape = {"warmup": optim.warmup, "final": optim.final_lr_ratio, "decay": optim.decay}
    return optim.lr * lr_factor(optim.schedule, step, config.train.steps, **shape)


def describe(run: Run) -> None:
    """Log what is about to train, and which path each family of ops takes."""
    config, device = run.config, run.world.device
    parameters = sum(parameter.numel() for parameter in run.model.parameters())
    rank = config.optim.rank_for(run.model_config.hidden_size)
    method = "AdamW" if rank is None else f"GaLore at rank {rank} with {config.optim.gradient} gradients"
    logger.info("model: %s parameters, %s, %s", f"{parameters:,}", run.precision, method)
    if config.model.pretrained is not None and not config.uses_pretrained_tokenizer:
        logger.warning(
            "data.tokenizer=%s replaces the tokenizer that %s learned with; data.tokenizer=null keeps that",
            config.data.tokenizer,
            config.model.pretrained,
        )
    sequences = run.corpus.train_sequences
    epochs = f", {config.train.steps * run.loader.batch_size / sequences:.2f} epochs" if sequences else ""
    logger.info("data: %d steps of %d tokens%s", config.train.steps, run.tokens_per_step, epochs)
    paths = describe_paths(device)
    if run.precision != "fp8":
        paths |= {"gemm": "torch", "quantize": "unused"}
    if not config.model.fused:
        paths["elementwise"] = "torch"
    # With a mask, SDPA cannot skip the blocks above the diagonal.
    paths["attention"] = "sdpa with a mask (slower)" if config.data.mask_documents else "sdpa"
    taken = ", ".join(f"{family}={path}" for family, path in paths.items())
    logger.info("paths on %d × %s: %s", run.world.size, device_name(device), taken)


def _initialize(config: Config, model: Llama) -> None:
    if config.model.pretrained is None:
        model.reset_parameters(config.seed)
    else:
        open_once(config.model.pretrained).load_into(model)


def _build_optimizer(config: Config, owned: nn.Module, sizes: LlamaConfig) -> GaLoreAdamW:
    optim = config.optim
    rank = optim.rank_for(sizes.hidden_size)
    names = (
        "update_proj_gap", "proj_type", "refresh", "cohorts", "carry_moments", "rule", "orthogonal_rms",
        "residual", "residual_scale",
    )  # fmt: skip
    low_rank: dict[str, Any] = {name: getattr(optim, name) for name in names}
    low_rank["residual_share"] = optim.stripe_share
    optimizer = GaLoreAdamW(
        galore_param_groups(owned, rank, scale=optim.scale, **({} if rank is None else low_rank)),
        lr=optim.lr,
        betas=optim.betas,
        eps=optim.eps,
        weight_decay=optim.weight_decay,
        seed=config.seed,
        moments=optim.moments,
        allow_tf32=optim.allow_tf32 and config.precision != "fp32",
    )
    if optim.projected:
        project_gradients(owned, optimizer, managed=True)
    return optimizer
