"""A kernel that the smoke test never launches can be faulty while its table says that all is well."""

import re
from pathlib import Path

import pytest
import torch

from galore_fp8 import kernels
from galore_fp8.kernels.dispatch import Tier
from galore_fp8.models import Architecture
from galore_fp8.smoke import checks, run_check
from galore_fp8.training.build import build
from galore_fp8.training.step import Stepper
from tests.support.offline import launches_on
from tests.support.optimizers import ADAM, RESIDUAL
from tests.support.runs import small_config

SIZES = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 1, "num_attention_heads": 8}


def launched_by_smoke(tier, fp8):
    with launches_on(tier) as names:
        for check in checks(fp8):
            verdict = run_check(check, Architecture(vocab_size=264, **SIZES), fp8, torch.device("cpu"))
            assert verdict.probe is not None, verdict.fault
    return names


def test_it_launches_every_kernel_in_the_source():
    source = "\n".join(file.read_text("utf-8") for file in Path(kernels.__file__).parent.rglob("*.py"))
    defined = set(re.findall(r"\.jit\b.*\ndef (\w+_kernel|fp8_gemm_\w+)\(", source))
    assert {"fp8_gemm_hopper", "quantize_kernel"} <= defined
    assert defined - launched_by_smoke(Tier.HOPPER, True) - launched_by_smoke(Tier.FP8, True) == set()


@pytest.mark.parametrize(
    ("tier", "precision", "optim"),
    [
        (Tier.HOPPER, "fp8", "optim=galore"),
        (Tier.HOPPER, "fp8", ADAM),
        (Tier.HOPPER, "bf16", RESIDUAL),
        (Tier.FP8, "fp8", "optim=adamw"),
    ],
)
def test_it_takes_the_paths_that_training_takes(tier, precision, optim, tmp_path):
    sizes = [f"model.{key}={value}" for key, value in SIZES.items()]
    config = small_config(tmp_path, *sizes, f"precision={precision}", *optim.split(), "optim.moments=8bit")
    stepper = Stepper(build(config))
    with launches_on(tier) as trained:
        for step in range(1, 4):  # The last of them refreshes a cohort.
            stepper(step)
    assert "swiglu_kernel" in trained
    assert trained - launched_by_smoke(tier, precision == "fp8") == set()
