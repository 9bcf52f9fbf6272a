"""The loss and perplexity of a run's checkpoint or a pretrained model, on any text."""

import dataclasses
from pathlib import Path

import torch
from tqdm import tqdm

from galore_fp8.data import Corpus, load_held_out
from galore_fp8.data.loader import Batch
from galore_fp8.models import Architecture, Decoder
from galore_fp8.models.hf import open_pretrained, open_tokenizer
from galore_fp8.ops.weight import keeping_operands
from galore_fp8.training.build import outline_model
from galore_fp8.training.checkpoint import find_checkpoint, load_weights
from galore_fp8.training.config import Config
from galore_fp8.training.corpus import load_data
from galore_fp8.training.device import choose_device, usable_precision
from galore_fp8.training.evaluation import combine_losses, mean_loss
from galore_fp8.training.folder import TOKENIZER, read_run
from galore_fp8.training.parallel import World


def evaluate_run(run_dir: Path, config: Config, *, own_data: bool) -> dict[str, float]:
    """The newest checkpoint's loss: on the run's held-out split, or on all of `config.data.path`."""
    record, checkpoint = read_run(run_dir), find_checkpoint(run_dir)
    if (run_dir / TOKENIZER / "tokenizer.json").exists():
        open_tokenizer(run_dir / TOKENIZER)  # which names any damaged file
    if own_data:
        if config.uses_pretrained_tokenizer:  # The run has a copy, and the model may have moved.
            data = dataclasses.replace(config.data, tokenizer=str(run_dir / TOKENIZER))
            if data.chat_template == record.config.data.chat_template:  # That copy has it.
                data = dataclasses.replace(data, chat_template=None)
            config = dataclasses.replace(config, data=data)
        corpus = load_data(config)
        for part, fingerprint in record.identity.items():
            if corpus.identity[part] != fingerprint:
                raise ValueError(f"the {part} of {run_dir} has changed since it trained; give data.path")
    elif any((run_dir / TOKENIZER).glob("*")):
        corpus = _held_out(config, run_dir / TOKENIZER)
    else:
        raise ValueError(f"{run_dir} holds no tokenizer to read {config.data.path} with")
    model = _empty_model(record.model, config)
    load_weights(checkpoint, model)
    return {**_measure(model, corpus, config), "step": checkpoint.step}


def evaluate_pretrained(name: str, config: Config) -> dict[str, float]:
    """The loss of a model in transformers' layout on all of `config.data.path`."""
    pretrained = open_pretrained(name)
    corpus = _held_out(config, pretrained.folder)
    if corpus.vocab_size > pretrained.config.vocab_size:
        raise ValueError(f"the tokenizer of {name} has more entries than the model's vocabulary")
    model = _empty_model(pretrained.config, config)
    pretrained.load_into(model)
    return _measure(model, corpus, config)


def _held_out(config: Config, tokenizer: Path) -> Corpus:
    options = dataclasses.asdict(config.data)
    for name in ("mix", "tokenizer", "mask_documents", "validation_path", "validation_fraction"):
        del options[name]
    return load_held_out(seq_len=config.train.seq_len, tokenizer=tokenizer, **options)


def _empty_model(sizes: Architecture, config: Config) -> Decoder:
    device = choose_device()
    return outline_model(config, sizes, usable_precision(config.precision, device)).to_empty(device=device)


@torch.no_grad()
def _measure(model: Decoder, corpus: Corpus, config: Config) -> dict[str, float]:
    device, train = model.lm_head.weight.device, config.train
    held_out = [(part, part.corpus.validation_rows(train.eval_sequences or None)) for part in corpus.parts]
    if not any(len(rows) for _, rows in held_out):
        raise ValueError("the run held no text out; give data.path")

    end = corpus.eos_token_id if config.data.mask_documents else None
    sizes = {"tokens": 0, "seq_len": train.seq_len}

    def loss_of(source: Corpus, rows: torch.Tensor) -> float:
        def batch(some: torch.Tensor) -> Batch:
            made = Batch.of(source.validation_at(some), end)
            sizes["tokens"] += made.counted
            return made

        split = tqdm(
            rows.split(train.micro_batch_size), desc="Evaluating", unit="batch", delay=1, disable=None
        )
        return mean_loss(model, map(batch, split), config.precision, World(device))

    with keeping_operands(model.weights() if config.reuses_weights(config.precision) else []):
        losses = [(part, loss_of(part.corpus, rows)) for part, rows in held_out if len(rows)]
    loss, by_source = combine_losses(losses, "loss")
    return {
        "loss": loss,
        "perplexity": torch.tensor(loss, dtype=torch.float64).exp().item(),
        **sizes,
        **by_source,
    }
