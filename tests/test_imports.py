"""What importing the package costs, and what it can do without."""

import subprocess
import sys

import pytest

LIBRARY = """
import galore_fp8, galore_fp8.compat.deep_gemm, galore_fp8.data, galore_fp8.kernels
from galore_fp8 import *
"""
HELP = """
import contextlib
from galore_fp8.cli.main import main
for command in ([], ["eval"], ["export"]):
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
"""
WITHOUT_TRITON = """
import importlib, pkgutil, sys
sys.modules["triton"] = None
import galore_fp8
from galore_fp8.cli.main import main

for module in pkgutil.walk_packages(galore_fp8.__path__, "galore_fp8."):
    if module.name.split(".")[1] != "kernels" and not module.name.endswith("__main__"):
        importlib.import_module(module.name)
settings = "logger=none train.steps=2 train.seq_len=32 train.eval_sequences=2"
sys.exit(main(["train", "run_dir=" + sys.argv[1], "data.cache_dir=" + sys.argv[1], *settings.split()]))
"""


@pytest.fixture
def python(pytestconfig):
    def run(script, *arguments):
        command = [sys.executable, "-c", script, *arguments]
        done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize(
    ("script", "unwanted"),
    [
        (LIBRARY, {"accelerate", "datasets", "hydra", "matplotlib", "omegaconf", "transformers", "wandb"}),
        (HELP, {"numpy", "torch", "transformers"}),
    ],
    ids=["library", "help"],
)
def test_nothing_heavy_is_loaded(python, script, unwanted):
    loaded = set(python(script + "import sys; print(*sys.modules)").splitlines()[-1].split())
    assert "galore_fp8" in loaded and not loaded & unwanted


def test_the_cpu_path_trains_without_triton(python, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    python(WITHOUT_TRITON, tmp_path)
    assert "val_loss" in (tmp_path / "metrics.jsonl").read_text()
