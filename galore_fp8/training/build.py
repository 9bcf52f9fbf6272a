"""From a `Config` to the objects that train: data, model, optimizer."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from galore_fp8.data import Corpus, Loader
from galore_fp8.data.loader import Batch
from galore_fp8.kernels.dispatch import describe_paths
from galore_fp8.kernels.language import round_up
from galore_fp8.models import Architecture, Decoder
from galore_fp8.models.mixture import Choices
from galore_fp8.ops.attention import attention_path
from galore_fp8.ops.weight import Role
from galore_fp8.optim.experts import ExpertBucket
from galore_fp8.optim.optimizer import GaLoreAdamW
from galore_fp8.optim.schedules import lr_factor
from galore_fp8.training.config import Config
from galore_fp8.training.corpus import fit_to_data, load_on_all, open_once
from galore_fp8.training.device import configure_torch, device_name, limit_memory, usable_precision
from galore_fp8.training.folder import RunRecord
from galore_fp8.training.parallel import DataParallel, FullySharded, Parallel, World, join_world

logger = logging.getLogger(__name__)

# Of the parameters and their gradients. With 8-bit matrices, that is of all else.
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "8bit": torch.bfloat16}
# Rows of logits must be 16-byte aligned for the head's GEMMs to use the tensor cores well.
_VOCAB_MULTIPLE = 8
# The fields of an `Architecture` on which no weight's shape depends.
_SHAPELESS = (
    "rope_theta", "rope_scaling", "max_position_embeddings", "sliding_window", "layer_types", "rms_norm_eps",
    "initializer_range", "num_experts_per_tok", "norm_topk_prob", "router_aux_loss_coef",
)  # fmt: skip


@dataclass(eq=False)
class Run:
    """Everything that a step needs.

    Attributes:
        precision: The one in use, which on a GPU without FP8 is not the config's.
    """

    config: Config
    precision: str
    world: World
    parallel: Parallel
    corpus: Corpus
    loader: Loader
    model_config: Architecture
    model: Decoder
    optimizer: GaLoreAdamW

    @property
    def tokens_per_step(self) -> int:
        return self.loader.batch_size * self.config.train.seq_len

    def batch(self, sequences: Tensor) -> Batch:
        """Of some of the corpus's sequences."""
        return Batch.of(sequences, self.corpus.eos_token_id if self.config.data.mask_documents else None)


def autocast(device: torch.device, precision: str) -> torch.autocast:
    # Its cache of cast weights would outlive a CUDA graph's capture.
    return torch.autocast(device.type, torch.bfloat16, enabled=precision != "fp32", cache_enabled=False)


def summed_loss(
    model: Decoder,
    batch: Batch,
    precision: str,
    divisor: Tensor | None = None,
    choices: Choices | None = None,
    counted: int | None = None,
) -> Tensor:
    """Over the batch's counted tokens. For the last three, see `Decoder.forward`."""
    with autocast(batch.inputs.device, precision):
        return model(*batch, divisor=divisor, choices=choices, counted=counted)


def start_world(config: Config) -> World:
    configure_torch(config)
    return join_world(timeout_minutes=config.parallel.timeout_minutes)


def build(
    config: Config,
    world: World | None = None,
    corpus: Corpus | None = None,
    sizes: Architecture | None = None,
) -> Run:
    """A run at step 0. It touches no file of `run_dir`."""
    world = world or start_world(config)
    if corpus is None:
        corpus = load_on_all(config, world)
        config = fit_to_data(config, corpus, world.size)
    sizes = sizes or model_config(config, corpus.vocab_size)
    loader = corpus.train_loader(config.train.sequences(world.size), config.seed)
    precision = usable_precision(config.precision, world.device)
    limit_memory(world.device, config.train.memory_limit_gib)
    torch.manual_seed(config.seed)

    model = outline_model(config, sizes, precision)
    parallel = _strategy(config, world, model, precision)
    model.to_empty(device=world.device)
    if config.model.pretrained is None:
        model.reset_parameters(config.seed)
    else:
        open_once(config.model.pretrained).load_into(model)
    optimizer = build_optimizer(config, model)
    parallel.connect(optimizer)
    return Run(config, precision, world, parallel, corpus, loader, sizes, model, optimizer)


def outline_model(config: Config, sizes: Architecture, precision: str) -> Decoder:
    """On the meta device: its weights have shapes and dtypes, and no storage yet."""
    with torch.device("meta"):
        model = Decoder(
            sizes,
            fp8=precision == "fp8",
            fp8_head=config.has_fp8_head(precision, sizes.vocab_size * sizes.hidden_size),
            fused=config.model.fused,
            activation_checkpointing=config.model.activation_checkpointing,
            checkpoint_span=config.model.checkpoint_span,
        ).to(_DTYPES[config.model.dtype])
    for weight in model.weights():
        if config.model.dtype == "8bit" and weight.role.is_matrix:
            weight.use_8_bits()
        elif weight.role is Role.ROUTER:
            weight.param.data = weight.param.data.float()
    return model


def _strategy(config: Config, world: World, model: Decoder, precision: str) -> Parallel:
    if config.parallel.strategy == "ddp":
        return (DataParallel if world.launched else Parallel)(world, model, config.reuses_weights(precision))
    optim = config.optim
    return FullySharded(world, model, fp8=precision == "fp8", proj_type=optim.cut_by)


def build_optimizer(config: Config, model: Decoder) -> GaLoreAdamW:
    options = config.optim.options(model.config.hidden_size)
    if model.config.moe_intermediate_size is not None:
        if config.optim.method == "galore" and config.optim.gradient == "momentum":
            raise ValueError("optim.gradient=momentum does not take a model with experts; use projected")
        options["expert_rank"] = config.optim.expert_rank_for(
            model.config.hidden_size, model.config.moe_intermediate_size
        )
    options["allow_tf32"] &= config.precision != "fp32"
    own = {name: options.pop(name) for name in ("rank", "scale")}
    lean = options.pop("lean")  # not for routers, nor for AdamW's matrices, which have no rank either
    if own["rank"] is None and config.model.dtype == "8bit":
        own |= {
            "rank": "full",
            "rule": "adam",
            "into_momentum": False,
        }  # AdamW too, by way of the step that can write codes.
    groups: list[dict[str, Any]] = [
        {"params": [], **own},
        {"params": [], "lean": lean},
        {"params": [], "weight_decay": 0.0},
        # At the embedding's rate, a router's first steps would send every token to the same few experts.
        {"params": [], "scale": config.optim.router_scale},
        {"params": [], "lean": lean, "scale": config.optim.head_scale},
    ]
    for weight in model.weights():
        # Decay would pull a norm's weight towards zero, and not towards the one that it starts from.
        is_spared = weight.role is Role.OTHER and options["weight_decay"] > 0
        place = 0 if weight.role.is_matrix else 3 if weight.role is Role.ROUTER else 1 + is_spared
        if weight.param is model.lm_head.weight and config.optim.head_scale != 1:
            place = 4
        groups[place]["params"].append(weight.param)
    optimizer = GaLoreAdamW([group for group in groups if group["params"]], seed=config.seed, **options)
    if config.optim.projected:
        optimizer.project_in_backward()
    return optimizer


def model_config(config: Config, vocab_size: int, resumed: RunRecord | None = None) -> Architecture:
    """The model's sizes, for a tokenizer of `vocab_size` entries."""
    if config.model.pretrained is not None:
        sizes, source = _pretrained_sizes(config, resumed), "that of model.pretrained"
    else:
        values = {field.name: getattr(config.model, field.name) for field in dataclasses.fields(Architecture)}
        values["vocab_size"] = values["vocab_size"] or round_up(vocab_size, _VOCAB_MULTIPLE)
        values["max_position_embeddings"] = max(values["max_position_embeddings"], config.train.seq_len)
        sizes, source = Architecture(**values), "model.vocab_size"
    if vocab_size > sizes.vocab_size:
        raise ValueError(
            f"data.tokenizer has {vocab_size} entries, more than the model's vocabulary: "
            f"{source} is {sizes.vocab_size}"
        )
    return sizes


def _pretrained_sizes(config: Config, resumed: RunRecord | None) -> Architecture:
    """The checkpoint's, with the keys that the user gave. A preset's do not count."""
    model, keys = config.model, config.given().keys
    names = [field.name for field in dataclasses.fields(Architecture) if f"model.{field.name}" in keys]
    sizes = open_once(model.pretrained).config
    if resumed and resumed.config.model.pretrained == model.pretrained:  # 0.1 recorded keys that it ignored.
        sizes = resumed.model
        names = [name for name in names if getattr(model, name) != getattr(resumed.config.model, name)]
    elif model.vocab_size is None and {"vocab_size", "hidden_size", "initializer_range"} <= set(names):
        names = []  # A copy of every setting, such as 0.1's config.yaml, has a preset's in these places.
    for name in names:
        if name not in _SHAPELESS and getattr(model, name) not in (None, getattr(sizes, name)):
            raise ValueError(
                f"model.{name}={getattr(model, name)} does not fit the weights of {model.pretrained}, "
                f"which have {getattr(sizes, name)}; leave that key out"
            )
    return dataclasses.replace(sizes, **{name: getattr(model, name) for name in names if name in _SHAPELESS})


def learning_rate(config: Config, step: int) -> float:
    """The rate of step number `step`, from 1."""
    optim = config.optim
    shape = {"warmup": optim.warmup, "final": optim.final_lr_ratio, "decay": optim.decay}
    return optim.lr * lr_factor(optim.schedule, step, config.train.steps, **shape)


def describe(run: Run) -> None:
    """Log what is about to train, and which path each family of ops takes."""
    config, device = run.config, run.world.device
    parameters = sum(weight.shape.numel() for weight in run.model.weights())
    optim, sizes = config.optim, run.model_config
    rank = optim.rank_for(sizes.hidden_size)
    rank = min(rank, sizes.hidden_size) if isinstance(rank, int) else rank
    method = "AdamW" if rank is None else f"the {optim.rule} rule at rank {rank}"
    if isinstance(rank, int) and sizes.num_experts:
        stacks = (bucket for bucket in run.optimizer.matrix_buckets if isinstance(bucket, ExpertBucket))
        method += f" ({max(bucket.projection.rank for bucket in stacks)} for each expert)"
    method += f" with {optim.gradient} gradients" if isinstance(rank, int) else ""
    logger.info("model: %s parameters, %s, %s", f"{parameters:,}", run.precision, method)
    held = run.optimizer.footprint()
    state = held["moments"] + held["bases"]
    adamw = 2 * sum(param.nbytes for param in run.model.parameters())
    logger.info("optimizer state: %s, %.2f of AdamW's %s", _size(state), state / adamw, _size(adamw))
    if config.drowns_small_updates:
        logger.warning(
            "8-bit weights round %s afresh at each step, which costs a long fine-tune loss; "
            "use model.dtype=bf16, or a low rank with optim.residual=false",
            "the residual" if isinstance(rank, int) else "a full-rank update",
        )
    if sizes.num_experts and optim.expert_rank and not isinstance(rank, int):
        logger.warning("optim.expert_rank has no effect at full rank or under AdamW; it needs optim=galore")
    if sizes.num_experts_per_tok == 1 and sizes.norm_topk_prob:
        logger.warning(
            "with one expert for each token, its normalised weight is always 1, and only the balancing loss "
            "trains the router; use model.norm_topk_prob=false"
        )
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
    dtype = _DTYPES["fp32" if run.precision == "fp32" else "bf16"]
    slides = any(window and window < config.train.seq_len for window in sizes.windows)
    paths["attention"] = attention_path(device, dtype, sizes.head_size, config.data.mask_documents or slides)
    taken = ", ".join(f"{family}={path}" for family, path in paths.items())
    logger.info("paths on %d × %s: %s", run.world.size, device_name(device), taken)


def _size(size: int) -> str:
    return tqdm.format_sizeof(size, "B")
