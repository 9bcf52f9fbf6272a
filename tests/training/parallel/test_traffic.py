"""What crosses the wire, when, and who computes the bases."""

import functools
import re
from pathlib import Path

import pytest

from galore_fp8.training.parallel import ddp
from galore_fp8.training.step import Stepper
from tests.support.ranks import run_ranks
from tests.support.small_runs import DDP, FSDP, losses, small_run

GAP = 200
# The 7B at rank 1024 with widths over 32 and an eighth of the layers. This vocabulary keeps the share of the
# embedding and the head, so the bytes stand in the 7B's ratios, but for the norms' 0.1%.
LIKE_THE_7B = {
    "model.hidden_size": 128, "model.intermediate_size": 344, "model.num_hidden_layers": 4,
    "model.num_key_value_heads": 4, "model.vocab_size": 125, "optim.rank": 32, "optim.update_proj_gap": GAP,
    "optim.cohorts": 8, "train.micro_batch_size": 1, "train.batch_size": 2, "train.seq_len": 2,
    "optim.rule": "adam",  # Under FSDP, the orthogonal rule sends sums of its own.
}  # fmt: skip


def bytes_written():
    """By this process to any file or socket, as the kernel counts them."""
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


def traffic(settings, steps):
    run = small_run(LIKE_THE_7B | settings)
    stepper = Stepper(run)
    losses(stepper, [1])
    counted, written = run.parallel.bytes_sent, bytes_written()
    losses(stepper, range(2, 2 + steps))
    return {
        "counted": (run.parallel.bytes_sent - counted) / steps,
        "written": (bytes_written() - written) / steps,
        "model": sum(param.numel() * param.element_size() for param in run.model.parameters()),
    }


def schedule():
    """The events of one step of two micro-batches, and how many bases this rank finds in nine steps."""
    found, events, find = [], [], ddp.find_bases
    ddp.find_bases = lambda request: found.extend(request.seeds) or find(request)
    run = small_run(DDP)
    stepper, reduce = Stepper(run), run.parallel.wire.all_reduce
    losses(stepper, [1])
    run.model.model.embed_tokens.weight.register_post_accumulate_grad_hook(lambda _: events.append("done"))
    run.parallel.wire.all_reduce = lambda x, **options: events.append(tuple(x.shape)) or reduce(x, **options)
    losses(stepper, [2])
    one_step = list(events)
    losses(stepper, range(3, 10))
    return {"events": one_step, "seeds": found}


def measure():
    return {
        "projected": traffic(DDP, GAP),
        "adamw": traffic(DDP | {"optim.method": "adamw"}, 1),
        "fsdp projected": traffic(FSDP, 1),
        "fsdp full": traffic(FSDP | {"optim.gradient": "full"}, 1),
        "schedule": schedule(),
    }


@functools.cache
def measured():
    return run_ranks(2, measure)


def mean(case, field):
    return sum(rank[case][field] for rank in measured()) / 2


def test_plain_ddp_sends_the_model_once_a_step_on_two_ranks():
    assert mean("adamw", "counted") == mean("adamw", "model")


def test_projected_ddp_sends_under_three_tenths_of_that_with_refreshes():
    matrices, plain, bases = 4 * (4 * 128 + 3 * 344) * 128, (2 * 125 + 9) * 128, 28 * 32 * 128
    # A basis is broadcast, which costs half as much as an all-reduce.
    elements = matrices / 4 + plain + (matrices * 3 / 4 + bases / 2) / GAP
    assert mean("projected", "counted") == pytest.approx(4 * elements)
    assert mean("projected", "counted") <= 0.3 * mean("adamw", "counted")
    assert mean("projected", "written") <= 0.3 * mean("adamw", "written")


@pytest.mark.parametrize("case", ["projected", "adamw"])
def test_the_count_is_what_the_kernel_saw_less_the_headers(case):
    assert mean(case, "counted") <= mean(case, "written") <= 1.05 * mean(case, "counted")


def test_fsdp_gathers_the_inner_layers_twice_and_scatters_only_the_low_rank_gradients():
    matrices, norms = 4 * 4 * (4 * 128 * 128 + 3 * 128 * 344), 4 * 9 * 128
    # The embedding and the head are padded by a row each, to an even number. Two layers stay for the turn.
    tables, gradient_norm = 4 * 2 * 126 * 128, 8
    assert (
        mean("fsdp full", "counted") == (2 * (matrices + tables) + matrices / 2) / 2 + norms + gradient_norm
    )
    assert mean("fsdp full", "counted") - mean("fsdp projected", "counted") == matrices * 3 / 4 / 2


def test_gradients_leave_once_a_step_while_the_last_backward_runs():
    events = measured()[0]["schedule"]["events"]
    layer = [(32, 8), (8, 32), (8, 32), (32, 8), (48, 8), (48, 8), (8, 48)]
    assert events == ["done", (97, 32), *layer * 3, "done", (97, 32), (7 * 32,)]


def test_each_basis_is_found_once_and_the_ranks_share_the_work():
    first, second = (rank["schedule"]["seeds"] for rank in measured())
    # 21 matrices at the first step, and each twice more.
    assert len(first + second) == len(set(first + second)) == 3 * 21
    assert abs(len(first) - len(second)) <= 1
