"""Every setting of a run, as frozen dataclasses. docs/configuration.md explains the keys.

Nothing here imports torch, so a mistake is reported at once.
"""

import dataclasses
import difflib
import json
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config

from galore_fp8.optim.options import Options, check_options
from galore_fp8.training.default_rates import default_rates

Auto = Literal["auto"]
Names = Annotated[tuple[str, ...], Field(min_length=1)]
Size = Annotated[int, Field(ge=1)]
Count = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
ProperFraction = Annotated[float, Field(ge=0, lt=1)]
# Several times those of the largest published models. A slip of the keyboard must not fill the memory.
Depth = Annotated[int, Field(ge=1, le=2**10)]
Width = Annotated[int, Field(ge=1, le=2**16)]
Length = Annotated[int, Field(ge=1, le=2**22)]

_FP8_HEAD_WEIGHTS = 2**22  # from which on a head's GEMMs take longer than its launches


@dataclass(frozen=True)
class ModelConfig:
    pretrained: str | None = None
    model_type: str = "llama"
    vocab_size: Length | None = None
    hidden_size: Width = 128
    intermediate_size: Length = 384
    num_hidden_layers: Depth = 2
    num_attention_heads: Depth = 4
    num_key_value_heads: Depth | None = None
    head_dim: Width | None = None
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 10000.0
    rope_scaling: dict[str, Any] | None = None
    max_position_embeddings: Size = 2048
    tie_word_embeddings: bool = False
    initializer_range: Positive = 0.02
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Length | None = None
    layer_types: Names | None = None
    num_experts: Annotated[int, Field(ge=1, le=2**12)] | None = None
    num_experts_per_tok: Annotated[int, Field(ge=1, le=2**6)] | None = None
    moe_intermediate_size: Width | None = None
    norm_topk_prob: bool = False
    router_aux_loss_coef: NonNegative = 0.001
    dtype: Literal["fp32", "bf16", "8bit"] = "fp32"
    fused: bool = True
    fp8_head: bool | Auto = "auto"
    activation_checkpointing: bool = False
    checkpoint_span: Size = 1

    def __post_init__(self) -> None:
        heads, groups = self.num_attention_heads, self.num_key_value_heads
        if self.head_dim is None and self.hidden_size % heads:
            raise ValueError(
                f"model.num_attention_heads={heads} does not divide model.hidden_size={self.hidden_size}"
            )
        if groups is not None and heads % groups:
            raise ValueError(
                f"model.num_key_value_heads={groups} does not divide model.num_attention_heads={heads}"
            )


@dataclass(frozen=True)
class MixSource:
    """One entry of `data.mix`. A key that is None takes the value of the `data` key of its name."""

    path: str | Names
    weight: Positive = 1.0
    validation_path: str | Names | None = None
    text_column: str | None = None
    name: str | None = None
    revision: str | None = None
    streaming: bool | None = None


@dataclass(frozen=True)
class DataConfig:
    path: str | Names | None = None
    mix: Annotated[tuple[MixSource, ...], Field(min_length=1)] | None = None
    train_on: Literal["assistant", "all"] = "assistant"
    chat_template: str | None = None
    text_column: str | None = None
    columns: Names | None = None
    encoding: str | None = None
    strict: bool = True
    special_tokens: Literal["tokens", "text"] = "tokens"
    tokenizer: str | None = None
    sample_by: Literal["document", "paragraph", "line"] = "document"
    validation_path: str | Names | None = None
    validation_fraction: ProperFraction | None = None
    name: str | None = None
    revision: str | None = None
    streaming: bool = False
    cache_dir: str | None = None
    mask_documents: bool = False

    def __post_init__(self) -> None:
        for name in ("path", "validation_path"):
            if self.mix and getattr(self, name) is not None:
                raise ValueError(f"each source of data.mix has its own {name}; set data.{name}=null")

    def sources(self) -> list["DataConfig"]:
        """The settings of each source of the mix, or else these."""
        own = (dataclasses.asdict(source) | {"weight": None} for source in self.mix or ())
        given = [{key: value for key, value in keys.items() if value is not None} for keys in own]
        return [dataclasses.replace(self, mix=None, **keys) for keys in given] or [self]


@dataclass(frozen=True)
class OptimConfig(Options):
    """The optimizer's own options, some with other defaults, and what the recipe adds to them."""

    method: Literal["galore", "adamw"] = "galore"
    gradient: Literal["projected", "full", "momentum"] = "projected"
    schedule: Literal["cosine", "constant", "wsd"] = "cosine"
    warmup: Fraction = 0.1
    decay: Fraction = 0.2
    final_lr_ratio: Fraction = 0.1
    width_exponent: NonNegative = 0.0
    lr: float = 0.01
    scale: float = 0.25
    head_scale: Positive = 1.0
    eps: float = 1e-8
    allow_tf32: bool = True
    rank: Size | Literal["auto", "full"] = "auto"
    rank_floor: Count = 0
    cohorts: Size = 8
    residual_share: float | Auto = "auto"  # type: ignore[assignment]

    def __post_init__(self) -> None:
        check_options(self.options(hidden_size=1), projected=self.projected, prefix="optim.")

    @property
    def projected(self) -> bool:
        """Whether backward adds to the optimizer's own buffers: below full rank, only low-rank gradients."""
        return self.method == "galore" and (self.gradient == "projected" or self.rank == "full")

    @property
    def orthogonalises(self) -> bool:
        from galore_fp8.optim.rules import RULES  # Only now, since they load torch.

        return self.method == "galore" and bool(RULES[self.rule].runs)

    @property
    def cut_by(self) -> str | None:
        """The `proj_type` that FSDP's cuts must suit, if any."""
        return None if self.method == "adamw" else "std" if self.rank == "full" else self.proj_type

    @property
    def router_scale(self) -> float:
        """The `scale` at which AdamW moves each entry about as far as the matrices' rule does."""
        return self.scale * (1 if self.method == "adamw" or self.rule == "adam" else self.orthogonal_rms)

    def rank_for(self, hidden_size: int) -> int | str | None:
        """`rank` as the optimizer takes it; None for AdamW."""
        if self.method == "adamw":
            return None
        return self._automatic_rank(hidden_size) if self.rank == "auto" else self.rank

    def _automatic_rank(self, width: int) -> int:
        return max(1, width // 4, min(self.rank_floor, width // 2))

    def expert_rank_for(self, hidden_size: int, inner_size: int) -> int | None:
        """`expert_rank` as the optimizer takes it, for experts of that inner width."""
        rank = self.rank_for(hidden_size)
        return (
            (self.expert_rank or min(rank, self._automatic_rank(inner_size)))
            if isinstance(rank, int)
            else None
        )

    def options(self, hidden_size: int) -> dict[str, Any]:
        """Those of the matrices' group, with nothing left `auto`."""
        share = (0.25 if self.projected else 1.0) if self.residual_share == "auto" else self.residual_share
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(Options)}
        values["into_momentum"] = self.gradient == "momentum"
        return values | {"rank": self.rank_for(hidden_size), "residual_share": share}


@dataclass(frozen=True)
class TrainConfig:
    steps: Size = 300
    epochs: Positive | None = None
    seq_len: Length = 128
    micro_batch_size: Length = 8
    grad_accum: Length | None = None
    batch_size: Length | None = None
    clip: NonNegative | None = 1.0
    log_every: Size = 10
    eval_every: Count = 100
    eval_sequences: Count = 128
    sample_prompts: tuple[str, ...] | None = None
    cuda_graph: bool | Auto = "auto"
    reuse_weights: bool = True
    memory_limit_gib: Positive | None = None
    preflight: bool = True
    diagnostics: bool = False

    def micro_batches(self, world_size: int) -> int:
        """How many micro-batches each rank runs in a step."""
        if self.grad_accum is not None or self.batch_size is None:
            return self.grad_accum or 1
        if self.batch_size % (self.micro_batch_size * world_size):
            raise ValueError(
                f"train.batch_size={self.batch_size} is not a multiple of "
                f"train.micro_batch_size={self.micro_batch_size} times {world_size} rank(s)"
            )
        return self.batch_size // (self.micro_batch_size * world_size)

    def sequences(self, world_size: int) -> int:
        """The global batch: a step's sequences over all ranks and micro-batches."""
        return self.micro_batch_size * self.micro_batches(world_size) * world_size


@dataclass(frozen=True)
class GuardConfig:
    max_non_finite: Size = 5
    spike_factor: Positive | None = None

    def __post_init__(self) -> None:
        if self.spike_factor is not None and self.spike_factor <= 1:
            raise ValueError(f"guard.spike_factor must be above 1, or null, not {self.spike_factor}")


@dataclass(frozen=True)
class CheckpointConfig:
    enabled: bool = True
    every: Count = 1000
    keep: Size = 2


@dataclass(frozen=True)
class ParallelConfig:
    strategy: Literal["ddp", "fsdp"] = "ddp"
    timeout_minutes: Positive = 30.0


@dataclass(frozen=True)
class LoggerConfig:
    backend: Literal["wandb", "none"] = "wandb"
    project: str = "galore-fp8"
    entity: str | None = None
    group: str | None = None
    name: str | None = None


@dataclass(frozen=True)
class Command:
    """What the user gave, on the command line or in files of their own, apart from `run_dir`.

    Attributes:
        presets: The shipped choice of each group that they chose from. None for a config built in Python.
        keys: The values that they set, by dotted key.
    """

    presets: dict[str, str | None] | None
    keys: dict[str, Any]

    def check(self) -> None:
        if "train.steps" in self.keys and self.keys.get("train.epochs") is not None:
            raise ValueError("train.steps and train.epochs both set the run's length; give one of them")


@with_config(ConfigDict(strict=True, extra="forbid", allow_inf_nan=False))
@dataclass(frozen=True)
class Config:
    run_dir: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    precision: Literal["fp8", "bf16", "fp32"] = "fp8"
    deterministic: bool = False
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    optim: OptimConfig = OptimConfig()
    train: TrainConfig = TrainConfig()
    guard: GuardConfig = GuardConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    parallel: ParallelConfig = ParallelConfig()
    logger: LoggerConfig = LoggerConfig()
    # No setting: the `Command` behind this config, and the flat values that it came to.
    _origin: Any = dataclasses.field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.run_dir == "":  # An unset shell variable must not make a run of the current folder.
            raise ValueError("run_dir is empty; give a folder, or null for a name under runs/")
        if self.precision == "fp32" and self.model.dtype != "fp32":
            raise ValueError("precision=fp32 needs model.dtype=fp32")
        if self.optim.gradient == "momentum" and self.parallel.strategy == "fsdp":
            raise ValueError("optim.gradient=momentum needs parallel=ddp; FSDP divides the gradients already")

    @property
    def uses_pretrained_tokenizer(self) -> bool:
        return self.model.pretrained is not None and self.data.tokenizer in (None, self.model.pretrained)

    @property
    def drowns_small_updates(self) -> bool:
        """Whether a fine-tune rounds its 8-bit weights afresh at each step: no drift covers its updates."""
        optim, is_coded = self.optim, self.model.dtype == "8bit" and self.model.pretrained is not None
        return is_coded and (optim.residual or not isinstance(optim.rank_for(self.model.hidden_size), int))

    def reuses_weights(self, precision: str) -> bool:
        """Not where the copies would undo a saving: that of sharding, or of 8 bits if they are in 16."""
        is_widened = self.model.dtype == "8bit" and precision != "fp8"
        return self.train.reuse_weights and self.parallel.strategy != "fsdp" and not is_widened

    def has_fp8_head(self, precision: str, head_weights: int) -> bool:
        """`auto` spares a run under a memory limit, and a pretrained head, whose loss in FP8 is unknown."""
        wanted = self.model.fp8_head
        if wanted == "auto":
            is_spared = self.model.pretrained is not None or self.train.memory_limit_gib is not None
            wanted = head_weights >= _FP8_HEAD_WEIGHTS and not is_spared
        return wanted and precision == "fp8" and self.model.fused

    @classmethod
    def from_dict(cls, values: Any, command: Command | None = None) -> "Config":
        """Check nested plain values. Absent keys take their defaults, and the others count as given."""
        try:
            # Only in JSON does a strict check take a dict for a dataclass, and a list for a tuple.
            config = _VALIDATOR.validate_json(json.dumps(values, default=str))
        except ValidationError as error:
            raise ValueError(_explain(error)) from None
        named = flatten(values).keys() - {"run_dir"}
        keys = {key: value for key, value in config.flat().items() if key in named}
        return choose_defaults(config.given_by(command or Command(None, keys)))

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if name != "_origin"}

    def flat(self) -> dict[str, Any]:
        """The values by dotted key, as JSON would give them."""
        return flatten(json.loads(json.dumps(self.to_dict(), default=str)))

    def given(self) -> Command:
        """What the user gave. That includes whatever the constructor or `dataclasses.replace` changed."""
        command, values = self._origin or (Command(None, {}), Config().flat())
        changed = {key: value for key, value in self.flat().items() if value != values[key]}
        changed.pop("run_dir", None)
        return Command(command.presets, command.keys | changed)

    def given_by(self, command: Command) -> "Config":
        return dataclasses.replace(self, _origin=(command, self.flat()))


def choose_defaults(config: Config) -> Config:
    """Settle the rates that the user did not give."""
    command = config.given()
    rates = default_rates(config.optim, config.model, command.keys)
    optim = dataclasses.replace(config.optim, **rates, width_exponent=0.0)  # It is applied once.
    return dataclasses.replace(config, optim=optim).given_by(command)


def _key_types(section: type, prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, hint in typing.get_type_hints(section).items():
        nested = dataclasses.is_dataclass(hint)
        found |= _key_types(hint, f"{prefix}{name}.") if nested else {prefix + name: hint}
    found.pop("_origin", None)
    return found


_VALIDATOR = TypeAdapter(Config)
_WORDING = {
    "bool_type": "true or false", "int_type": "a whole number", "float_type": "a number",
    "string_type": "text", "tuple_type": "a list", "too_short": "a longer list", "too_long": "a shorter list",
    "dict_type": "a group of keys", "dataclass_type": "a group of keys",
}  # fmt: skip
KEY_TYPES = _key_types(Config)  # The type of each dotted key.


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} as {"a.b": 1}. The value of a key of the config stays whole."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        nested = isinstance(value, Mapping) and prefix + name not in KEY_TYPES
        flat |= flatten(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """{"a.b": 1} as {"a": {"b": 1}}."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return nested


def unknown_key(key: str, known: Iterable[str] = KEY_TYPES) -> str:
    nearest = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known)
    return f"unknown key {key}" + (f"; did you mean {nearest[0]}?" if nearest else "")


def _explain(error: ValidationError) -> str:
    """The first mistake, in one line. pydantic reports it once for each type that the key may have."""
    first = error.errors()[0]
    if first["type"] == "value_error":  # from a __post_init__
        return str(first["ctx"]["error"])
    place = first["loc"][: 1 if first["loc"][:1] in [(key,) for key in KEY_TYPES] else 2]
    if place == ("data", "mix"):
        place = first["loc"][:4]
    key = ".".join(map(str, place)) or "a config"
    if first["type"] == "unexpected_keyword_argument":
        return unknown_key(key)
    if first["type"] == "missing":
        return f"{key} is missing" if len(place) == 4 else f"{key} has too few values"
    wanted = dict.fromkeys(
        _WORDING.get(mistake["type"]) or mistake["msg"].removeprefix("Input should be ").replace("'", "")
        for mistake in error.errors()
        if mistake["loc"][: len(place)] == place
    )
    return f"{key} must be {' or '.join(wanted)}, not {first['input']!r}"
