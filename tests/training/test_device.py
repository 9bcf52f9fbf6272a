"""Machines whose GPU cannot be used. The card is a file of the test's, and what torch says of it a mock."""

from unittest import mock

import pytest
import torch

from galore_fp8.cli.main import main
from galore_fp8.kernels.dispatch import Tier, force_tier
from galore_fp8.training import device
from galore_fp8.training.loop import train
from tests.support.runs import small_config, small_overrides

OLD_DRIVER = RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")
CPU_BUILD = AssertionError("Torch not compiled with CUDA enabled")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train(small_config(folder, "train.steps=1"))
    return folder / "run"


@pytest.fixture
def card(tmp_path, monkeypatch):
    """Stands for torch.cuda.current_device, which starts CUDA."""
    (tmp_path / "nvidia3").touch()
    monkeypatch.setattr(device, "_DEVICE_FILES", tmp_path)
    for name in ("CUDA_VISIBLE_DEVICES", "ACCELERATE_USE_CPU", "CC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "current_device", mock.Mock(return_value=0))
    with force_tier(Tier.HOPPER):
        yield torch.cuda.current_device


@pytest.mark.parametrize("command", ["train", "smoke", "eval", "bench gemm", "bench training"])
@pytest.mark.parametrize("fault", [OLD_DRIVER, CPU_BUILD, "C compiler"], ids=["driver", "build", "compiler"])
def test_every_command_stops_and_names_the_cause(
    trained, card, command, fault, tmp_path, monkeypatch, capsys
):
    if isinstance(fault, Exception):
        card.side_effect = fault
    else:
        monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    more = {"train": small_overrides(tmp_path), "eval": [str(trained)]}.get(command, [])
    assert main([*command.split(), *more]) == 2
    assert str(fault) in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    "setting", ["CUDA_VISIBLE_DEVICES=", "CUDA_VISIBLE_DEVICES=-1", "ACCELERATE_USE_CPU=true"]
)
def test_the_user_can_ask_for_the_cpu(card, setting, monkeypatch):
    card.side_effect = OLD_DRIVER
    monkeypatch.setenv(*setting.split("="))
    assert device.choose_device() == torch.device("cpu")


def test_a_machine_without_a_card_takes_the_cpu(card, tmp_path):
    (tmp_path / "nvidia3").rename(tmp_path / "nvidiactl")
    assert device.choose_device() == torch.device("cpu")


def test_python_h_is_needed_wherever_the_compiler_finds_it(card, tmp_path, monkeypatch):
    monkeypatch.setattr(device.sysconfig, "get_path", lambda *_: str(tmp_path / "nowhere"))
    for name in ("CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ValueError, match=r"Python\.h"):
        device.choose_device()
    (tmp_path / "Python.h").touch()
    monkeypatch.setenv("CPATH", str(tmp_path))
    assert device.choose_device() == torch.device("cuda", 0)
