"""What one card can show: NCCL with one rank, two gloo ranks that share it, and exact resumes in FP8."""

import pytest
import torch

from galore_fp8.training.build import build
from galore_fp8.training.folder import read_metrics
from galore_fp8.training.parallel import World
from galore_fp8.training.step import Stepper
from tests.support.ranks import run_ranks
from tests.support.small_runs import (
    assert_identical,
    local_state,
    saved_state,
    small_config,
    small_run,
    train_and_resume,
)

pytestmark = pytest.mark.gpu

# Real text, so that the loss falls; whole blocks on two ranks; one set of shapes, so kernels compile once.
ON_TEXT = {
    "data.path": None, "model.vocab_size": None, "model.hidden_size": 256, "model.intermediate_size": 512,
    "model.num_hidden_layers": 2, "model.num_key_value_heads": 4, "optim.rank": 64, "optim.lr": 2e-3,
    "train.seq_len": 128, "train.eval_sequences": 2, "train.steps": 8,
}  # fmt: skip


def beside_a_lone_process(settings):
    run = small_run(settings)
    alone = build(
        small_config(settings | {"parallel.strategy": "ddp", "train.cuda_graph": False}),
        World(run.world.device),
    )
    rows = [[stepper(step).read() for step in range(1, 9)] for stepper in (Stepper(run), Stepper(alone))]
    return {"backend": str(torch.distributed.get_backend()), "rows": rows, "state": local_state(run)}


@pytest.mark.parametrize("precision, limit", [("fp32", 5e-3), ("fp8", 5e-2)])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("size", [1, 2])
def test_ranks_train_as_a_lone_process_does(size, strategy, precision, limit):
    settings = ON_TEXT | {"parallel.strategy": strategy, "precision": precision}
    ranks = run_ranks(size, beside_a_lone_process, settings, gpu=True)
    assert ranks[0]["backend"] == ("nccl" if size <= torch.cuda.device_count() else "gloo")
    ours, alone = ranks[0]["rows"]
    assert ours[-1]["loss"] < ours[0]["loss"] - 1
    assert ours[0]["grad_norm"] == pytest.approx(alone[0]["grad_norm"], rel=limit)
    assert [row["loss"] for row in ours] == pytest.approx([row["loss"] for row in alone], abs=limit)
    if strategy == "ddp":
        assert_identical(ranks[0]["state"], ranks[-1]["state"])


@pytest.mark.parametrize("dtype", ["bf16", "8bit"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_resume_in_fp8_is_bit_exact(tmp_path, strategy, dtype):
    """Across refreshes, with stochastic rounding and 8-bit moments; under ddp, through a CUDA graph."""
    settings = ON_TEXT | {"parallel.strategy": strategy, "precision": "fp8", "deterministic": True}
    settings |= {
        "model.dtype": dtype,
        "optim.moments": "8bit",
        "optim.track_drift": True,
        "checkpoint.every": 5,
    }
    run_ranks(0, train_and_resume, tmp_path, settings, gpu=True)
    assert_identical(saved_state(tmp_path / "resumed"), saved_state(tmp_path / "whole"))
    whole, resumed = (read_metrics(tmp_path / name) for name in ("whole", "resumed"))
    assert resumed[:5] == whole[:5]
    assert [row["loss"] for row in resumed] == [row["loss"] for row in whole]
