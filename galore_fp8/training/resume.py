"""Whether a command may continue the run in a folder, and how it then differs from that run."""

import contextlib
import dataclasses
import logging
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from galore_fp8.data import Corpus
from galore_fp8.training.build import learning_rate, model_config
from galore_fp8.training.config import Config, flatten
from galore_fp8.training.corpus import save_tokenizer
from galore_fp8.training.folder import CHECKPOINTS, RECORD, RESULT, TOKENIZER, RunRecord, read_run, write_run

logger = logging.getLogger(__name__)

_ORDER_KEYS = ("seed", "train.seq_len")
# The settings that decide which tensors the optimizer keeps.
_STATE_KEYS = {
    f"optim.{name}"
    for name in ("method", "rank", "gradient", "proj_type", "rule", "moments", "residual", "residual_share")
}


def plan_run(config: Config, corpus: Corpus, world_size: int, folder: Path) -> RunRecord:
    """The record of what `config` asks for. Refuses if the folder holds the work of a different run."""
    sizes, batch_size = model_config(config, corpus.vocab_size), config.train.sequences(world_size)
    wanted = RunRecord(config, sizes, corpus.identity, corpus.eos_token_id, batch_size, secrets.token_hex(6))
    has_work = (folder / RESULT).exists() or any((folder / CHECKPOINTS).glob("[!.]*"))
    if not has_work and not (folder / RECORD).exists():
        return wanted
    saved = read_run(folder)
    if has_work:
        _check_same_run(folder, saved, wanted)
    elif saved.config != config:
        return wanted  # That attempt saved nothing, so this one takes its place.
    return dataclasses.replace(wanted, wandb_id=saved.wandb_id)


def starting_step(folder: Path, config: Config, checkpoint_step: int | None) -> int:
    """The steps done. A complete run counts even with no checkpoint, or its metrics would be lost."""
    step, steps = checkpoint_step or 0, config.train.steps
    complete = (folder / RESULT).exists()
    if not (step or complete):
        return 0
    saved = read_run(folder).config
    if complete and not (step and saved.checkpoint.enabled):
        step = saved.train.steps
        if step < steps:
            raise ValueError(
                f"{folder} is complete and has no checkpoint to go on from; choose another run_dir"
            )
    if step > steps:
        raise ValueError(f"{folder} is at step {step}, past train.steps={steps}")
    if step == steps != saved.train.steps:
        raise ValueError(
            f"{folder} is at step {step} of {saved.train.steps}, so train.steps={steps} leaves nothing to "
            "train; export and eval take it as it is"
        )
    return step


@contextlib.contextmanager
def naming_optim_changes(folder: Path, config: Config) -> Iterator[None]:
    """The optimizer refuses a saved state in terms of its tensors. Say which settings lie behind that."""
    try:
        yield
    except ValueError as error:
        changes = _changed_settings(read_run(folder).config, config)
        if not (causes := [change for key, change in changes.items() if key in _STATE_KEYS]):
            raise
        raise ValueError(
            f"{folder} holds the state of a different optimizer ({'; '.join(causes)}); choose another run_dir"
        ) from error


def begin_run(folder: Path, record: RunRecord, corpus: Corpus, step: int) -> None:
    """Make the folder that of `record`, which is about to train on from `step`."""
    if step:
        logger.info("resuming %s after step %d", folder, step)
        _warn_of_changes(read_run(folder), record, step)
    else:
        logger.info("writing to %s", folder)
    (folder / RESULT).unlink(missing_ok=True)
    write_run(folder, record)
    if not step:
        save_tokenizer(record.config, corpus, folder / TOKENIZER)


def report_complete(folder: Path, config: Config) -> None:
    logger.info("%s is complete; raise train.steps to go on, or choose another run_dir", folder)
    if changes := _changed_settings(read_run(folder).config, config):
        logger.warning("it was not trained with these settings: %s", "; ".join(changes.values()))


def _check_same_run(folder: Path, saved: RunRecord, wanted: RunRecord) -> None:
    settings = _changed_settings(saved.config, wanted.config)
    model = _changes(_model_of(saved), _model_of(wanted))
    order = [settings[key] for key in _ORDER_KEYS if key in settings]
    if saved.identity["tokenizer"] != wanted.identity["tokenizer"]:
        keys = [settings[key] for key in ("data.tokenizer", "data.path") if key in settings]
        what, details = "tokenizer", keys or ["its entries have changed"]
    elif saved.identity["data"] != wanted.identity["data"]:
        keys = [change for key, change in settings.items() if key.startswith("data.")]
        what, details = "data set", keys or [f"the text of {wanted.config.data.path} has changed"]
    elif model:
        what, details = "model", list(model.values())
    elif wanted.config.data.streaming and order:  # A stream's saved place holds for one order only.
        what, details = "order of the stream", order
    else:
        return
    raise ValueError(
        f"{folder} holds a run with a different {what} ({'; '.join(details)}); choose another run_dir"
    )


def _model_of(record: RunRecord) -> dict[str, Any]:
    model, sizes = record.config.model, dataclasses.asdict(record.model)
    del sizes["max_position_embeddings"]  # It follows train.seq_len, and no weight depends on it.
    return {"model": sizes | {"pretrained": model.pretrained, "dtype": model.dtype}}


def _warn_of_changes(saved: RunRecord, wanted: RunRecord, step: int) -> None:
    changes = _changed_settings(saved.config, wanted.config)
    if changes:
        logger.info("settings have changed: %s", "; ".join(changes.values()))
    before, now = (learning_rate(record.config, step + 1) for record in (saved, wanted))
    if before != now:
        logger.warning(
            "the new settings move the learning rate of step %d from %.3g to %.3g", step + 1, before, now
        )
    if "optim.scale" in changes:
        logger.warning("%s, which moves the learning rate of the layers' matrices", changes["optim.scale"])
    if saved.batch_size != wanted.batch_size or changes.keys() & _ORDER_KEYS:
        logger.warning(
            "seed, train.seq_len or the global batch (%d sequences, was %d) has changed, and with it the "
            "order of the data: some text will be repeated or passed over",
            wanted.batch_size,
            saved.batch_size,
        )


def _changed_settings(saved: Config, wanted: Config) -> dict[str, str]:
    return _changes(dataclasses.replace(saved, run_dir=wanted.run_dir).to_dict(), wanted.to_dict())


def _changes(saved: dict[str, Any], wanted: dict[str, Any]) -> dict[str, str]:
    old, new = flatten(saved), flatten(wanted)
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    return {key: f"{key} was {old.get(key)}, is {new.get(key)}" for key in changed}
