"""A resumed run is the run that was never stopped; and under other ranks, nearly so."""

import shutil

import pytest
import torch

from galore_fp8.training.checkpoint import Checkpoints, find_checkpoint
from galore_fp8.training.folder import read_metrics
from galore_fp8.training.loop import train
from galore_fp8.training.step import Stepper
from tests.support.ranks import run_ranks
from tests.support.small_runs import (
    DDP,
    FSDP,
    assert_identical,
    decoded_state,
    losses,
    saved_state,
    small_config,
    small_run,
)

# Everything that draws random numbers or keeps state of its own.
STOCHASTIC = {
    "precision": "bf16", "model.dtype": "bf16", "optim.moments": "8bit", "optim.carry_moments": True,
    "optim.schedule": "cosine", "guard.spike_factor": 2.0,
}  # fmt: skip
ADAM = {"optim.rule": "adam"}
MUON = {"optim.rule": "muon", "optim.rank": "full", "model.intermediate_size": 45}  # cut unevenly
SHALLOW = {"model.num_hidden_layers": 1}
# The MLP's last matrix is cut by columns, into five blocks of which one is partial.
EIGHT_BITS = {
    "precision": "fp8", "model.dtype": "8bit", "model.intermediate_size": 530, "model.num_key_value_heads": 4,
    "optim.rule": "orthogonal", "optim.moments": "8bit", "optim.track_drift": True, "optim.lean": True,
}  # fmt: skip
EXACT = {
    (0, "8 bits"): STOCHASTIC | EIGHT_BITS,
    (2, "ddp 8 bits"): STOCHASTIC | EIGHT_BITS | DDP | {"optim.track_drift": False},
    (2, "fsdp 8 bits"): STOCHASTIC | EIGHT_BITS | FSDP,
    (0, "fp8"): STOCHASTIC | {"precision": "fp8"},
    (0, "adam"): STOCHASTIC | ADAM,
    (0, "stripes"): {"optim.rule": "orthogonal", "optim.residual": True, "model.tie_word_embeddings": True},
    (0, "residual"): STOCHASTIC | ADAM | {"optim.gradient": "full", "optim.residual": True},
    (2, "ddp"): STOCHASTIC | DDP,
    (2, "fsdp"): STOCHASTIC | FSDP | ADAM,
    (2, "fsdp adamw"): STOCHASTIC | FSDP | {"optim.method": "adamw"},
    (2, "fsdp muon"): STOCHASTIC | FSDP | MUON,
}


def train_and_resume(home, size):
    """The second run starts from the first's checkpoint of step 4, and refreshes at once."""
    for name, settings in ((name, settings) for (ranks, name), settings in EXACT.items() if ranks == size):
        settings = SHALLOW | settings | {"train.steps": 8, "checkpoint.every": 4, "train.micro_batch_size": 4}
        whole, resumed = home / name / "whole", home / name / "resumed"
        train(small_config(settings | {"run_dir": str(whole)}))
        if not size or torch.distributed.get_rank() == 0:
            shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns("step_00000008", "result.json"))
        train(small_config(settings | {"run_dir": str(resumed)}))


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    home = tmp_path_factory.mktemp("exact")
    for size in (0, 2):
        run_ranks(size, train_and_resume, home, size)
    return home


@pytest.mark.parametrize("name", [name for _, name in EXACT])
def test_resuming_is_bit_exact(exact, name):
    whole, resumed = exact / name / "whole", exact / name / "resumed"
    assert_identical(saved_state(resumed), saved_state(whole))
    fields = ("step", "loss", "lr", "grad_norm", "val_loss", "tokens")
    rows = [[[row.get(field) for field in fields] for row in read_metrics(run)] for run in (whole, resumed)]
    assert rows[0] == rows[1] and len(rows[0]) == 8
    assert read_metrics(resumed)[:4] == read_metrics(whole)[:4]  # Timings too: those steps were not redone.
    assert find_checkpoint(resumed).extra["guard"] == find_checkpoint(whole).extra["guard"]


# Each loads what the one before it saved, and takes two more steps.
JOURNEY = [(2, FSDP), (2, DDP), (4, FSDP), (2, FSDP), (0, FSDP), (0, DDP), (0, FSDP)]
FLOATS = {
    "default": {},
    "muon": MUON,
    # R is square, so its shape does not say which way its lines run.
    "square muon": MUON | {"optim.rank": 32, "optim.proj_type": "left"},
    "8-bit weights": EIGHT_BITS,
}
CODED = {"8-bit adam": ADAM | {"optim.moments": "8bit"}, "8-bit muon": MUON | {"optim.moments": "8bit"}}


def travel(home, legs):
    results = []
    for leg in legs:
        results.append({})
        for name, settings in (FLOATS | CODED).items():
            run = small_run(SHALLOW | JOURNEY[leg][1] | settings)
            store = Checkpoints(home / name, run.parallel)
            if saved := store.latest():
                store.restore(saved)
            loaded = decoded_state(run)
            taken = losses(Stepper(run), [2 * leg + 1, 2 * leg + 2])
            store.save(2 * leg + 2, {})
            store.wait()
            results[-1][name] = {"loaded": loaded, "losses": taken, "saved": decoded_state(run)}
    return results


def stay(name):
    return losses(Stepper(small_run(SHALLOW | FLOATS[name])), range(1, 2 * len(JOURNEY) + 1))


@pytest.fixture(scope="module")
def journey(tmp_path_factory):
    home = tmp_path_factory.mktemp("journey")
    stages = [[0, 1], [2], [3], [4, 5, 6]]
    return [leg for legs in stages for leg in run_ranks(JOURNEY[legs[0]][0], travel, home, legs)[0]]


@pytest.mark.parametrize("name", FLOATS)
@pytest.mark.parametrize("leg", range(1, len(JOURNEY)))
def test_a_checkpoint_loads_under_other_ranks_and_strategies(journey, leg, name):
    assert_identical(journey[leg][name]["loaded"], journey[leg - 1][name]["saved"])


@pytest.mark.parametrize("name", CODED)
@pytest.mark.parametrize("leg", range(1, len(JOURNEY)))
def test_8_bit_moments_cross_shardings_within_their_rounding(journey, leg, name):
    loaded, saved = journey[leg][name]["loaded"], journey[leg - 1][name]["saved"]
    assert loaded.keys() == saved.keys()
    # v has at least 3 bits of mantissa. Only a change of the shards' bounds rounds at all.
    # Muon's codes never change, since no line is cut.
    for key, tensor in saved.items():
        limit = 2**-4 if "/exp_avg" in key and leg < 5 else 0
        assert (loaded[key].float() - tensor).norm() <= limit * tensor.float().norm(), key


@pytest.mark.parametrize("name", ["default", "muon"])
def test_a_run_that_changes_ranks_all_the_time_has_the_losses_of_one_that_stays(journey, name):
    moved = [loss for leg in journey for loss in leg[name]["losses"]]
    assert moved == pytest.approx(run_ranks(0, stay, name)[0], abs=1e-4)
