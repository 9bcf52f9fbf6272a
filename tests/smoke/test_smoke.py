import functools
import multiprocessing

import pytest
import torch

from galore_fp8.cli.main import main
from galore_fp8.kernels.gemm import portable
from galore_fp8.kernels.update.momentum import unit_nesterov
from galore_fp8.kernels.update.normalize import line_norms
from galore_fp8.models import Architecture
from galore_fp8.smoke import (
    Check,
    checks,
    compile_ahead,
    gemms,
    helpers_that_fit,
    optimizer,
    preflight,
    run_check,
)
from galore_fp8.tools.bench.timing import compare
from tests.support.ranks import wait_until

# Ragged widths and grouped-query attention.
MODEL = Architecture(
    vocab_size=264, hidden_size=96, intermediate_size=136, num_hidden_layers=1, num_attention_heads=4,
    num_key_value_heads=2,
)  # fmt: skip
CPU = torch.device("cpu")


@pytest.fixture
def one_wrong_element(monkeypatch):
    sound = gemms.blockwise_gemm

    def faulty(*args, **options):
        out = sound(*args, **options)
        out[-1, -1] += 5
        return out

    monkeypatch.setattr(gemms, "blockwise_gemm", faulty)


@pytest.mark.parametrize("check", checks(fp8=True), ids=lambda check: check.kernel)
def test_every_kernel_passes(device, check, monkeypatch):
    monkeypatch.setattr(portable, "free_multiprocessors", lambda device: 2)  # fewer to interpret
    assert run_check(check, MODEL, True, device).fault is None


@pytest.mark.parametrize("check", checks(fp8=True), ids=lambda check: check.kernel)
def test_every_kernel_can_be_timed(real_device, check):
    probe = run_check(check, MODEL, True, real_device).probe
    # A graph of autograd's that outlived the first run would spoil the capture of a later one.
    assert all(actual.grad_fn is None for actual, _ in probe.results)
    assert list(compare({"probe": probe.call}, device=real_device, rounds=1)) == ["probe"]


def test_one_wrong_element_stops_the_trainer(one_wrong_element):
    with pytest.raises(RuntimeError, match="the gemm forward kernel is off by"):
        preflight(MODEL, "fp8", CPU)


def test_bf16_training_does_not_depend_on_fp8_kernels(one_wrong_element):
    preflight(MODEL, "bf16", CPU)


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (lambda weights, *args, **options: None, "is off by 1,"),
        (lambda weights, *args, **options: weights[0].fill_(torch.nan), "is off by nan"),
        (lambda *args, **options: 1 / 0, "raised ZeroDivisionError"),
    ],
    ids=["writes nothing", "writes NaN", "raises"],
)
def test_a_faulty_update_is_named(monkeypatch, faulty, message):
    monkeypatch.setattr(optimizer, "low_rank_update", faulty)
    with pytest.raises(RuntimeError, match=f"the low-rank update kernel {message}"):
        preflight(MODEL, "bf16", CPU)


@pytest.mark.parametrize(
    ("function", "faulty", "kernel"),
    [
        ("store_moments", lambda *args: None, "8-bit moments, recoded"),
        (
            "unit_nesterov",
            lambda grad, kept, *args, **options: unit_nesterov(
                grad, kept.clone() if isinstance(kept, torch.Tensor) else kept, *args, **options
            ),
            "nesterov momentum",
        ),
        ("rescale", lambda *args: None, "row and column norms"),
        ("line_norms", lambda *args: 2 * line_norms(*args), "row and column norms"),
    ],
    ids=["codes not written", "momentum not advanced", "not scaled", "norms too large"],
)
def test_a_fault_shows_in_its_own_check_alone(monkeypatch, function, faulty, kernel):
    monkeypatch.setattr(optimizer, function, faulty)
    assert [check.kernel for check in checks(False) if run_check(check, MODEL, False, CPU).fault] == [kernel]


def test_preflight_draws_no_random_numbers_from_the_run():
    before = torch.get_rng_state()
    preflight(MODEL, "fp8", CPU)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_command_lists_every_kernel_at_the_models_sizes(capsys):
    assert main(["smoke", "model.intermediate_size=136"]) == 0
    lines = capsys.readouterr().out.splitlines()[3:]
    assert len(lines) == len(checks(fp8=True))
    assert all(line.endswith(" ok") for line in lines)
    assert any("×136×128" in line for line in lines)


def test_the_command_fails_on_a_fault_and_still_checks_the_rest(one_wrong_element, capsys):
    assert main(["smoke"]) == 1
    out, err = capsys.readouterr()
    assert out.count("FAULT") == 4 and out.count(" ok") == len(checks(fp8=True)) - 4
    assert "error: the gemm weight gradient kernel is off by" in err


def test_a_failed_timing_loses_no_verdict(monkeypatch, capsys):
    def compare(contenders, **options):
        raise RuntimeError("capture failed\nand more")

    monkeypatch.setattr("galore_fp8.tools.bench.timing.compare", compare)
    assert main(["smoke", "precision=bf16"]) == 1
    out, err = capsys.readouterr()
    assert out.count(" ok") == len(checks(fp8=False))
    assert "error: the router kernel could not be timed: capture failed\n" in err


def test_a_time_lost_in_noise_is_neither_a_figure_nor_a_fault(monkeypatch, capsys):
    times = iter([0.0])
    monkeypatch.setattr("galore_fp8.tools.bench.timing.compare", lambda *_, **__: {"": next(times, 2e-5)})
    assert main(["smoke", "precision=bf16"]) == 0
    first, *others, warning = capsys.readouterr().out.splitlines()[3:]
    assert first.split()[-2:] == ["noise", "ok"]
    assert others and all(line.split()[-3:] == ["20.0", "µs", "ok"] for line in others)
    assert "another process" in warning


def test_kernels_are_timed_once_the_helpers_are_gone(monkeypatch):
    running = []

    def compare(contenders, **options):
        running.append(len(multiprocessing.active_children()))
        return {"": 1.0}

    monkeypatch.setattr("galore_fp8.smoke.helpers_that_fit", lambda device: 1)
    monkeypatch.setattr("galore_fp8.tools.bench.timing.compare", compare)
    assert main(["smoke", "precision=bf16"]) == 0
    assert running == [0] * len(checks(fp8=False))


def leave_a_mark(marker, inputs):
    marker.touch()


def test_helpers_run_their_checks_and_none_outlives_the_command(tmp_path, monkeypatch):
    marker = tmp_path / "reached"
    last = Check("mark", "optimizer", functools.partial(leave_a_mark, marker))
    monkeypatch.setattr("galore_fp8.smoke.checks", lambda fp8: [last, *checks(True)])
    with compile_ahead(MODEL, False, CPU, 1):
        assert len(multiprocessing.active_children()) == 1
        wait_until(marker.exists)
    with pytest.raises(KeyboardInterrupt), compile_ahead(MODEL, False, CPU, 2):
        raise KeyboardInterrupt
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(("cores", "free_gib", "helpers"), [(16, 79, 6), (16, 23, 1), (16, 5, 0), (2, 79, 1)])
def test_helpers_leave_the_checks_a_core_and_memory(monkeypatch, cores, free_gib, helpers):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(cores), raising=False)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_gib * 2**30, 80 * 2**30))
    assert helpers_that_fit(torch.device("cuda")) == helpers
