import contextlib
import functools
import os
import signal
import time
from pathlib import Path

import pytest

from galore_fp8.tools.sweep.launch import run_jobs, visible_gpus
from tests.support.ranks import PATIENCE, wait_until

pytestmark = pytest.mark.usefixtures("fork_server")


def act(log, action):
    """Notes its GPU. Then it exits with a status, dies, waits for a file, or waits to be stopped."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        print(os.environ["CUDA_VISIBLE_DEVICES"], end="", flush=True)
        if action == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if action == "stay":
            time.sleep(PATIENCE)
        if isinstance(action, Path):
            wait_until(lambda: action.exists() and action.read_text())
    except KeyboardInterrupt:
        log.write_text("stopped")
    return action if isinstance(action, int) else 0


def events(folder, gpus, at_once, **actions):
    jobs = {
        name: (functools.partial(act, folder / name, how), folder / name) for name, how in actions.items()
    }
    return run_jobs(jobs, gpus, at_once)


def ended(*arguments, **actions):
    return {name: status for name, status in events(*arguments, **actions) if status is not None}


def test_a_free_gpu_takes_the_next_job_whatever_became_of_its_last(tmp_path):
    statuses = ended(tmp_path, ["3", "5"], 1, a=tmp_path / "d", b=7, c="die", d=0)
    assert statuses == {"a": 0, "b": 7, "c": -signal.SIGKILL, "d": 0}
    assert [(tmp_path / name).read_text() for name in "abcd"] == ["3", "5", "5", "5"]


def test_jobs_share_a_gpu_at_the_same_time(tmp_path):
    assert ended(tmp_path, ["0"], 2, a=tmp_path / "b", b=tmp_path / "a") == {"a": 0, "b": 0}


def test_leaving_early_stops_the_running_jobs_in_good_order(tmp_path):
    with contextlib.closing(events(tmp_path, ["0", "1"], 1, a="stay", b=tmp_path / "a", c=0)) as running:
        next(name for name, status in running if status is not None)
    assert (tmp_path / "a").read_text() == "stopped"
    assert not (tmp_path / "c").exists()


@pytest.mark.parametrize(
    ("setting", "gpus"), [("2, 0", ["2", "0"]), ("", []), ("-1", []), (None, ["0", "1"])]
)
def test_the_users_choice_of_gpus_holds_and_otherwise_all_are_used(monkeypatch, setting, gpus):
    monkeypatch.setattr("torch.cuda.device_count", lambda: len(gpus))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if setting is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert visible_gpus() == gpus
