"""The files of a run's folder: its lock, the record of what it trains, its metrics and its result.

Importing this does not load torch.
"""

import contextlib
import dataclasses
import fcntl
import json
import logging
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import yaml
from pydantic import TypeAdapter, ValidationError

from galore_fp8.training.config import Command, Config, flatten, nest

if TYPE_CHECKING:
    from galore_fp8.models import Architecture

logger = logging.getLogger(__name__)

VERSION = 2
METRICS_VERSION = 1
RECORD = "run.json"
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
RESULT = "result.json"  # Present only once the run is complete.
PREVIOUS_RESULT = "previous_result.json"  # That of a complete run, until its extension is complete too.
TOKENIZER = "tokenizer"
CHECKPOINTS = "checkpoints"

# For each key that older records lack, the value that means what those runs did.
FORMER_VALUES: dict[str, Any] = {
    "data.chat_template": None,
    "data.columns": None,
    "data.encoding": None,
    "data.mix": None,
    "data.special_tokens": "text",
    "data.strict": False,
    "data.train_on": "assistant",
    "model.fp8_head": False,
    "train.epochs": None,
    "model.model_type": "llama",
    "optim.width_exponent": 0.0,
    "optim.head_scale": 1.0,
    "optim.rank_floor": 0,
    "model.attention_bias": False,
    "model.mlp_bias": False,
    "model.sliding_window": None,
    "model.layer_types": None,
    "model.num_experts": None,
    "model.num_experts_per_tok": None,
    "model.moe_intermediate_size": None,
    "model.norm_topk_prob": False,
    "model.router_aux_loss_coef": 0.001,
    "optim.expert_rank": None,
    "optim.lean": False,
    "optim.track_drift": False,
    "train.sample_prompts": None,
}
_LEASE_SECONDS = 30.0

Row = dict[str, Any]


@dataclass(frozen=True)
class Divergence:
    step: int
    reason: str


@dataclass(frozen=True)
class RunRecord:
    """What `run.json` holds. Version 1 has none of the fields that have a default.

    Attributes:
        sizes: The model's, as built: with the vocabulary filled in, or those of the pretrained model.
        identity: Fingerprints of the "data" and the "tokenizer".
        batch_size: A step's sequences over all ranks.
        start_loss: Where the run, or its extension, began.
        diverged: Where it ended with ruined weights.
    """

    config: Config
    sizes: dict[str, Any]
    identity: dict[str, str]
    eos_token_id: int
    batch_size: int
    wandb_id: str
    command: Command | None = None
    world_size: int | None = None
    start_loss: float | None = None
    diverged: Divergence | None = None

    @property
    def model(self) -> "Architecture":
        from galore_fp8.models import Architecture

        try:
            return Architecture(**self.sizes)
        except TypeError as error:
            raise ValueError(f"the model in {RECORD} cannot be read: {error}") from error


_RECORD_VALIDATOR = TypeAdapter(RunRecord)


def read_run(folder: str | Path) -> RunRecord:
    file = Path(folder) / RECORD
    if not file.is_file():
        raise ValueError(f"{folder} is not a run's folder: it has no {RECORD}")
    fields = read_json(file)
    try:
        if (version := fields.pop("version")) not in (1, VERSION):
            raise ValueError(f"it has version {version}, and this release reads up to {VERSION}")
        config = Config.from_dict(nest(FORMER_VALUES | flatten(fields["config"])))
        return _RECORD_VALIDATOR.validate_python(fields | {"config": config, "sizes": fields["model"]})
    except (ValidationError, KeyError, AttributeError) as error:
        raise ValueError(f"cannot read {file}: it is not the record of a run") from error
    except ValueError as error:
        raise ValueError(f"cannot read {file}: {error}") from error


def write_run(folder: Path, record: RunRecord) -> None:
    fields = dataclasses.asdict(record) | {"config": record.config.to_dict()}
    fields["model"] = fields.pop("sizes")
    write_json(folder / RECORD, {"version": VERSION, **fields})
    if record.config.model.pretrained is not None:  # Whoever repeats the run from this file gives every key.
        fields["config"]["model"] |= fields["model"]
    write_text(folder / CONFIG, yaml.safe_dump(fields["config"], sort_keys=False, allow_unicode=True))


def checkpoint_folders(directory: Path) -> dict[int, Path]:
    """The checkpoints in `directory` by their step, the newest first."""
    steps = {path.name.removeprefix("step_"): path for path in directory.glob("step_*")}
    return dict(sorted(((int(step), path) for step, path in steps.items() if step.isdecimal()), reverse=True))


def last_good_step(folder: Path, record: RunRecord) -> float:
    """A checkpoint after this step is ruined, or is of an extension that died before it was recorded."""
    if (folder / RESULT).exists():
        return record.config.train.steps
    return record.diverged.step - 1 if record.diverged else math.inf


def has_work(folder: Path) -> bool:
    """Whether there is a result to keep, or a checkpoint to go on from."""
    steps = checkpoint_folders(folder / CHECKPOINTS)
    resumable = bool(steps) and min(steps) <= last_good_step(folder, read_run(folder))
    return resumable or (folder / RESULT).exists()


def divergence(folder: str | Path) -> str | None:
    """Why the run's newest weights are ruined, or None if nothing says so."""
    record = read_run(folder)
    newest = max(checkpoint_folders(Path(folder) / CHECKPOINTS), default=math.inf)
    if record.command is not None:
        return record.diverged.reason if record.diverged and record.diverged.step <= newest else None
    # Version 1 gave no verdict, and did not note where a run began.
    rows = [row for row in read_metrics(Path(folder)) if row["step"] <= newest]
    if not rows:
        return None
    first, last = rows[0], rows[-1]
    losses = [last[name] for name in ("loss", "val_loss") if name in last]
    if None in losses:
        return f"the loss is not finite at step {last['step']}"
    chance = math.log(record.sizes["vocab_size"])
    start = (first["step"] == 1 and first.get("loss")) or chance
    limit = start + max(2.0, start / 2)  # Wider than the guard's, which has two losses of the same weights.
    if record.config.model.pretrained is not None:
        limit = min(limit, chance)
    # `val_loss` alone has seen the last update, but it also rises when a run learns its text by heart.
    if losses and losses[-1] > limit and losses[0] > chance / 10:
        return f"the loss has risen to {losses[-1]:.5g} by step {last['step']}"
    return None


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold a run's folder for this process, unless that would overwrite someone else's files."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"run_dir {folder} is a file")
    for name in (CONFIG, METRICS, RESULT, PREVIOUS_RESULT, TOKENIZER):
        if (folder / name).exists() and not (folder / RECORD).exists():
            raise ValueError(f"run_dir {folder} is not a run's folder, and its {name} would be overwritten")
    with lock(folder, "run", "run_dir"):
        yield


@contextlib.contextmanager
def lock(folder: Path, user: str, option: str) -> Iterator[None]:
    """Make the folder, and refuse if another `user` has it. It is freed however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context((folder / ".lock").open("a"))
        busy = ValueError(f"another {user} is using {folder}; stop it, or choose another {option}")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        except OSError:  # Some cluster file systems have no flock. A lease runs out once its holder is dead.
            lease = filelock.SoftFileLease(folder / ".lease", lease_duration=_LEASE_SECONDS)
            try:
                stack.enter_context(lease.acquire(timeout=1.5 * _LEASE_SECONDS))
            except filelock.Timeout:
                raise busy from None
        yield


def read_metrics(folder: Path) -> list[Row]:
    """The rows of a run, without any line that a crash cut short."""
    file, rows = folder / METRICS, []
    for line in file.read_bytes().splitlines() if file.exists() else []:
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and "step" in row]


class MetricsFile:
    """Opening it drops the rows after `step`, which the resumed run is about to write again."""

    def __init__(self, folder: Path, step: int) -> None:
        self._file = folder / METRICS
        kept = [row for row in read_metrics(folder) if step and row["step"] <= step]
        write_text(self._file, "".join(map(_line, kept)))
        self._unwritten = ""
        self._whole_bytes: int | None = None  # the file's size before a write that has not succeeded

    def log(self, row: Row) -> None:
        """A row that the disk has no room for waits, and goes with the next."""
        was_behind = bool(self._unwritten)
        self._unwritten += _line(row | {"version": METRICS_VERSION})
        try:
            self.flush()
        except OSError as error:
            if not was_behind:
                logger.warning("%s. Make room before the next save", error)

    def flush(self) -> None:
        try:
            with self._file.open("ab") as stream:
                if self._whole_bytes is None:
                    self._whole_bytes = stream.tell()
                else:
                    stream.truncate(self._whole_bytes)
                stream.write(self._unwritten.encode())
        except OSError as error:
            raise OSError(f"cannot write {self._file}: {error.strerror}") from error
        self._unwritten, self._whole_bytes = "", None


def _line(row: Row) -> str:
    # JSON has no NaN.
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}
    return json.dumps(finite) + "\n"


def read_json(file: Path) -> dict[str, Any]:
    try:
        values = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {file}: {error}") from error
    if not isinstance(values, dict):
        raise ValueError(f"cannot read {file}: it is not a JSON object")
    return values


def write_json(file: Path, values: dict[str, Any]) -> None:
    write_text(file, json.dumps(values, indent=1) + "\n")


def write_text(file: Path, text: str) -> None:
    """Replace `file` at once, so that a crash leaves the old text or the new."""
    partial = file.with_name(f".{file.name}.partial")
    with partial.open("w", encoding="utf-8") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(file)
