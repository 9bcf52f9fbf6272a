from galore_fp8.cli.main import main
from galore_fp8.tools.bench.timing import whole_run
from galore_fp8.tools.bench.training import races, results


def run(contender, loss, seconds, *overrides, gib=4.0):
    row = {"workload": " ".join(["quality", *overrides]), "contender": contender, "device": "A"}
    return row | whole_run(1, [seconds], loss) | {"status": "ok", "allocated_gib": gib, "reserved_gib": gib}


ROWS = [
    run("compiled", 3.10, 100.0, gib=9.0),
    run("compiled", 3.00, 100.0, "optim.scale=0.01", gib=9.0),
    run("torchao_muon", 2.80, 120.0, gib=7.0),
    run("default", 2.90, 80.0),
    run("default", 3.00, 60.0, "train.steps=975"),
    run("default", 3.05, 40.0, "train.steps=650"),
    run("muon", 2.79, 90.0, gib=6.0),
]


def test_a_loss_is_reached_by_the_shortest_run_that_ends_at_or_below_the_peers_best():
    (race,) = races.races(ROWS)
    assert race.name == "quality on A"
    assert race.cells() == [
        ["the loss of", "seeds", "by", "val_loss", "seconds", "of the peer's", "with"],
        ["compiled", "1", "default", "3.0000", "60.0", "0.60", "train.steps=975"],
        ["compiled", "1", "muon", "2.7900", "90.0", "0.90", ""],
        ["compiled", "1", "compiled", "3.0000", "100.0", "1.00", "optim.scale=0.01"],
        ["compiled", "1", "torchao_muon", "2.8000", "120.0", "1.20", ""],
        ["torchao_muon", "1", "default", "", "not reached", "", ""],
        ["torchao_muon", "1", "muon", "2.7900", "90.0", "0.75", ""],
        ["torchao_muon", "1", "compiled", "", "not reached", "", ""],
        ["torchao_muon", "1", "torchao_muon", "2.8000", "120.0", "1.00", ""],
    ]


def test_a_win_by_another_method_says_so():
    (race,) = races.races([*ROWS, run("default", 2.7, 30.0, "optim.rank=full", "optim.rule=muon")])
    assert race.cells()[1][2:] == ["default", "2.7000", "30.0", "0.30", "optim.rank=full optim.rule=muon"]


def test_a_lucky_seed_wins_nothing():
    sides = {"compiled": [2.9, 3.1], "default": [2.85, 3.2], "muon": [2.5]}
    rows = [run(name, x, 50.0, f"seed={seed}") for name in sides for seed, x in enumerate(sides[name])]
    (race,) = races.races(rows)
    assert [row[1:5] for row in race.cells()[1:]] == [
        ["2", "default", "", "not reached"],
        ["2", "muon", "", "not reached"],
        ["2", "compiled", "3.0000", "50.0"],
    ]


def test_a_peers_longer_run_is_a_goal_beside_the_shorter():
    (race,) = races.races([*ROWS, run("compiled", 2.0, 400.0, "train.steps=6000")])
    assert [goal.loss for goal in race.goals] == [3.0, 2.0, 2.8]


def test_another_model_or_text_is_another_race():
    others = [run("default", 1.0, 1.0, key) for key in ("model.hidden_size=64", "data.path=easy.txt")]
    assert races.races(ROWS + others) == races.races(ROWS)


def test_the_command_shows_the_race_and_plots_it(tmp_path, capsys):
    results.write_rows(tmp_path, ROWS)
    assert main(["bench", "training", "--plot-only", "--out", str(tmp_path)]) == 0
    assert "muon 2.7900 90.0 0.75" in " ".join(capsys.readouterr().out.split())
    assert (tmp_path / races.FIGURE).read_bytes().startswith(b"\x89PNG")
