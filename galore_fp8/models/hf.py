"""Read and write transformers' folders: `config.json`, the tokenizer, and weights in safetensors files."""

import contextlib
import copy
import dataclasses
import functools
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from galore_fp8.kernels.fp8.quantized import E4M3, SQUARE_BLOCK, Quantized, dequantize
from galore_fp8.kernels.language import ceil_div
from galore_fp8.models.config import FULL, OPTIONS, SLIDING, Architecture
from galore_fp8.models.families import FAMILIES, family_of
from galore_fp8.ops.weight import Weight

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
SHARD_BYTES = 5 * 10**9
# Ends the name of an FP8 weight's scales. Despite that name, they are what its values are multiplied by.
SCALE_SUFFIX = "_scale_inv"

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt"]
_TOKENIZER_FILES = (
    TOKENIZER_CONFIG_FILE, "tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt",
    "special_tokens_map.json", "added_tokens.json",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Pretrained:
    name: str
    folder: Path  # holds the config and the tokenizer; a Hub model's weights are fetched on first use
    config: Architecture

    def load_into(self, model: nn.Module) -> None:
        """Fill the parameters, or this rank's shards of them, with one stored tensor in memory at a time."""
        files = self._weight_files
        aliases: dict[nn.Parameter, list[str]] = {}
        for name, param in model.named_parameters(remove_duplicate=False):
            aliases.setdefault(param, []).append(name)
        known = {name for names in aliases.values() for name in names}
        pieces = {names[0]: expert_pieces(names[0], Weight.of(p).shape) for p, names in aliases.items()}
        known |= {piece for each in pieces.values() for piece in each}
        known |= {name + SCALE_SUFFIX for name in known}
        # Early conversions stored RoPE's frequencies, which follow from the config.
        if extra := sorted(name for name in files.keys() - known if not name.endswith(".inv_freq")):
            raise ValueError(f"{self.name} holds {extra[0]}, which its config gives no place")
        for param, names in aliases.items():
            stored = [name for name in names if name in files]
            if not stored and pieces[names[0]]:
                Weight.of(param).fill(self._stacked(pieces[names[0]], Weight.of(param).shape))
                continue
            if not stored:
                raise ValueError(f"{self.name} lacks the weight {names[0]}")
            weight, value = Weight.of(param), self._values(stored[0])
            if value.shape != weight.shape:
                shapes = f"{list(value.shape)}, but its config gives {list(weight.shape)}"
                raise ValueError(f"{self.name}: {stored[0]} is {shapes}")
            if not all(torch.equal(value, self._values(name)) for name in stored[1:]):
                raise ValueError(f"{self.name} sets tie_word_embeddings, but {' and '.join(stored)} differ")
            weight.fill(value)

    def _stacked(self, names: list[str], shape: torch.Size) -> Tensor:
        each, values = [shape[0] * shape[1] // len(names), shape[2]], []
        for name in names:
            if name not in self._weight_files:
                raise ValueError(f"{self.name} lacks the weight {name}")
            values.append(self._values(name))
            if list(values[-1].shape) != each:
                raise ValueError(
                    f"{self.name}: {name} is {list(values[-1].shape)}, but its config gives {each}"
                )
        return torch.cat(values).view(shape)

    @functools.cached_property
    def matrix_rms(self) -> float:
        """The median over the middle layer's matrices; NaN if the files have none."""
        layer = f".layers.{self.config.num_hidden_layers // 2}."
        names = [name for name in self._weight_files if layer in name and name.endswith(".weight")]
        values = (self._values(name) for name in names)
        sizes = [value.float().square().mean().sqrt() for value in values if value.dim() == 2]
        return torch.tensor(sizes).median().item()

    def _values(self, name: str) -> Tensor:
        """A weight as it is stored, or in fp32 if that is in FP8."""
        files, scale_name = self._weight_files, name + SCALE_SUFFIX
        value = _read_tensor(files[name], name)
        if value.itemsize > 1 and scale_name not in files:
            return value
        if value.dtype != E4M3 or value.dim() != 2 or scale_name not in files:
            raise ValueError(
                f"{self.name}: {name} is {value.dtype} {'with' if scale_name in files else 'without'} "
                f"{scale_name}; a quantized weight must be an E4M3 matrix with it"
            )
        scale = _read_tensor(files[scale_name], scale_name)
        blocks = [ceil_div(size, block) for size, block in zip(value.shape, SQUARE_BLOCK, strict=True)]
        if list(scale.shape) != blocks or not scale.is_floating_point():
            found = f"{scale.dtype} {list(scale.shape)}"
            raise ValueError(f"{self.name}: {scale_name} is {found}, but its weight needs floats {blocks}")
        return dequantize(Quantized(value, scale.float(), SQUARE_BLOCK))

    @functools.cached_property
    def _weight_files(self) -> dict[str, Path]:
        """The file that holds each tensor."""
        folder = _fetch(self.name, ["model*.safetensors", INDEX_FILE])
        if (folder / WEIGHTS_FILE).exists():
            paths = [folder / WEIGHTS_FILE]
        elif (folder / INDEX_FILE).exists():
            shards = _read_json(folder / INDEX_FILE).get("weight_map", {}).values()
            paths = [folder / shard for shard in sorted(set(shards))]
        else:
            raise ValueError(
                f"{self.name} has no {WEIGHTS_FILE}; pickled weights are not read, so save it again with "
                "transformers' save_pretrained"
            )
        files: dict[str, Path] = {}
        for path in paths:
            with _failing_as(f"{path} is missing, truncated or damaged"), safe_open(path, "pt") as file:
                files |= dict.fromkeys(file.keys(), path)
        return files


def expert_pieces(name: str, shape: torch.Size) -> list[str]:
    """The matrices that a folder holds in place of a stack of experts, from the top down; else none."""
    if len(shape) != 3:
        return []
    home, _, stack = name.rpartition(".")
    parts = stack.removesuffix("_proj").split("_")
    return [f"{home}.{expert}.{part}_proj.weight" for expert in range(shape[0]) for part in parts]


def open_pretrained(name: str | os.PathLike[str]) -> Pretrained:
    """A checkpoint, by its folder or its name on the Hub."""
    folder = _fetch(os.fspath(name), _SMALL_FILES)
    if (folder / "run.json").exists() and not (folder / CONFIG_FILE).exists():
        raise ValueError(f"{name} is a run's folder; make a model of it with `galore-fp8 export` first")
    return Pretrained(os.fspath(name), folder, read_model_config(folder))


def read_model_config(folder: Path) -> Architecture:
    """transformers checks `config.json`, fills in the family's defaults, and knows each spelling of RoPE."""
    from transformers import AutoConfig

    stored = _read_json(folder / CONFIG_FILE)
    with _failing_as(f"cannot load {folder / CONFIG_FILE}"):
        if stored.get("model_type") not in FAMILIES:
            found = (stored.get("architectures") or [stored.get("model_type")])[0]
            raise ValueError(
                f"the architecture {found} is not supported, only {', '.join(FAMILIES)}; "
                "train it in transformers' Trainer with the library (docs/library.md)"
            )
        return _from_transformers(AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict())


def write_model_config(config: Architecture, folder: Path, **extra: Any) -> None:
    from transformers import AutoConfig

    values = to_transformers(config) | extra
    with _failing_as("transformers does not take this model"):
        AutoConfig.for_model(**copy.deepcopy(values))
    _write_json(folder / CONFIG_FILE, values)


def _from_transformers(values: dict[str, Any]) -> Architecture:
    family, rope = family_of(values["model_type"]), dict(values["rope_parameters"])
    values = values | {"partial_rotary_factor": rope.pop("partial_rotary_factor", 1)}
    values.setdefault("num_experts", values.get("num_local_experts"))  # its name in memory
    _check_quantization(values.get("quantization_config"))
    for key, required in {**family.fixed, "partial_rotary_factor": 1}.items():
        if values.get(key, required) != required:
            raise ValueError(f"{key}={values[key]!r} is not supported")
    fields: Any = {field.name: values.get(field.name) for field in dataclasses.fields(Architecture)}
    fields |= {name: absent for name, absent in OPTIONS.items() if name not in family.options}
    if SLIDING not in (fields["layer_types"] or [SLIDING]):
        fields |= {"sliding_window": None, "layer_types": None}
    fields["rope_theta"] = float(rope.pop("rope_theta"))
    return Architecture(**fields | {"rope_scaling": None if rope["rope_type"] == "default" else rope})


def _check_quantization(settings: dict[str, Any] | None) -> None:
    if settings is None:
        return
    method, block = settings.get("quant_method"), settings.get("weight_block_size", SQUARE_BLOCK)
    if method != "fp8" or tuple(block or ()) != SQUARE_BLOCK:
        raise ValueError(
            f"quantization_config={settings!r} is not supported, only quant_method fp8 in 128×128 blocks"
        )


def to_transformers(config: Architecture) -> dict[str, Any]:
    """RoPE keeps its older spelling: transformers 4 passes over the `rope_parameters` that 5 would write."""
    family, values = FAMILIES[config.model_type], json.loads(json.dumps(dataclasses.asdict(config)))
    fields = {name: value for name, value in values.items() if value is not None and name not in OPTIONS}
    fields |= {name: values[name] for name in family.options}  # Mistral takes a missing window for 4,096.
    if "layer_types" in family.options and config.sliding_window is not None:
        fields |= {"use_sliding_window": True, "max_window_layers": config.windows.count(None)}
        fields["layer_types"] = [SLIDING if window else FULL for window in config.windows]
    return {"architectures": [family.architecture], **family.fixed, **fields}


def write_weights(folder: Path, sizes: dict[str, int], read: Callable[[str], dict[str, Tensor]]) -> None:
    """`sizes` has each weight's bytes, and `read` gives its tensors. One shard is in memory at a time."""
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=SHARD_BYTES
    )
    weight_map: dict[str, str] = {}
    for file, names in split.filename_to_tensors.items():
        shard = {key: tensor.contiguous() for name in names for key, tensor in read(name).items()}
        try:
            save_file(shard, folder / file, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write the weights: {error}") from error
        shutil.copymode(folder / CONFIG_FILE, folder / file)  # safetensors lets only the owner read
        weight_map |= dict.fromkeys(shard, file)
        shard.clear()
    if split.is_sharded:
        _write_json(folder / INDEX_FILE, {"metadata": split.metadata, "weight_map": weight_map})


def open_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    for file in folder.glob("*.json"):  # transformers would not say which one is damaged.
        _read_json(file)
    with _failing_as(f"cannot load {folder / 'tokenizer.json'}"):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def open_in_transformers(name: str, device: torch.device) -> tuple[Any, Any]:
    """transformers' own model, of any architecture, and its tokenizer."""
    from transformers import AutoModelForCausalLM

    folder = _fetch(name, [*_SMALL_FILES, "model*.safetensors"])
    _read_json(folder / CONFIG_FILE)
    if not any((folder / file).exists() for file in _TOKENIZER_FILES):
        raise ValueError(f"{name} holds no tokenizer")
    tokenizer, dtype = open_tokenizer(folder), torch.float32 if device.type == "cpu" else "auto"
    with _failing_as(f"cannot load {name}"):
        model: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )
        return model.to(device), tokenizer


def stop_tokens(tokenizer: Any) -> list[int]:
    """Its end of text, and those of the `generation_config.json` in the folder that it came from."""
    file = Path(tokenizer.name_or_path, GENERATION_FILE)
    listed = _read_json(file).get("eos_token_id") if file.exists() else None
    return sorted({tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None})


def copy_original_files(tokenizer: Any, folder: Path) -> None:
    """Copy the files that `tokenizer` was loaded from: saved anew, they would load in fewer places.

    Its model's config is one of them, since that can overrule the class which the tokenizer's own names.
    """
    from huggingface_hub import try_to_load_from_cache

    source = tokenizer.name_or_path
    for name in {CONFIG_FILE, *_TOKENIZER_FILES, *tokenizer.vocab_files_names.values()}:
        file = str(Path(source, name)) if Path(source).is_dir() else try_to_load_from_cache(source, name)
        if isinstance(file, str) and Path(file).exists():
            shutil.copyfile(file, folder / name)
    stored = _read_json(folder / TOKENIZER_CONFIG_FILE)
    settings = dict(stored)
    if not stored.get("tokenizer_class"):  # GPT-2's and T5's follow from their own model's config.json.
        settings["tokenizer_class"] = type(tokenizer).__name__
    if stored.get("chat_template") and isinstance(tokenizer.chat_template, str):  # It may have been replaced.
        settings["chat_template"] = tokenizer.chat_template
    if settings != stored:
        _write_json(folder / TOKENIZER_CONFIG_FILE, settings)


def copy_tokenizer(source: Path, folder: Path) -> None:
    """Whatever only transformers 5 understands is put in the words that 4 shares with it."""
    shutil.copytree(source, folder)
    stored = _read_json(folder / TOKENIZER_CONFIG_FILE)
    settings = dict(stored)
    # 5 has saved all its rules in tokenizer.json, and 4's class of the same name would apply others.
    if stored.get("backend") == "tokenizers" or stored.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(stored.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings.get("tokenizer_class") == "PreTrainedTokenizerFast":
        # 4 would add token_type_ids, which `generate` refuses.
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if settings != stored:
        _write_json(folder / TOKENIZER_CONFIG_FILE, settings)


def _fetch(name: str, patterns: list[str]) -> Path:
    """`name` if it is a folder, else the Hub's copy of those of its files that match."""
    local = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if local.is_dir():
        return local
    from huggingface_hub import snapshot_download

    with _failing_as(f"{name} is neither a folder nor a Hub model that loads"):
        return Path(snapshot_download(name, allow_patterns=patterns))


@contextlib.contextmanager
def _failing_as(message: str) -> Iterator[None]:
    """Hugging Face's libraries raise classes of their own, those of others, and bare Exceptions."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{message}: {' '.join(str(error).split())}") from error


def _read_json(file: Path) -> dict[str, Any]:
    with _failing_as(f"cannot read {file}"):
        return dict(json.loads(file.read_bytes()))


def _write_json(file: Path, values: dict[str, Any]) -> None:
    file.write_text(json.dumps(values, indent=2) + "\n")


def _read_tensor(path: Path, name: str) -> Tensor:
    # A mapping of its own for each tensor, so that the pages already copied do not stay resident.
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)
