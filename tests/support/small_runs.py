"""Runs of a very small Llama, for the tests of ranks and checkpoints. They work inside `Ranks` too."""

import functools
import os
import shutil
import sys

import torch

from galore_fp8.cli.config import load_config
from galore_fp8.cli.main import main
from galore_fp8.kernels.update.moments import Moments
from galore_fp8.ops.weight import Weight
from galore_fp8.training.build import build
from galore_fp8.training.checkpoint import find_checkpoint
from galore_fp8.training.checkpoint.state import stored_tensors
from galore_fp8.training.config import Config, nest
from galore_fp8.training.loop import train

SMALL = {
    "precision": "fp32",
    "data.path": "random:97",
    "model.vocab_size": 97,
    "model.hidden_size": 32,
    "model.intermediate_size": 48,
    "model.num_hidden_layers": 3,
    "model.num_attention_heads": 4,
    "model.num_key_value_heads": 2,
    "optim.rank": 8,
    "optim.update_proj_gap": 4,
    "optim.cohorts": 2,
    "optim.schedule": "constant",
    "train.seq_len": 16,
    "train.micro_batch_size": 2,
    "train.batch_size": 8,
    "train.steps": 10,
    "train.eval_sequences": 5,
    "train.log_every": 1,
    "train.preflight": False,
    "logger.backend": "none",
}
DDP, FSDP = {"parallel.strategy": "ddp"}, {"parallel.strategy": "fsdp"}


@functools.cache
def defaults():
    """Those of `make train`, whose optimizer is a preset."""
    return load_config().flat()


def small_config(settings):
    return Config.from_dict(nest(defaults() | SMALL | settings))


def small_run(settings):
    return build(small_config(settings))


def overrides(folder, settings):
    pairs = SMALL | {"run_dir": folder} | settings
    return [f"{key}={value}" for key, value in pairs.items()]


def command(folder, settings):
    """`galore-fp8 train`, as the whole of a process."""
    sys.exit(main(["train", *overrides(folder, settings)]))


def train_and_resume(home, settings):
    """A run in `home`/whole, and a copy without its last checkpoint, finished in `home`/resumed."""
    whole, resumed = home / "whole", home / "resumed"
    train(small_config(settings | {"run_dir": str(whole)}))
    last = f"step_{settings['train.steps']:08d}"
    if os.environ.get("RANK", "0") == "0":
        shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns(last, "result.json"))
    train(small_config(settings | {"run_dir": str(resumed)}))


def saved_state(folder):
    """Copies of the weights, moments and bases in a run's newest checkpoint."""
    saved = find_checkpoint(folder)
    return {key: saved.read(key).clone() for key in saved.keys if not key.startswith("random/")}


def losses(stepper, steps):
    return [stepper(step).read()["loss"] for step in steps]


def local_state(run):
    """A copy of this rank's weights, moments and bases."""
    weights = {key: part for weight in run.model.weights() for key, part in stored_tensors(weight).items()}
    tensors = weights | run.optimizer.export_state(run.model)[0]
    return {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}


def joined(run, tensors):
    """Whole copies of tensors that are cut as the parameters that they are named after."""
    params, whole = dict(run.model.named_parameters()), {}
    for key, tensor in tensors.items():
        name, _, field = key.partition("/")
        shard, copy = Weight.of(params[name]).shard, tensor.detach().to("cpu", copy=True)
        replicated = shard is None or field in ("left", "right")
        whole[key] = copy if replicated else torch.cat(run.world.steps.gather(copy), shard.dim)
    return whole


def decoded_state(run):
    """The whole weights, moments and bases, with any 8-bit moments of Adam's as floats."""
    state = local_state(run)
    for name, _ in run.model.named_parameters():
        keys = [key for key in state if key.startswith(f"{name}/exp_avg") and "_v1" in key]
        if coded := [state.pop(key) for key in keys]:
            state[f"{name}/exp_avg"], state[f"{name}/exp_avg_sq"] = Moments(*coded).to_float()
    return joined(run, state)


def assert_identical(first, second):
    assert first.keys() == second.keys()
    assert not [key for key in first if not torch.equal(first[key], second[key])]
