"""The real wandb, in a home of its own, against a server on the loopback. Only its failures are mocked."""

import json
import os
import threading
from unittest import mock

import pytest

from galore_fp8.training import wandb_run
from galore_fp8.training.config import Config
from galore_fp8.training.folder import read_metrics
from galore_fp8.training.loop import train
from tests.support.runs import small_config
from tests.support.wandb_server import Server

KEY = "0" * 40


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It is also the proxy for every other host, and forwards nothing."""
    monkeypatch.chdir(tmp_path)
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        ours = ("WANDB", "XDG", "NETRC")
        kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        kept |= {"HOME": str(tmp_path), "WANDB_ERROR_REPORTING": "false", "WANDB_X_DISABLE_META": "true"}
        for name, value in {"https_proxy": server.url, "no_proxy": "127.0.0.1"}.items():
            kept |= {name: value, name.upper(): value}
        with mock.patch.dict(os.environ, kept, clear=True):
            yield server
        server.shutdown()
    assert not [path for path in server.requests if not path.startswith("/")], "another host was asked for"


@pytest.fixture
def wandb(server):
    module = pytest.importorskip("wandb")
    module.teardown()
    yield module
    module.teardown()


@pytest.fixture
def command(wandb):
    """`wandb ARGUMENTS`, leaving no more in this process than a command in the shell would."""
    from wandb.cli.cli import cli

    def run(*arguments):
        with mock.patch.dict(os.environ):
            cli.main(list(map(str, arguments)), standalone_mode=False)
            wandb.teardown()

    return run


@pytest.fixture
def logged_in(server, command):
    command("login", "--no-verify", "--host", server.url, KEY)
    server.requests.clear()


def attempt(folder, start, steps, loss=1.0):
    """What a run does to W&B and to metrics.jsonl, from its checkpoint at `start`."""
    log = wandb_run.Wandb(Config(), folder, "first", start)
    rows = [{"step": step, "loss": loss} for step in steps]
    kept = [row for row in read_metrics(folder) if start and row["step"] <= start]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in kept + rows))
    for row in rows:
        log.log(row)
    log.close(failed=False)


def curve(rows, key="_step"):
    return [(row[key], row.get("loss")) for row in rows]


def offline_runs(folder):
    return sorted(folder.glob("wandb/offline-run-*"))


def test_a_login_to_another_host_is_found(server, logged_in, tmp_path):
    attempt(tmp_path, 0, [0, 1])
    assert curve(server.histories["first"]) == [(0, 1), (1, 1)] and not offline_runs(tmp_path)


def test_a_login_to_the_default_host_is_found(wandb, command, tmp_path, monkeypatch):
    monkeypatch.setattr("wandb.sdk.wandb_login._print_logged_in_message", mock.Mock())  # It asks who that is.
    command("login", "--no-verify", KEY)
    monkeypatch.setattr(wandb, "init", mock.Mock())
    attempt(tmp_path, 0, [1])
    wandb.init.assert_called_once()
    assert "mode" not in wandb.init.call_args.kwargs


@pytest.mark.parametrize(("setting", "files"), [("offline", 1), ("disabled", 0)])
def test_the_users_mode_holds_though_there_is_a_key(
    server, logged_in, command, tmp_path, caplog, setting, files
):
    command(setting)
    attempt(tmp_path, 0, [1])
    assert not server.requests and len(offline_runs(tmp_path)) == files and "failed" not in caplog.text


def test_with_no_key_it_is_offline_and_asks_nothing_even_in_a_terminal(wandb, server, tmp_path, monkeypatch):
    os.environ["WANDB_BASE_URL"] = server.url
    monkeypatch.setattr("wandb.sdk.lib.wbauth.prompt.prompt_and_save_api_key", prompt := mock.Mock())
    attempt(tmp_path, 0, [1])
    assert not prompt.called and not server.requests and len(offline_runs(tmp_path)) == 1


def test_a_refused_key_gives_an_offline_run(server, logged_in, tmp_path):
    server.refuses = True
    attempt(tmp_path, 0, [1])
    assert server.requests and len(offline_runs(tmp_path)) == 1


def test_a_server_that_is_down_gives_an_offline_run(server, logged_in, tmp_path, monkeypatch):
    monkeypatch.setattr(wandb_run, "_PATIENCE_SECONDS", 2)
    server.shutdown()
    server.server_close()
    attempt(tmp_path, 0, [1])
    assert len(offline_runs(tmp_path)) == 1


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_after_a_crash_wandb_shows_the_run_that_counts(server, logged_in, command, tmp_path, mode):
    command(mode)
    attempt(tmp_path, 0, [0, 50, 100, 150], loss=1)
    attempt(tmp_path, 100, [150, 200], loss=2)
    attempt(tmp_path, 200, [250], loss=3)
    if mode == "offline":
        command("sync", *offline_runs(tmp_path))
    assert curve(server.histories.pop("first")) == [(0, 1), (50, 1), (100, 1), (150, 1)]
    (successor,) = server.histories.values()
    assert curve(successor) == [(0, 1), (50, 1), (100, 1), (150, 2), (200, 2), (250, 3)]


def test_rows_that_the_server_missed_follow_on_a_resume(server, logged_in, tmp_path):
    attempt(tmp_path, 0, [1, 2, 3])
    del server.histories["first"][1:]
    attempt(tmp_path, 3, [4])
    assert curve(server.histories["first"]) == curve(read_metrics(tmp_path), "step")


def test_a_resumed_run_continues_the_same_wandb_run(server, logged_in, tmp_path):
    for steps in (2, 3):
        train(small_config(tmp_path, "logger=wandb", "logger.group=ranks", f"train.steps={steps}"))
    ((name, rows),) = server.histories.items()
    assert server.groups[name] == "ranks" and curve(rows) == curve(read_metrics(tmp_path / "run"), "step")


def test_a_run_that_goes_back_to_its_checkpoint_is_replaced(server, logged_in, tmp_path):
    train(small_config(tmp_path, "logger=wandb", "train.steps=2"))
    with (tmp_path / "run" / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 3, "loss": 99.0, "version": 1}\n')
    train(small_config(tmp_path, "logger=wandb", "train.steps=4"))
    _, successor = server.histories.values()
    assert curve(successor) == curve(read_metrics(tmp_path / "run"), "step")


@pytest.fixture
def init(wandb, monkeypatch):
    monkeypatch.setattr(wandb, "init", mock.Mock())
    return wandb.init


@pytest.mark.parametrize("failing", ["init", "log", "finish"])
def test_a_failure_of_wandb_costs_one_warning(failing, init, tmp_path, caplog):
    (init if failing == "init" else getattr(init.return_value, failing)).side_effect = ConnectionError("gone")
    assert train(small_config(tmp_path, "logger=wandb", "train.steps=3"))["step"] == 3
    assert caplog.text.count("W&B failed") == 1


@pytest.mark.parametrize("hanging", ["init", "log"])
def test_a_hang_holds_up_neither_the_steps_nor_the_end(hanging, init, wandb, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(wandb_run, "_MOST_WAITING_ROWS", 2)
    monkeypatch.setattr(wandb_run, "_CLOSE_SECONDS", 0)
    monkeypatch.setattr(wandb, "setup", mock.Mock())
    released, reached = threading.Event(), threading.Event()
    call = init if hanging == "init" else init.return_value.log
    call.side_effect = lambda *_, **__: (reached.set(), released.wait(120), mock.DEFAULT)[-1]
    try:
        assert train(small_config(tmp_path, "logger=wandb"))["step"] == 8
        assert reached.wait(120) and call.call_count == 1
    finally:
        released.set()
        for thread in threading.enumerate():
            if thread.name == "wandb":
                thread.join()
    assert caplog.text.count("W&B does not answer") == caplog.text.count("W&B failed to finish") == 1
