"""SMs are left free while collectives may run, and only then."""

import dataclasses
from unittest import mock

import torch

from galore_fp8.kernels.dispatch import free_multiprocessors, multiprocessors
from galore_fp8.kernels.gemm import blockwise
from galore_fp8.training.step import Stepper
from tests.support.ranks import run_ranks
from tests.support.small_runs import DDP, FSDP, small_run

CPU = torch.device("cpu")
TWO_BY_TWO = {
    "precision": "fp8",
    "model.num_hidden_layers": 2,
    "train.micro_batch_size": 1,
    "train.batch_size": 4,
}


def spared():
    return multiprocessors(CPU) - free_multiprocessors(CPU)


def spared_by_each_gemm(settings):
    run = small_run(TWO_BY_TWO | settings)
    run.parallel.world = dataclasses.replace(run.world, collective_sms=16)
    stepper, seen, real = Stepper(run), [], blockwise.gemm_reference
    stepper(1).read()
    with mock.patch.object(
        blockwise, "gemm_reference", lambda problem: (seen.append(spared()), real(problem))
    ):
        stepper(2).read()
    return seen, spared()


def both_strategies():
    return spared_by_each_gemm(DDP), spared_by_each_gemm(FSDP)


def test_ddp_spares_them_once_a_layer_has_left_and_fsdp_throughout():
    (ddp, after_ddp), (fsdp, after_fsdp) = run_ranks(2, both_strategies)[0]
    assert ddp == sorted(ddp) and set(ddp) == {0, 16}
    assert ddp.count(16) < len(ddp) / 4  # one layer's backward, of one micro-batch
    assert set(fsdp) == {16} and after_ddp == after_fsdp == 0
