"""The steps of TRL's `SFTTrainer`, timed between the ends of its optimizer's steps."""

import itertools
import math
from dataclasses import replace
from typing import Any

import transformers

from galore_fp8.tools.bench import BenchRow
from galore_fp8.tools.bench.sft import packed_rows, sft_trainer
from galore_fp8.tools.bench.timing import memory, speed, whole_run
from galore_fp8.tools.bench.training.jobs import Job, shallow
from galore_fp8.training.build import start_world
from galore_fp8.training.config import Config
from galore_fp8.training.corpus import fit_to_data, load_data
from galore_fp8.training.device import limit_memory
from galore_fp8.training.step import Instant

# The second step is the first that has the optimizer's state beside its activations.
_WARM_UP_STEPS = 2


def rehearse(job: Job) -> None:
    """On the very batches that will be timed: TRL's kernels are compiled by the count of labels."""
    _train(job, shallow(job.config, 1))


def measure(job: Job) -> BenchRow:
    tokens, seconds, row = _train(job, job.config)
    return speed(tokens, seconds[_WARM_UP_STEPS:], [], 0.0) | row


def train(job: Job) -> BenchRow:
    tokens, seconds, row = _train(job, job.config)
    return whole_run(tokens, seconds, row["val_loss"]) | row


def _train(job: Job, config: Config) -> tuple[float, list[float], BenchRow]:
    """The tokens of a step, the seconds of each, and the memory and the losses."""
    device, corpus = start_world(config).device, load_data(config)
    config = fit_to_data(config, corpus, 1)
    if not job.whole:
        config = replace(config, train=replace(config.train, steps=_WARM_UP_STEPS + job.steps))
    limit_memory(device, config.train.memory_limit_gib)
    instants: list[Instant] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            instants.append(Instant(device))

        on_train_begin = on_step_end

    with sft_trainer(config, corpus, job.contender.removeprefix("trl_"), device) as trainer:
        trainer.add_callback(Clock)
        row = {"loss": trainer.train().training_loss} | memory(device)
        if job.whole:
            held_out = packed_rows(corpus.validation(config.train.eval_sequences), corpus)
            row["val_loss"] = trainer.evaluate(held_out)["eval_loss"]
    if not math.isfinite(row["loss"]):
        raise FloatingPointError("the loss is not finite")
    seconds = [later.seconds_since(earlier) for earlier, later in itertools.pairwise(instants)]
    return config.train.sequences(1) * config.train.seq_len * corpus.fill, seconds, row
