"""Beginning, continuing and completing the run in a folder."""

import contextlib
import dataclasses
import logging
import math
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from galore_fp8.data import Corpus
from galore_fp8.training.build import learning_rate, model_config
from galore_fp8.training.checkpoint import remove_checkpoints
from galore_fp8.training.config import Config, flatten
from galore_fp8.training.corpus import save_tokenizer
from galore_fp8.training.folder import (
    CHECKPOINTS,
    PREVIOUS_RESULT,
    RECORD,
    RESULT,
    TOKENIZER,
    Row,
    RunRecord,
    divergence,
    has_work,
    last_good_step,
    read_json,
    read_metrics,
    read_run,
    write_json,
    write_run,
)
from galore_fp8.training.plan import PLANNED_KEYS, fit_to_memory
from galore_fp8.training.rates import fit_to_weights, follows_weights

logger = logging.getLogger(__name__)

_ORDER_KEYS = ("seed", "train.seq_len")
_MEMORY_KEYS = ("train.memory_limit_gib", "train.seq_len", *PLANNED_KEYS)
# The settings that decide which tensors the optimizer keeps.
_STATE_KEYS = [
    f"optim.{name}"
    for name in (
        "method", "rank", "gradient", "proj_type", "rule", "moments", "residual", "residual_share",
        "track_drift", "lean", "rank_floor", "expert_rank",
    )
]  # fmt: skip


def plan_run(config: Config, corpus: Corpus, world_size: int, folder: Path) -> tuple[RunRecord, float]:
    """The record of what `config` asks for, and the last step whose checkpoint may be resumed.

    Refuses if the folder holds the work of a different run.
    """
    saved = read_run(folder) if has_work(folder) else None
    sizes = model_config(config, corpus.vocab_size, saved)
    # Another plan would round differently, so a run keeps its own until a setting behind it changes.
    if saved is None or _changed_settings(saved.config, config).keys() & _MEMORY_KEYS:
        config = fit_to_memory(config, sizes, world_size, resumed=saved is not None)
    facts = (
        dataclasses.asdict(sizes),
        corpus.identity,
        corpus.eos_token_id,
        config.train.sequences(world_size),
    )
    wanted = RunRecord(config, *facts, secrets.token_hex(6), config.given(), world_size)
    if saved is None:  # An attempt that saved nothing good gives up its place.
        same = (folder / RECORD).exists() and (attempt := read_run(folder)).config == config
        return dataclasses.replace(wanted, wandb_id=attempt.wandb_id) if same else wanted, 0
    _check_same_run(folder, saved, wanted)
    start_loss = saved.start_loss or math.log(sizes.vocab_size)
    wanted = dataclasses.replace(wanted, wandb_id=saved.wandb_id, start_loss=start_loss)
    return wanted, last_good_step(folder, saved)


def with_fitted_scale(folder: Path, record: RunRecord) -> RunRecord:
    """A run that resumes keeps its `optim.scale`, unless a preset that is chosen anew has reset it."""
    if has_work(folder) and read_run(folder).config.optim.scale == record.config.optim.scale:
        return record
    return dataclasses.replace(record, config=fit_to_weights(record.config))


def starting_step(folder: Path, config: Config, step: int) -> int:
    """The steps done, if a checkpoint has `step`. A complete run counts even with no checkpoint."""
    steps = config.train.steps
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
        if not (causes := [changes[key] for key in _STATE_KEYS if key in changes]):
            raise
        raise ValueError(
            f"{folder} holds the state of a different optimizer ({'; '.join(causes)}); choose another run_dir"
        ) from error


@contextlib.contextmanager
def naming_run_dir(folder: Path, config: Config) -> Iterator[None]:
    """A reader's advice adds a key to the command, which would then mean a new run."""
    try:
        yield
    except ValueError as error:
        advises = re.search(r"data\.(encoding|columns|text_column|strict)\b", str(error))
        if advises and config.run_dir is None and has_work(folder):
            error.args = (f"{error}; to go on with this run, add run_dir={folder} too",)
        raise


def begin_run(folder: Path, record: RunRecord, asked: Config, corpus: Corpus, step: int) -> RunRecord:
    """Make the folder ready for `record` to train on from `step`. `asked` is what its command gives today."""
    optim = record.config.optim
    head = "" if optim.head_scale == 1 else f" and optim.head_scale={optim.head_scale:g} for the head"
    logger.info("rates: optim.lr=%g, times optim.scale=%g for the matrices%s", optim.lr, optim.scale, head)
    if not step:
        logger.info("writing to %s", folder)
        remove_checkpoints(folder / CHECKPOINTS, after=0)  # ruined ones, while the record still says so
        write_run(folder, record)
        save_tokenizer(record.config, corpus, folder / TOKENIZER)
        return record
    logger.info("resuming %s after step %d", folder, step)
    planned = {*PLANNED_KEYS} if record.config.train.memory_limit_gib else set()
    planned |= {"optim.scale"} if follows_weights(asked) else set()
    if kept := [
        text for key, text in _changes(record.config.flat(), asked.flat()).items() if key not in planned
    ]:
        logger.info("it keeps its settings, where a new run's would differ: %s", "; ".join(kept))
    _warn_of_changes(read_run(folder), record, step)
    remove_checkpoints(folder / CHECKPOINTS, after=step)
    result = read_json(folder / RESULT) if (folder / RESULT).exists() else {}
    if result.get("step") == step and result.get("loss"):  # An extension begins where the run ended.
        return dataclasses.replace(record, start_loss=max(result["loss"], result.get("val_loss") or 0))
    return record


def update_record(folder: Path, record: RunRecord) -> None:
    """Make the folder that of `record`, whose run is not complete."""
    if (folder / RESULT).exists():
        (folder / RESULT).replace(folder / PREVIOUS_RESULT)
    if read_run(folder) != record:
        write_run(folder, record)


def completed_step(folder: Path) -> int | None:
    """The step at which the run was last complete."""
    results = [folder / name for name in (RESULT, PREVIOUS_RESULT) if (folder / name).exists()]
    return read_json(results[0]).get("step") if results else None


def finish(folder: Path, config: Config) -> Row:
    """Mark the run complete. Returns its result: the last step's row."""
    steps = config.train.steps
    result = next((row for row in read_metrics(folder) if row["step"] == steps), {"step": steps})
    write_json(folder / RESULT, result)
    (folder / PREVIOUS_RESULT).unlink(missing_ok=True)
    return result


def report_complete(folder: Path, config: Config) -> Row:
    """Returns the result of a run that has no step left."""
    if reason := divergence(folder):  # Release 0.1 marked such runs complete.
        raise ValueError(f"{folder} has diverged: {reason}; choose another run_dir")
    advice = "raise train.steps to go on, or choose another run_dir"
    if changes := "; ".join(_changed_settings(read_run(folder).config, config).values()):
        raise ValueError(
            f"{folder} is complete, and was not trained with these settings ({changes}); {advice}"
        )
    logger.info("%s is complete; %s", folder, advice)
    return read_json(folder / RESULT) if (folder / RESULT).exists() else finish(folder, config)


def _check_same_run(folder: Path, saved: RunRecord, wanted: RunRecord) -> None:
    settings = _changed_settings(saved.config, wanted.config)
    model = _changes(_model_of(saved), _model_of(wanted))
    order = [settings[key] for key in _ORDER_KEYS if key in settings]
    streams = any(source.streaming for source in wanted.config.data.sources())
    if saved.identity["tokenizer"] != wanted.identity["tokenizer"]:
        keys = [settings[key] for key in ("data.tokenizer", "data.path") if key in settings]
        what, details = "tokenizer", keys or ["its entries have changed"]
    elif saved.identity["data"] != wanted.identity["data"] or "data.special_tokens" in settings:
        keys = [change for key, change in settings.items() if key.startswith("data.")]
        what, details = (
            "data set",
            keys or [f"the text of {wanted.config.data.path or 'a source'} has changed"],
        )
    elif model:
        what, details = "model", list(model.values())
    elif streams and order:  # A stream's saved place holds for one order only.
        what, details = "order of the stream", order
    else:
        return
    raise ValueError(
        f"{folder} holds a run with a different {what} ({'; '.join(details)}); choose another run_dir"
    )


def _model_of(record: RunRecord) -> dict[str, Any]:
    model, sizes = record.config.model, dataclasses.asdict(record.model)
    del sizes["max_position_embeddings"]  # It follows train.seq_len, and no weight depends on it.
    return flatten(sizes | {"pretrained": model.pretrained, "dtype": model.dtype}, "model.")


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
    return _changes(saved.flat() | {"run_dir": wanted.run_dir}, wanted.flat())


def _changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    return {key: f"{key} was {old.get(key)}, is {new.get(key)}" for key in changed}
