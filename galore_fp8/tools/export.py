"""A run's weights and tokenizer as a folder that transformers loads."""

import dataclasses
import logging
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from galore_fp8.kernels.fp8.quantize import quantize
from galore_fp8.kernels.fp8.quantized import BLOCK, SQUARE_BLOCK
from galore_fp8.kernels.language import round_up
from galore_fp8.models import LlamaConfig
from galore_fp8.models.hf import CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE, write_model_config
from galore_fp8.training.checkpoint import find_checkpoint
from galore_fp8.training.folder import TOKENIZER, read_run, write_json

logger = logging.getLogger(__name__)

SHARD_BYTES = 5 * 10**9  # one shard is in memory at a time


def export(run_dir: Path, out_dir: Path, *, fp8: bool = False) -> int:
    """Write the newest whole checkpoint, and return its step. `out_dir` is complete or is not made."""
    record = read_run(run_dir)
    if out_dir.exists() and not (out_dir.is_dir() and not any(out_dir.iterdir())):
        raise ValueError(f"{out_dir} exists and is not an empty folder")
    checkpoint = find_checkpoint(run_dir)
    if checkpoint.step < record.config.train.steps:
        logger.warning("the run has reached step %d of %d", checkpoint.step, record.config.train.steps)

    config, tensors = record.model, iter(checkpoint.weights.items())
    settings: dict[str, Any] = {"dtype": {"fp32": "float32", "bf16": "bfloat16"}[record.config.model.dtype]}
    if fp8:
        config = _in_whole_blocks(config)
        tensors = _fp8_tensors(checkpoint.weights, config)
        settings = {"dtype": "bfloat16", "quantization_config": _quantization_config(config)}

    out_dir = out_dir.resolve()
    out_dir.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out_dir.name}.", dir=out_dir.parent) as scratch:
        partial = Path(scratch, "model")
        special_tokens = _copy_tokenizer(run_dir / TOKENIZER, partial)
        write_model_config(config, partial, **settings, **special_tokens)
        _write_weights(tensors, partial)
        partial.replace(out_dir)
    return checkpoint.step


def _copy_tokenizer(source: Path, folder: Path) -> dict[str, int | None]:
    """Returns its special tokens, in whose place transformers would assume Llama 2's."""
    from transformers import AutoTokenizer

    names = ("bos_token_id", "eos_token_id", "pad_token_id")
    if not any(source.glob("*")):
        logger.warning("%s holds no tokenizer, so the export has none", source)
        return dict.fromkeys(names)
    shutil.copytree(source, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return {name: getattr(tokenizer, name) for name in names}


def _write_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    shards: list[list[str]] = []
    total = 0
    for shard in _split(tensors):
        try:
            save_file(shard, folder / str(len(shards)), metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write the weights: {error}") from error
        shards.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    # A shard's name holds their number, which is known only now.
    count = len(shards)
    files = [f"model-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
    for index, file in enumerate(files if count > 1 else [WEIGHTS_FILE]):
        (folder / str(index)).rename(folder / file)
        shutil.copymode(folder / CONFIG_FILE, folder / file)  # safetensors lets only the owner read
    if count > 1:
        weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _split(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.contiguous()
        size += tensor.nbytes
    yield shard


# Without an FP8 GPU, transformers works out the size of a block from the number of scales. A partial
# block then fails to load, or loads with the wrong scales, so only matrices of whole blocks are quantized.


def _in_whole_blocks(config: LlamaConfig) -> LlamaConfig:
    """The same function with a wider MLP: the added units have zero weights."""
    if config.hidden_size % BLOCK:
        raise ValueError(
            f"transformers' FP8 format needs a width that is a multiple of {BLOCK}, "
            f"and this model's is {config.hidden_size}; export it without --fp8"
        )
    return dataclasses.replace(config, intermediate_size=round_up(config.intermediate_size, BLOCK))


def _unquantized(config: LlamaConfig) -> list[str]:
    """The linear layers that stay in BF16."""
    heads = {"qo": config.num_attention_heads, "kv": config.key_value_heads}
    letters = [letter for pair, count in heads.items() if count * config.head_size % BLOCK for letter in pair]
    layers = range(config.num_hidden_layers)
    return ["lm_head", *(f"model.layers.{i}.self_attn.{letter}_proj" for i in layers for letter in letters)]


def _quantization_config(config: LlamaConfig) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": list(SQUARE_BLOCK),
        "modules_to_not_convert": _unquantized(config),
    }


def _fp8_tensors(weights: Mapping[str, Tensor], config: LlamaConfig) -> Iterator[tuple[str, Tensor]]:
    unquantized = set(_unquantized(config))
    for name, weight in weights.items():
        module = name.removesuffix(".weight")
        if not module.endswith("_proj") or module in unquantized:
            yield name, weight.to(torch.bfloat16)
            continue
        rows, columns = weight.shape
        blocks = quantize(F.pad(weight, (0, -columns % BLOCK, 0, -rows % BLOCK)), SQUARE_BLOCK)
        yield name, blocks.data
        yield f"{name}_scale_inv", blocks.scale  # despite its name, what the values are multiplied by
