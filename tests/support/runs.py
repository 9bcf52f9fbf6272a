"""Runs small enough that a step takes milliseconds."""

import random

from galore_fp8.cli.config import load_config
from galore_fp8.training.estimate import model_without_data
from galore_fp8.training.plan import fit_to_memory

SMALL = [
    "model.hidden_size=32",
    "model.intermediate_size=48",
    "model.num_attention_heads=2",
    "precision=fp32",
    "logger=none",
    "optim.rank=4",
    "optim.update_proj_gap=4",
    "optim.cohorts=2",
    "train.steps=8",
    "train.seq_len=16",
    "train.micro_batch_size=4",
    "train.log_every=1",
    "train.eval_sequences=6",
    "train.preflight=false",
]


def write_words(file, seed=0):
    words = random.Random(seed).choices(["whale", "ship", "sea", "the", "white", "harpoon"], k=4000)
    file.write_text(" ".join(words), encoding="utf-8")
    return file


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.name != ".lock"}


def small_overrides(folder):
    """For a run in `folder`/run, on a text of its own."""
    text = folder / "words.txt"
    if not text.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_words(text)
    return [*SMALL, f"run_dir={folder / 'run'}", f"data.path={text}", f"data.cache_dir={folder / 'cache'}"]


def small_config(folder, *overrides):
    chosen = {override.partition("=")[0]: override for override in (*small_overrides(folder), *overrides)}
    return load_config(list(chosen.values()))


def planned(*overrides, ranks=1):
    """The config that a run of this command would train with, under any memory limit."""
    config = load_config(overrides)
    return fit_to_memory(config, model_without_data(config), ranks)
