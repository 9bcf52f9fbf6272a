"""Llama checkpoints in transformers' layout: `config.json`, and weights in one or more safetensors files."""

import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from galore_fp8.models.config import ROPE_SCALING_KEYS, LlamaConfig

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

# Settings that transformers' Llama has and ours lacks, each with the one value at which the two agree.
_FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "quantization_config": None}


@dataclasses.dataclass(frozen=True)
class Pretrained:
    name: str
    folder: Path  # holds the config and the tokenizer; a Hub model's weights are fetched on first use
    config: LlamaConfig

    @torch.no_grad()
    def load_into(self, model: nn.Module) -> None:
        """Fill the parameters, with one stored tensor in memory at a time.

        Those on the meta device or already sharded are passed over: FSDP builds a model a layer at a time.
        """
        files = self._weight_files
        aliases: dict[nn.Parameter, list[str]] = {}
        for name, param in model.named_parameters(remove_duplicate=False):
            aliases.setdefault(param, []).append(name)
        known = {name for names in aliases.values() for name in names}
        # Early conversions stored RoPE's frequencies, which follow from the config.
        if extra := sorted(name for name in files.keys() - known if not name.endswith(".inv_freq")):
            raise ValueError(f"{self.name} holds {extra[0]}, which its config gives no place in a Llama")
        for param, names in aliases.items():
            stored = [name for name in names if name in files]
            if not stored:
                raise ValueError(f"{self.name} lacks the weight {names[0]}")
            if param.is_meta or type(param) is not nn.Parameter:
                continue
            value = _read_tensor(files[stored[0]], stored[0])
            if value.shape != param.shape:
                shapes = f"{list(value.shape)}, but its config gives {list(param.shape)}"
                raise ValueError(f"{self.name}: {stored[0]} is {shapes}")
            if not all(torch.equal(value, _read_tensor(files[name], name)) for name in stored[1:]):
                raise ValueError(f"{self.name} sets tie_word_embeddings, but {' and '.join(stored)} differ")
            param.copy_(value)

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
            try:
                with safe_open(path, "pt") as file:
                    files |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError) as error:
                raise ValueError(f"{path} is missing, truncated or damaged: {error}") from error
        return files


def open_pretrained(name: str | os.PathLike[str]) -> Pretrained:
    """A Llama checkpoint, by its folder or its name on the Hub."""
    folder = _fetch(os.fspath(name), ["*.json", "*.jinja", "tokenizer.model", "merges.txt"])
    if (folder / "run.json").exists() and not (folder / CONFIG_FILE).exists():
        raise ValueError(f"{name} is a run's folder; make a model of it with `galore-fp8 export` first")
    try:
        config = _llama_config(_read_json(folder / CONFIG_FILE))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name}: {error}") from error
    return Pretrained(os.fspath(name), folder, config)


def write_model_config(config: LlamaConfig, folder: Path, **extra: Any) -> None:
    """Write `config.json`. RoPE is in the older of transformers' two spellings, which all versions read."""
    fields = {name: value for name, value in dataclasses.asdict(config).items() if value is not None}
    if config.rope_scaling:
        fields["rope_scaling"] = {"rope_type": "llama3", **config.rope_scaling}
    values = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **fields, **extra}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG_FILE).write_text(json.dumps(values, indent=2) + "\n")


def _llama_config(values: dict[str, Any]) -> LlamaConfig:
    architecture = (values.get("architectures") or [values.get("model_type")])[0]
    if values.get("model_type") != "llama":
        raise ValueError(f"the architecture {architecture} is not supported, only LlamaForCausalLM")
    for key, required in _FIXED.items():
        if values.get(key, required) != required:
            raise ValueError(f"{key}={values[key]!r} is not supported")
    names = {field.name for field in dataclasses.fields(LlamaConfig)}
    fields = {name: value for name, value in values.items() if name in names and value is not None}
    fields.setdefault("rms_norm_eps", 1e-6)  # transformers' default
    return LlamaConfig(**fields | _rope_fields(values))


def _rope_fields(values: dict[str, Any]) -> dict[str, Any]:
    rope = values.get("rope_scaling") or values.get("rope_parameters") or {}
    theta = float(rope.get("rope_theta") or values.get("rope_theta") or 10000)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise ValueError(f"RoPE scaling of type {kind!r} is not supported, only llama3")
    scaling = {key: rope[key] for key in ROPE_SCALING_KEYS if key in rope} if kind == "llama3" else None
    return {"rope_theta": theta, "rope_scaling": scaling}


def _fetch(name: str, patterns: list[str]) -> Path:
    """`name` if it is a folder, else the Hub's copy of those of its files that match."""
    local = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if local.is_dir():
        return local
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # it raises its own and the HTTP library's
        cause = " ".join(str(error).split())
        raise ValueError(f"{name} is neither a folder nor a Hub model that loads: {cause}") from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path.name}: {error}") from error
    if not isinstance(values, dict):
        raise ValueError(f"{path.name} is not a JSON object")
    return values


def _read_tensor(path: Path, name: str) -> Tensor:
    # A mapping of its own for each tensor, so that the pages already copied do not stay resident.
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)
