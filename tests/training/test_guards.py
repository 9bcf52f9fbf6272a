import contextlib
import json
import math
import signal

import pytest
import torch

from galore_fp8.errors import TrainingError
from galore_fp8.training import loop
from galore_fp8.training.build import build, learning_rate
from galore_fp8.training.config import GuardConfig
from galore_fp8.training.folder import checkpoint_folders, divergence, read_metrics
from galore_fp8.training.guards import Guard
from galore_fp8.training.step import Stepper
from tests.support.runs import small_config

EAGER = "train.cuda_graph=false"  # A graph would not replay the hooks that spoil a step.
NO_DECAY = "optim.weight_decay=0"  # At a rate of 100 it would zero the weights, whose loss is not high.


def spoil_layer(run, when):
    def hook(module, inputs, outputs):
        return (
            tuple(output * math.nan for output in outputs) if torch.is_grad_enabled() and when(run) else None
        )

    run.model.model.layers[1].register_forward_hook(hook)


def train_spoilt(monkeypatch, config, spoil):
    def build_spoilt(*arguments):
        run = build(*arguments)
        spoil(run)
        return run

    monkeypatch.setattr(loop, "build", build_spoilt)
    return loop.train(config)


def coming_step(run):
    return run.optimizer.state.get(run.model.lm_head.weight, {}).get("step", 0) + 1


def everything(run):
    tensors = run.model.state_dict() | run.optimizer.export_state(run.model)[0]
    return {name: tensor.clone() for name, tensor in tensors.items()}


@pytest.mark.parametrize("optim", ["optim.gradient=projected", "optim.gradient=full", "optim.residual=true"])
def test_a_non_finite_step_changes_nothing_even_at_a_refresh(optim, tmp_path):
    run = build(small_config(tmp_path, EAGER, optim))
    stepper = Stepper(run)
    spoil_layer(run, lambda run: coming_step(run) == 3)
    stepper(1), stepper(2)
    before = everything(run)
    assert run.optimizer.refresh_due and not stepper(3).read()["applied"]
    torch.testing.assert_close(everything(run), before, rtol=0, atol=0)
    assert stepper(4).read()["applied"]


def test_skipped_steps_are_counted_across_a_resume(tmp_path, monkeypatch):
    def spoil(run):
        spoil_layer(run, lambda run: coming_step(run) in (2, 3, 5, 10))

    train_spoilt(monkeypatch, small_config(tmp_path, EAGER, "guard.max_non_finite=3"), spoil)
    train_spoilt(monkeypatch, small_config(tmp_path, EAGER, "train.steps=11"), spoil)
    rows = read_metrics(tmp_path / "run")
    assert [row["step"] for row in rows if row["loss"] is None] == [2, 3, 5, 10]
    assert rows[-1]["skipped_steps"] == 4 and math.isfinite(rows[-1]["val_loss"])


@pytest.mark.parametrize(
    ("bad_steps", "kept"), [((6,), [7, 8]), ((5, 6, 7, 8), [2, 4, 8])], ids=["recovers", "does not"]
)
def test_no_checkpoint_is_pushed_out_while_steps_are_not_finite(bad_steps, kept, tmp_path, monkeypatch):
    config = small_config(tmp_path, EAGER, "checkpoint.every=2", "checkpoint.keep=2")
    with pytest.raises(TrainingError, match="diverged") if 8 in bad_steps else contextlib.nullcontext():
        train_spoilt(
            monkeypatch, config, lambda run: spoil_layer(run, lambda run: coming_step(run) in bad_steps)
        )
    assert sorted(int(path.name[5:]) for path in tmp_path.glob("run/checkpoints/*")) == kept


@pytest.mark.parametrize(
    "settings",
    [
        "optim.lr=1e30 train.steps=4",
        "optim.lr=1e30 train.steps=1",
        "optim.lr=1e30 train.steps=1 train.eval_sequences=0 precision=bf16",
        "optim=adamw optim.lr=20",
        "optim=adamw optim.lr=20 optim.final_lr_ratio=0.1 train.steps=1 train.eval_sequences=0",
        "optim=adamw optim.lr=20 checkpoint.enabled=false",
    ],
)
def test_a_diverged_run_fails_and_its_record_says_so(settings, tmp_path):
    with pytest.raises(TrainingError, match="has diverged") as caught:
        loop.train(small_config(tmp_path, *settings.split()))
    assert divergence(tmp_path / "run") in str(caught.value)
    assert not (tmp_path / "run" / "result.json").exists()


@pytest.mark.parametrize(("first_bad", "kept"), [(8, [8, 6]), (4, [8, 2])])
def test_the_last_good_checkpoint_stays_and_is_resumed(first_bad, kept, tmp_path, monkeypatch):
    def rate(config, step):
        return 100.0 if step >= first_bad else learning_rate(config, step)

    settings, folder = ("checkpoint.every=2", "checkpoint.keep=1", NO_DECAY), tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="has diverged"):
        patch.setattr("galore_fp8.training.step.learning_rate", rate)
        loop.train(small_config(tmp_path, *settings))
    assert list(checkpoint_folders(folder / "checkpoints")) == kept and divergence(folder)
    assert loop.train(small_config(tmp_path, *settings))["val_loss"] < math.log(257)
    assert list(checkpoint_folders(folder / "checkpoints")) == [8] and divergence(folder) is None


def test_a_high_held_out_loss_alone_is_no_divergence(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "validation_loss", lambda *_: 20.0)
    assert loop.train(small_config(tmp_path))["val_loss"] == 20 and divergence(tmp_path / "run") is None


def test_a_fine_tune_is_held_to_where_it_began():
    guard = new_guard(None)
    guard.record(1, 3.5, 1.0, True)
    assert guard.judge(4.0) is None and "from 3.5 to 5.4" in guard.judge(5.4)


@pytest.mark.parametrize(
    ("losses", "stop"),
    [
        ([9.0] * 999, 201),
        ([9.0] * 150 + [3.0] + [9.0] * 150 + [3.0] * 698, None),
        ([9.0 - step / 150 for step in range(999)], None),
        ([9.0 - step / 1500 for step in range(999)], 201),
    ],
    ids=["stays", "spikes", "recovers slowly", "too slowly"],
)
def test_only_a_loss_that_will_not_come_down_stops_a_run(losses, stop):
    guard, stops = new_guard(None), []
    for step, loss in enumerate([3.5, *losses], 1):
        guard.record(step, loss, 1.0, True)
        stops += [step] * guard.stuck(1000 - step)
    assert min(stops, default=None) == stop


@pytest.mark.parametrize(("rate", "signalled", "end"), [(100.0, None, 10), (100.0, 5, 5), (1e6, None, 4)])
def test_a_ruined_run_fails_early_and_on_a_signal(rate, signalled, end, tmp_path, monkeypatch):
    """The losses of steps 4 to 9 fill two windows, and each is read a step late."""

    def ruin_once(config, step):
        if step == signalled:
            signal.raise_signal(signal.SIGTERM)
        return rate if step == 3 else 0.0

    def validate(*arguments):
        validations.append(arguments)
        return validation_loss(*arguments)

    validations, validation_loss = [], loop.validation_loss
    monkeypatch.setattr(loop, "validation_loss", validate)
    monkeypatch.setattr("galore_fp8.training.guards._WINDOW", 3)
    monkeypatch.setattr("galore_fp8.training.guards.statistics.fmean", lambda losses: 50.0)  # a level loss
    monkeypatch.setattr("galore_fp8.training.step.learning_rate", ruin_once)
    with pytest.raises(TrainingError, match=f"has diverged by step {end}:"):
        loop.train(small_config(tmp_path, "train.steps=50", "checkpoint.every=4", NO_DECAY))
    assert len(validations) <= 3 and divergence(tmp_path / "run")


def bad_output(run):
    spoil_layer(run, lambda run: coming_step(run) > 2)


def bad_weight(run, value=math.inf):
    run.model.model.layers[1].mlp.up_proj.weight.data[0, 0] = value


def bad_gradient(run):
    run.model.model.layers[0].input_layernorm.weight.register_hook(lambda grad: grad * math.nan)


@pytest.mark.parametrize(
    ("spoil", "limit", "message"),
    [
        (bad_output, 3, "up to step 5; .* the output of model.layers.1"),
        (bad_output, 1, "up to step 3; .* the output of model.layers.1"),
        (bad_weight, 3, "up to step 3; .* the weight model.layers.1.mlp.up_proj"),
        (lambda run: bad_weight(run, -math.inf), 1, "the weight model.layers.1.mlp.up_proj"),
        (lambda run: bad_weight(run, math.nan), 1, "the weight model.layers.1.mlp.up_proj"),
        (bad_gradient, 3, "up to step 3; .* the gradient of model.layers.0.input_layernorm"),
    ],
)
def test_several_in_a_row_stop_the_run_and_name_the_place(spoil, limit, message, tmp_path, monkeypatch):
    with pytest.raises(TrainingError, match=message):
        train_spoilt(monkeypatch, small_config(tmp_path, EAGER, f"guard.max_non_finite={limit}"), spoil)
    assert not (tmp_path / "run" / "result.json").exists()


def admitted(guard, losses):
    return [bool(guard.admit(torch.tensor(loss), torch.tensor(1.0))) for loss in losses]


def new_guard(spike_factor):
    return Guard(GuardConfig(spike_factor=spike_factor), torch.device("cpu"))


def test_spikes_are_skipped_only_on_request_and_not_for_ever():
    losses = [2.0] * 25 + [9.0, math.nan, 2.0] + [4.0] * 20
    assert admitted(new_guard(None), losses) == [not math.isnan(loss) for loss in losses]
    verdicts = admitted(new_guard(1.5), losses)
    assert verdicts[:29] == [True] * 25 + [False, False, True, False]
    assert verdicts[-1]


def test_a_restored_guard_knows_the_usual_loss():
    guard, restored = new_guard(1.5), new_guard(1.5)
    admitted(guard, [2.0] * 25)
    restored.load_state_dict(json.loads(json.dumps(guard.state_dict())))
    assert admitted(restored, [9.0]) == [False]
    assert admitted(new_guard(1.5), [9.0]) == [True]
