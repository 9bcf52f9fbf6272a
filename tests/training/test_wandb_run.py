"""W&B is a mock here, and its server one of our own on the loopback."""

import http.server
import os
import socket
import sys
import threading
from unittest import mock

import pytest

from galore_fp8.training.config import Config
from galore_fp8.training.loop import train
from galore_fp8.training.metrics import read_metrics
from galore_fp8.training.wandb_run import Wandb
from tests.support.runs import small_config


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "wandb", mock.Mock())
    kept = {name: value for name, value in os.environ.items() if not name.startswith("WANDB")}
    with mock.patch.dict(os.environ, kept | {"NETRC": str(tmp_path / "netrc"), "no_proxy": "*"}, clear=True):
        yield sys.modules["wandb"]


@pytest.fixture
def server(wandb):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        os.environ["WANDB_BASE_URL"] = f"http://127.0.0.1:{server.server_port}"
        yield server
        server.shutdown()


def modes(wandb, tmp_path):
    wandb.init.reset_mock()
    Wandb(Config(), tmp_path, "id").close(failed=False)
    return [call.kwargs["mode"] for call in wandb.init.call_args_list]


def test_online_needs_a_key_and_a_server_that_answers(wandb, server, tmp_path):
    assert modes(wandb, tmp_path) == ["offline"]
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1:{server.server_port} login user password made-up")
    assert modes(wandb, tmp_path) == ["online"]
    os.environ["WANDB_API_KEY"] = "made-up"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        os.environ["WANDB_BASE_URL"] = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert modes(wandb, tmp_path) == ["offline"]


def test_a_refused_key_gives_an_offline_run(wandb, server, tmp_path):
    os.environ["WANDB_API_KEY"] = "made-up"
    wandb.init.side_effect = [RuntimeError("permission denied"), mock.Mock()]
    assert modes(wandb, tmp_path) == ["online", "offline"]


def test_a_resumed_run_continues_the_same_wandb_run(wandb, server, tmp_path):
    os.environ["WANDB_API_KEY"] = "made-up"
    for steps in (2, 3):
        train(small_config(tmp_path, "logger=wandb", "logger.group=ranks", f"train.steps={steps}"))
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert (second["id"], second["resume"], second["group"]) == (first["id"], "allow", "ranks")
    logged = [(call.kwargs["step"], call.args[0]["loss"]) for call in wandb.init().log.call_args_list]
    assert logged == [(row["step"], row["loss"]) for row in read_metrics(tmp_path / "run")]


@pytest.mark.parametrize("failing", ["init", "log", "finish"])
def test_a_failure_of_wandb_costs_one_warning(failing, wandb, tmp_path, caplog):
    call = wandb.init if failing == "init" else getattr(wandb.init.return_value, failing)
    call.side_effect = ConnectionError("gone")
    assert train(small_config(tmp_path, "logger=wandb", "train.steps=3"))["step"] == 3
    assert caplog.text.count("W&B failed") == 1


def test_a_wandb_that_hangs_holds_up_neither_the_steps_nor_the_end(wandb, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("galore_fp8.training.wandb_run._MOST_WAITING_ROWS", 2)
    monkeypatch.setattr("galore_fp8.training.wandb_run._CLOSE_SECONDS", 0)
    released = threading.Event()
    wandb.init.return_value.log.side_effect = lambda *_, **__: released.wait(120)
    try:
        assert train(small_config(tmp_path, "logger=wandb"))["step"] == 8
        assert wandb.init.return_value.log.call_count == 1
    finally:
        released.set()
    assert caplog.text.count("W&B does not answer") == caplog.text.count("W&B failed to finish") == 1
