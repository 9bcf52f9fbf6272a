import sys

import pytest

from galore_fp8.tools.sweep.pool import Pool, visible_gpus

# Notes its GPU in its log. Then it exits with a status, waits for a file, or waits to be stopped.
TRIAL = """
import json, os, pathlib, sys, time
log, (action,) = json.loads(sys.stdin.readline())
pathlib.Path(log).write_text(os.environ["CUDA_VISIBLE_DEVICES"])
if action.isdigit():
    sys.exit(int(action))
if action == "stay":
    sys.stdin.read()
    pathlib.Path(log).write_text("stopped")
    sys.exit()
deadline = time.monotonic() + 60
while not os.path.exists(action):
    assert time.monotonic() < deadline
    time.sleep(0.01)
"""
COMMAND = [sys.executable, "-c", TRIAL]


def ended(pool, folder, actions):
    events = pool.run({name: (folder / name, [str(action)]) for name, action in actions.items()})
    return {name: status for name, status in events if status is not None}


def test_a_free_gpu_takes_the_next_trial_whatever_became_of_its_last(tmp_path):
    with Pool(COMMAND, ["3", "5"], at_once=1) as pool:
        statuses = ended(pool, tmp_path, {"a": tmp_path / "d", "b": 7, "c": 0, "d": 0})
    assert statuses == {"a": 0, "b": 7, "c": 0, "d": 0}
    assert [(tmp_path / name).read_text() for name in "abcd"] == ["3", "5", "5", "5"]


def test_trials_share_a_gpu_at_the_same_time(tmp_path):
    with Pool(COMMAND, ["0"], at_once=2) as pool:
        assert ended(pool, tmp_path, {"a": tmp_path / "b", "b": tmp_path / "a"}) == {"a": 0, "b": 0}


def test_leaving_early_stops_the_running_trials_in_good_order(tmp_path):
    with Pool(COMMAND, ["0", "1"], at_once=1) as pool:
        trials = {
            name: (tmp_path / name, [action]) for name, action in zip("abc", ["stay", "0", "0"], strict=True)
        }
        next(name for name, status in pool.run(trials) if status is not None)
    assert (tmp_path / "a").read_text() == "stopped"
    assert not (tmp_path / "c").exists()


@pytest.mark.parametrize(("setting", "gpus"), [("2, 0", ["2", "0"]), ("", []), ("-1", [])])
def test_the_users_choice_of_gpus_holds(monkeypatch, setting, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert visible_gpus() == gpus


def test_otherwise_the_driver_lists_them(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert visible_gpus() == []
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A'; echo 'GPU 1: B'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert visible_gpus() == ["0", "1"]
