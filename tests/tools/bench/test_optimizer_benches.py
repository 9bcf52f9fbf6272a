import pytest
import torch

from galore_fp8.tools.bench import optimizer

CPU = torch.device("cpu")


def test_the_step_is_timed_in_every_form_and_plotted(tmp_path):
    rows = optimizer.bench_galore_step(CPU)
    assert len({(row["table"], row["case"]) for row in rows}) == 6
    assert all(set(row["seconds"]) == {"ours", "hybrid", "fused", "eager"} for row in rows)
    assert optimizer.plot_galore_step(rows, tmp_path).read_bytes().startswith(b"\x89PNG")


def test_a_step_that_writes_nothing_is_not_timed(monkeypatch):
    monkeypatch.setattr(optimizer, "galore_adam_step", lambda *tensors, **options: None)
    with pytest.raises(RuntimeError, match="ours is off by 1 "):
        optimizer.bench_galore_step(CPU)


def test_every_kind_of_matmul_has_its_peer():
    assert [row["peer"] for row in optimizer.bench_matmul(CPU)] == ["torch"] * len(optimizer.MATMULS)


def test_a_refresh_keeps_the_energy_of_the_svd():
    (row,) = optimizer.bench_refresh(CPU)
    assert 0.99 < row["energy_kept"] <= 1


def test_the_muon_step_is_timed_beside_torchs():
    (row,) = optimizer.bench_newton_schulz(CPU, quick=True)
    assert row["seconds"].keys() == {row["ours"], "torch.optim.Muon"} and row["matrices"] == 14
