"""A run's weights and tokenizer as a folder that transformers loads."""

import dataclasses
import logging
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from galore_fp8.data.tokens import PROBE
from galore_fp8.kernels.fp8.quantize import quantize
from galore_fp8.kernels.fp8.quantized import BLOCK, SQUARE_BLOCK
from galore_fp8.kernels.language import round_up
from galore_fp8.models import Architecture, Decoder, hf
from galore_fp8.ops.weight import Role, Weight
from galore_fp8.training.checkpoint import find_checkpoint
from galore_fp8.training.folder import CHECKPOINTS, TOKENIZER, divergence, read_run

logger = logging.getLogger(__name__)


def export_run(source: Path, out_dir: Path, *, fp8: bool = False) -> int:
    """Write a checkpoint, or a run's newest, and return its step. `out_dir` is complete or is not made."""
    run_dir = source.resolve().parents[1] if source.resolve().match(f"{CHECKPOINTS}/step_*") else source
    record, out_dir = read_run(run_dir), out_dir.resolve()
    if out_dir.exists() and not (out_dir.is_dir() and not any(out_dir.iterdir())):
        raise ValueError(f"{out_dir} exists and is not an empty folder")
    for own in (run_dir / TOKENIZER, run_dir / CHECKPOINTS):
        if out_dir.is_relative_to(own.resolve()):
            raise ValueError(f"{out_dir} is inside {own}, which belongs to the run; choose another folder")
    if source == run_dir and (reason := divergence(run_dir)):
        raise ValueError(f"{run_dir} diverged: {reason}; to export it still, name one of its {CHECKPOINTS}/*")
    checkpoint = find_checkpoint(source)
    if record.diverged:
        logger.warning("the run diverged: %s", record.diverged.reason)
    if checkpoint.step < record.config.train.steps:
        logger.warning("these are the weights of step %d of %d", checkpoint.step, record.config.train.steps)

    config = _in_whole_blocks(record.model) if fp8 else record.model
    dtype = torch.float32 if record.config.model.dtype == "fp32" and not fp8 else torch.bfloat16
    with torch.device("meta"):
        weights = Decoder(config).weights()
    settings: dict[str, Any] = {"dtype": str(dtype).removeprefix("torch.")}
    shapes = {weight.name: weight.shape for weight in weights}
    quantized: set[str] = set()
    if fp8:
        quantized, settings["quantization_config"] = _plan_fp8(weights)

    def read(name: str) -> dict[str, Tensor]:
        weight = checkpoint.weights[name]
        if not weight.isfinite().all():
            raise ValueError(f"{checkpoint.path} has diverged: its {name} is not finite")
        if weight.dim() == 1:  # The biases of an MLP that was widened.
            weight = F.pad(weight, (0, shapes[name][0] - len(weight)))
        parts = {name: weight}
        if pieces := hf.expert_pieces(name, weight.shape):
            # Copies, since safetensors refuses tensors that share memory.
            parts = dict(zip(pieces, map(Tensor.clone, weight.flatten(0, 1).chunk(len(pieces))), strict=True))
        if name in quantized:
            return {key: x for part in parts.items() for key, x in _fp8_tensors(*part).items()}
        return {key: part.to(dtype) for key, part in parts.items()}

    sizes = {name: shapes[name].numel() * (1 if name in quantized else dtype.itemsize) for name in shapes}
    out_dir.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out_dir.name}.", dir=out_dir.parent) as scratch:
        partial = Path(scratch, "model")
        special_tokens = _add_tokenizer(run_dir / TOKENIZER, partial)
        hf.write_model_config(config, partial, **settings, **special_tokens)
        _check_tokenizer(run_dir / TOKENIZER, partial)
        hf.write_weights(partial, sizes, read)
        partial.replace(out_dir)
    return checkpoint.step


def _add_tokenizer(source: Path, folder: Path) -> dict[str, int | None]:
    """Makes `folder`. Returns the special tokens, in whose place transformers would assume Llama 2's."""
    names = ("bos_token_id", "eos_token_id", "pad_token_id")
    if not any(source.glob("*")):
        logger.warning("%s holds no tokenizer, so the export has none", source)
        folder.mkdir()
        return dict.fromkeys(names)
    tokenizer = hf.open_tokenizer(source)
    hf.copy_tokenizer(source, folder)
    return {name: getattr(tokenizer, name) for name in names}


def _check_tokenizer(source: Path, folder: Path) -> None:
    """Beside some models' configs transformers imposes their tokenizer's rules, whatever ours say."""
    if not any(source.glob("*")):
        return
    trained, exported = hf.open_tokenizer(source), hf.open_tokenizer(folder)
    if trained.encode(PROBE) != exported.encode(PROBE):
        logger.warning(
            "AutoTokenizer reads this export as a %s, which gives other ids than the run's tokenizer; "
            "load it with %s.from_pretrained",
            type(exported).__name__,
            type(trained).__name__,
        )


# Without an FP8 GPU, transformers works out the size of a block from the number of scales. A partial
# block then fails to load, or loads with the wrong scales, so only matrices of whole blocks are quantized.


def _in_whole_blocks(config: Architecture) -> Architecture:
    """The same function with a wider MLP: the added units have zero weights."""
    for name, size in (("a width", config.hidden_size), ("an expert width", config.moe_intermediate_size)):
        if size is not None and size % BLOCK:
            raise ValueError(
                f"transformers' FP8 format needs {name} that is a multiple of {BLOCK}, "
                f"and this model's is {size}; export it without --fp8"
            )
    return dataclasses.replace(config, intermediate_size=round_up(config.intermediate_size, BLOCK))


def _plan_fp8(weights: list[Weight]) -> tuple[set[str], dict[str, Any]]:
    """The weights to quantize, and the `quantization_config` that says so."""
    matrices = [weight for weight in weights if weight.role.is_matrix]
    quantized = {weight.name for weight in matrices if not any(size % BLOCK for size in weight.shape[-2:])}
    layers = matrices + [weight for weight in weights if weight.role is Role.ROUTER]
    others = [weight.name.removesuffix(".weight") for weight in layers if weight.name not in quantized]
    return quantized, {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": list(SQUARE_BLOCK),
        "modules_to_not_convert": ["lm_head", *others],
    }


def _fp8_tensors(name: str, weight: Tensor) -> dict[str, Tensor]:
    rows, columns = weight.shape
    blocks = quantize(F.pad(weight, (0, -columns % BLOCK, 0, -rows % BLOCK)), SQUARE_BLOCK)
    return {name: blocks.data, name + hf.SCALE_SUFFIX: blocks.scale}
