import json

import pytest
import torch

from galore_fp8.cli.bench import format_rows
from galore_fp8.cli.main import main
from galore_fp8.tools.bench import fp8, overlap, timing
from galore_fp8.tools.bench.timing import compare, measure

CPU = torch.device("cpu")
ONES = torch.ones(4)


@pytest.mark.parametrize("name", ["gemm", "weight_gradient", "grouped", "quantize", "experts"])
def test_the_command_prints_and_saves_each_case(on_the_cpu, name, tmp_path, capsys):
    assert main(["bench", name, "--quick", "--out", str(tmp_path / "new folder")]) == 0
    record = json.loads((tmp_path / "new folder" / f"{name}.json").read_text())
    assert (record["version"], record["device"], record["notes"]) == (1, "CPU", [])
    assert torch.__version__.startswith(record["versions"]["torch"])
    printed = capsys.readouterr().out
    assert record["rows"]
    for row in record["rows"]:
        assert row["case"] in printed
        assert row["ours"] in row["seconds"] and min(row["seconds"].values()) > 0


@pytest.mark.gpu
def test_the_gemm_is_timed_beside_held_sms(monkeypatch):
    monkeypatch.setattr(overlap, "SHAPES", [(256, 256, 256)])
    rows = overlap.bench_overlap(torch.device("cuda"))
    assert [set(row["seconds"]) for row in rows] == [{"ours", "unspared", "alone"}] * len(overlap.HELD_SMS)


def test_a_failed_benchmark_costs_only_its_own_figures(on_the_cpu, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(fp8, "blockwise_gemm", lambda a, b, out: out)
    assert main(["bench", "gemm", "quantize", "--out", str(tmp_path)]) == 1
    assert "the result of ours is off by nan" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["quantize.json"]


def test_a_time_lost_in_noise_gives_no_figure(on_the_cpu, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(timing, "compare", lambda calls, **_: dict.fromkeys(calls, 1e-3) | {"ours": 0.0})
    assert main(["bench", "gemm", "--quick", "--out", str(tmp_path)]) == 0
    record, lines = json.loads((tmp_path / "gemm.json").read_text()), capsys.readouterr().out.splitlines()
    cells = next(line for line in lines if record["rows"][0]["case"] in line).split()
    assert set(cells[cells.index("noise") + 1 :]) == {"-"}
    [note] = record["notes"]
    assert "another process" in note and f"note: {note}" in lines


def test_training_takes_its_own_arguments(capsys):
    assert main(["bench", "training", "no_such_workload"]) == 2
    assert "workload" in capsys.readouterr().err.replace("no_such_workload", "")


def test_an_unknown_benchmark(capsys):
    assert main(["bench", "gem"]) == 2
    assert "unknown benchmark 'gem'; choose from gemm," in capsys.readouterr().err


def test_a_wrong_or_failing_peer_is_reported_and_left_out():
    contenders = {"ours": ONES.clone, "wrong": ONES.neg, "failing": lambda: 1 / 0, "bf16": ONES.bfloat16}
    with pytest.warns(UserWarning) as caught:
        row = measure("case", contenders, ONES, peers=("wrong", "failing"))
    assert [str(warning.message).split(":")[0] for warning in caught] == [
        "wrong is skipped",
        "failing is skipped",
    ]
    assert (list(row["seconds"]), row["peer"]) == (["ours", "bf16"], "bf16")


def test_only_optional_contenders_may_fail():
    with pytest.raises(ZeroDivisionError):
        compare({"ours": lambda: 1 / 0}, device=CPU, optional=["peer"])


def test_tables_give_rates_ratios_and_their_geometric_mean():
    rows = [
        {"case": "a", "seconds": {"us": 1e-3, "x": 4e-3, "y": 2e-3}, "peer": "y", "flops": 1e12, "kept": 0.5},
        {"case": "b", "seconds": {"us": 2.0, "x": 2.0}, "peer": "x", "flops": 1e12},
    ]
    lines = [
        " ".join(line.split()) for line in format_rows([row | {"ours": "us"} for row in rows]).splitlines()
    ]
    assert lines[0] == "case time TFLOP/s kept vs x vs y vs peer"
    assert lines[2:] == [
        "a 1.00 ms 1000 0.5 4.000x 2.000x 2.000x",
        "b 2.00 s 0.5 - 1.000x - 1.000x",
        "geometric mean 2.000x 2.000x 1.414x",
        "least 1.000x 2.000x 1.000x",
    ]


@pytest.mark.gpu
def test_the_graphs_really_run_each_contender():
    count = torch.zeros((), device="cuda")
    seconds = compare({"add": lambda: count.add_(1), "wait": lambda: torch.cuda._sleep(10**7)}, rounds=20)
    assert count > 20 and seconds["wait"] > 0


@pytest.mark.gpu
def test_a_call_that_seems_quicker_than_nothing_has_no_time(monkeypatch):
    count, samples = torch.zeros((), device="cuda"), iter([4.0, 5.0, 7.0, 5.0])  # each, then the evictions
    monkeypatch.setattr(timing.Graph, "seconds", lambda _: next(samples))
    assert compare({"lost": count.neg_, "kept": count.neg_}, rounds=1) == {"lost": 0.0, "kept": 2.0}
