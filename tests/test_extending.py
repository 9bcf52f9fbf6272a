"""docs/extending.md, followed in a copy of the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys

SCRIPT = """
import torch, transformers
from galore_fp8.cli.main import main

small = "logger=none train.steps=12 train.seq_len=16 train.log_every=1 train.preflight=false".split()
common = [*small, "train.eval_sequences=4", "precision=fp32", "data.cache_dir=cache"]
assert main(["train", *common, "optim=lion", "run_dir=full"]) == 0
assert main(["train", *common, "optim=lion", "optim.rank=32", "optim.carry_moments=true", "run_dir=low"]) == 0
assert main(["train", *common, "model=arcee_tiny", "run_dir=arcee"]) == 0
assert main(["estimate", "model=arcee_tiny", "optim=lion"]) == 0
assert main(["export", "arcee", "exported"]) == 0

from galore_fp8 import GaLoreAdamW
from galore_fp8.models import Decoder
from galore_fp8.models.hf import open_pretrained

pretrained, tokens = open_pretrained("exported"), torch.arange(20)[None]
ours = Decoder(pretrained.config)
pretrained.load_into(ours)
theirs = transformers.AutoModelForCausalLM.from_pretrained("exported", dtype=torch.float32)
assert type(theirs).__name__ == "ArceeForCausalLM"
torch.testing.assert_close(ours(tokens), theirs(tokens).logits, rtol=0, atol=1e-4)

weight, grads = torch.zeros(6, 4, requires_grad=True), torch.randn(3, 6, 4)
optimizer = GaLoreAdamW([{"params": [weight], "rank": "full"}], lr=1.0, betas=(0.5, 0.9), rule="lion")
momentum = expected = torch.zeros(6, 4, dtype=torch.float64)
for weight.grad in grads.unbind():
    expected = expected - (0.5 * momentum + 0.5 * weight.grad).sign()
    momentum = 0.9 * momentum + 0.1 * weight.grad
    optimizer.step()
assert torch.equal(weight.double(), expected)
"""


def test_a_rule_and_an_architecture_each_take_one_file_and_one_yaml(pytestconfig, tmp_path):
    root = pytestconfig.rootpath
    for folder in ("galore_fp8", "configs"):
        shutil.copytree(root / folder, tmp_path / folder)
    page = (root / "docs" / "extending.md").read_text(encoding="utf-8")
    files = re.findall(r"```\w+\n# (\S+)\n(.*?)```", page, re.DOTALL)
    assert len(files) == 4
    for name, text in files:
        (tmp_path / name).write_text(text, encoding="utf-8")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for run in ("full", "low", "arcee"):
        losses = [json.loads(line)["loss"] for line in (tmp_path / run / "metrics.jsonl").open()]
        assert losses[-1] < losses[0] - 1, run
