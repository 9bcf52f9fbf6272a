"""Joining the ranks, and leaving them."""

import logging
import os
import signal
import socket
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from galore_fp8.errors import TrainingError
from galore_fp8.training import monitor
from galore_fp8.training.loop import train
from galore_fp8.training.parallel import join_world, world
from tests.support.ranks import Ranks
from tests.support.small_runs import small_config

LAUNCHED = {"WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "4"}
LAUNCHED |= {"MASTER_ADDR": "first-node", "MASTER_PORT": "29500"}


@pytest.fixture
def joining(monkeypatch):
    """Rank 3 of 4 with four GPUs, where nothing connects. Returns the mock of accelerate's PartialState."""
    for name, value in LAUNCHED.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("NCCL_MAX_CTAS", "")  # so that what joining sets is undone
    monkeypatch.delenv("NCCL_MAX_CTAS")
    state = mock.Mock(return_value=SimpleNamespace(num_processes=4, process_index=3))
    monkeypatch.setattr("accelerate.state.PartialState", state)
    cuda = mock.Mock(**{"device_count.return_value": 4})
    monkeypatch.setattr(world, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(world, "choose_device", lambda: torch.device("cuda", *cuda.set_device.call_args.args))
    monkeypatch.setattr(world, "dist", mock.Mock())
    monkeypatch.setattr(world, "atexit", mock.Mock())
    monkeypatch.setattr(world, "_join_launched", world._join_launched.__wrapped__)
    return state


@pytest.mark.parametrize(("cards", "backend", "index"), [(4, "nccl", 3), (2, "gloo", 1)])
def test_the_log_names_the_backend_and_any_sharing_of_gpus(joining, caplog, cards, backend, index):
    world.torch.cuda.device_count.return_value = cards
    with caplog.at_level(logging.INFO, "galore_fp8"):
        assert join_world().device == torch.device("cuda", index)
    assert joining.call_args.kwargs["backend"] == backend and f"joined by {backend}" in caplog.text
    assert ("4 ranks share 2 visible GPU" in caplog.text) == (cards == 2)


@pytest.mark.parametrize(
    ("cards", "given", "limit", "spared"),
    [(4, None, "16", 16), (4, "8", "8", 8), (4, "64", "64", 32), (2, None, None, 0)],
)
def test_nccl_is_held_to_the_sms_that_it_is_left(joining, monkeypatch, cards, given, limit, spared):
    world.torch.cuda.device_count.return_value = cards
    if given:
        monkeypatch.setenv("NCCL_MAX_CTAS", given)
    assert (join_world().collective_sms, os.environ.get("NCCL_MAX_CTAS")) == (spared, limit)


@pytest.mark.parametrize("name", ["LOCAL_RANK", "RANK", "MASTER_ADDR", "MASTER_PORT"])
def test_half_a_launchers_variables_are_refused(joining, name, monkeypatch):
    monkeypatch.delenv(name)
    with pytest.raises(ValueError, match=f"WORLD_SIZE=4 is set without {name}:"):
        join_world()


def test_a_node_whose_name_is_loopback_is_told_to_name_its_interface(joining, monkeypatch):
    addresses = {socket.gethostname(): "127.0.1.1", "first-node": "192.0.2.1"}
    monkeypatch.setattr(socket, "gethostbyname", addresses.get)
    assert join_world().size == 4  # on one node
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="GLOO_SOCKET_IFNAME"):
        join_world()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    assert join_world().size == 4


def test_side_groups_that_cannot_meet_name_the_variable(joining, monkeypatch):
    monkeypatch.delenv("LOCAL_WORLD_SIZE")
    world.dist.new_group.side_effect = RuntimeError("Gloo connectFullMesh failed")
    with pytest.raises(TrainingError, match=r"GLOO_SOCKET_IFNAME.*connectFullMesh"):
        join_world()


def leave_as_nccl_does():
    """Its groups end only once every rank ends them."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    world._LEAVE_SECONDS = 2
    with mock.patch("torch.distributed.destroy_process_group", torch.distributed.barrier):
        world._leave()


def train_with_a_slow_wandb(folder):
    monitor.Wandb = mock.Mock(**{"return_value.close.side_effect": lambda failed: time.sleep(4)})
    train(small_config({"run_dir": str(folder), "train.steps": 1, "logger.backend": "wandb"}))
    assert monitor.Wandb.return_value.close.called == (os.environ["RANK"] == "0")
    leave_as_nccl_does()


def test_the_ranks_wait_while_the_first_closes_wandb(tmp_path):
    with Ranks(2, train_with_a_slow_wandb, tmp_path) as ranks:
        assert ranks.exit_codes() == [0, 0], ranks.output()


def fail_while_the_other_is_stuck():
    if join_world().is_main:
        time.sleep(600)
    leave_as_nccl_does()


def test_a_rank_that_failed_ends_though_the_others_never_leave():
    with Ranks(2, fail_while_the_other_is_stuck) as ranks:
        ranks.processes[1].join(120)
        assert ranks.processes[1].exitcode == -signal.SIGALRM
