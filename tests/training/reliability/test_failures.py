"""Real signals, deaths and bad values, at one rank of a running job."""

import re
import resource
import signal
import time

import pytest
import torch

from galore_fp8.training import loop
from galore_fp8.training.build import build
from galore_fp8.training.checkpoint import find_checkpoint
from galore_fp8.training.folder import read_metrics
from galore_fp8.training.parallel import join_world
from galore_fp8.training.signals import StopSignals
from galore_fp8.training.step import Stepper
from tests.support.ranks import Ranks, run_ranks
from tests.support.small_runs import DDP, FSDP, assert_identical, command, local_state, saved_state, small_run

BRIEF = {"train.micro_batch_size": 4, "model.num_hidden_layers": 2, "optim.warmup": 0}
ENDLESS = BRIEF | {"train.steps": 10**6, "checkpoint.every": 0}


def has_steps(folder, count=2):
    return lambda: len(read_metrics(folder)) >= count


def finish(size, folder, settings):
    with Ranks(size, command, folder, settings) as ranks:
        assert not any(ranks.exit_codes()), ranks.output()
        return ranks.output()


@pytest.mark.parametrize(
    "size, strategy, target, number",
    [(0, DDP, 0, signal.SIGINT), (2, DDP, 1, signal.SIGTERM), (2, FSDP, 0, signal.SIGINT)],
)
def test_a_signal_to_one_rank_makes_all_save_and_exit(tmp_path, size, strategy, target, number):
    stopped, whole = tmp_path / "stopped", tmp_path / "whole"
    with Ranks(size, command, stopped, ENDLESS | strategy) as ranks:
        ranks.wait_for(has_steps(stopped))
        ranks.signal(target, number)
        assert not any(ranks.exit_codes()), ranks.output()
        assert number.name in ranks.output()
    step = find_checkpoint(stopped).step
    assert step == read_metrics(stopped)[-1]["step"]
    settings = BRIEF | strategy | {"train.steps": step + 2}
    assert f"after step {step}" in finish(size, stopped, settings)
    finish(size, whole, settings)
    assert_identical(saved_state(stopped), saved_state(whole))


def ignore_the_request(ready):
    with StopSignals(join_world()):
        ready.touch()
        time.sleep(600)


def test_a_second_ctrl_c_interrupts_but_an_echo_of_the_first_does_not(tmp_path):
    with Ranks(0, ignore_the_request, tmp_path / "ready") as ranks:
        ranks.wait_for((tmp_path / "ready").exists)
        for pause in (0.05, 3):
            ranks.signal(0, signal.SIGINT)
            time.sleep(pause)
        assert ranks.processes[0].is_alive()
        ranks.signal(0, signal.SIGINT)
        assert ranks.exit_codes() == [1] and "KeyboardInterrupt" in ranks.output()


@pytest.mark.parametrize("strategy, victim", [(DDP, 0), (FSDP, 1)])
def test_a_dead_rank_ends_the_others(tmp_path, strategy, victim):
    with Ranks(2, command, tmp_path, ENDLESS | strategy | {"checkpoint.every": 1}) as ranks:
        ranks.wait_for(has_steps(tmp_path, 4))
        ranks.signal(victim, signal.SIGKILL)
        assert all(ranks.exit_codes())
    assert find_checkpoint(tmp_path).step >= 2


def test_a_frozen_rank_ends_the_others_after_the_timeout(tmp_path):
    with Ranks(2, command, tmp_path, ENDLESS | {"parallel.timeout_minutes": 0.1}) as ranks:
        ranks.wait_for(has_steps(tmp_path))
        ranks.signal(1, signal.SIGSTOP)
        ranks.processes[0].join(120)
        assert ranks.processes[0].exitcode == 1 and re.search("Timed out|timeout caused", ranks.output())


def test_a_second_job_in_the_folder_is_refused_on_all_its_ranks(tmp_path):
    with Ranks(0, command, tmp_path, ENDLESS) as first:
        first.wait_for(has_steps(tmp_path))
        with Ranks(2, command, tmp_path, ENDLESS) as second:
            assert second.exit_codes() == [2, 2] and "another run is using" in second.output()
        first.wait_for(has_steps(tmp_path, len(read_metrics(tmp_path)) + 1))


def command_with_little_room(folder, settings):
    if join_world().rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**14, 2**14))
    command(folder, settings)


def test_a_write_that_fails_on_one_rank_stops_all_and_loses_nothing(tmp_path):
    finish(2, tmp_path, BRIEF | {"train.steps": 2})
    with Ranks(2, command_with_little_room, tmp_path, BRIEF | {"train.steps": 3}) as ranks:
        assert ranks.exit_codes() == [1, 1]
        assert "error: cannot save step 3" in ranks.output() and "Traceback" not in ranks.output()
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step_00000002"]
    assert find_checkpoint(tmp_path).step == 2


def poison(layer):
    return layer.register_forward_hook(lambda module, args, output: (output[0] * torch.nan, output[1]))


def take_a_bad_step():
    """Step 3 refreshes a cohort, and on rank 1 alone it is not finite."""
    results = []
    for settings in (DDP, FSDP, FSDP | {"optim.gradient": "full", "optim.residual": True}):
        run = small_run(BRIEF | settings | {"optim.moments": "8bit", "optim.carry_moments": True})
        stepper = Stepper(run)
        applied = [stepper(step).read()["applied"] for step in (1, 2)]
        assert run.optimizer.refresh_due
        before = local_state(run)
        hook = poison(run.model.model.layers[0]) if run.world.rank == 1 else None
        applied.append(stepper(3).read()["applied"])
        after = local_state(run)
        if hook:
            hook.remove()
        results.append((before, after, [*applied, stepper(4).read()["applied"]]))
    return results


def test_a_non_finite_step_on_one_rank_changes_nothing_on_any():
    for rank in run_ranks(2, take_a_bad_step):
        for before, after, applied in rank:
            assert_identical(before, after)
            assert applied == [1, 1, 0, 1]


def command_that_goes_bad(folder, settings):
    def build_poisoned(*arguments):
        run = build(*arguments)
        if run.world.rank == 1:
            poison(run.model.model.layers[1])
        return run

    loop.build = build_poisoned
    command(folder, settings)


@pytest.mark.parametrize("strategy", [DDP, FSDP])
def test_several_in_a_row_stop_all_ranks_and_all_name_the_layer(tmp_path, strategy):
    with Ranks(2, command_that_goes_bad, tmp_path, ENDLESS | strategy | {"guard.max_non_finite": 3}) as ranks:
        assert ranks.exit_codes() == [1, 1]
        assert ranks.output().count("the first bad value is in the output of model.layers.1") == 2
    assert [row["skipped_steps"] for row in read_metrics(tmp_path)] == [1, 2, 3]
