import contextlib
import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from galore_fp8.kernels.dispatch import Tier, force_tier, tier

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
os.environ["WANDB_MODE"] = "offline"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
if INTERPRETED:
    from tests.support import interpreter

    interpreter.install()

settings.register_profile(
    "seeded", derandomize=True, max_examples=20, deadline=None, database=None,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
settings.load_profile("seeded")


# Workers take whole files in turn. They end together only if the long files do not come last.
SLOW_FIRST = (
    "test_interpreter",
    "test_launch",
    "_compile",
    "/reliability/",
    "/parallel/",
    "/tools/",
    "/training/",
)


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would put first the files with the most tests.


def place_in_line(item):
    file = item.nodeid.partition("::")[0]
    return next((place for place, part in enumerate(SLOW_FIRST) if part in file), len(SLOW_FIRST))


def pytest_collection_modifyitems(config, items):
    gc.freeze()  # No later collection need walk all that has been imported.
    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=place_in_line)
    # Triton picks compiler or interpreter at import, so test_interpreter.py starts a process for the latter.
    elsewhere = [item for item in items if bool(item.get_closest_marker("interpreter")) != INTERPRETED]
    config.hook.pytest_deselected(items=elsewhere)
    items[:] = [item for item in items if bool(item.get_closest_marker("interpreter")) == INTERPRETED]
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


def run_on(path):
    device = torch.device("cpu" if path in ("reference", "interpreter") else "cuda")
    level = {"interpreter": Tier.FP8, "portable": min(Tier.FP8, tier(device))}.get(path)
    with contextlib.nullcontext() if level is None else force_tier(level):
        yield device


PATHS = [
    "reference",
    pytest.param("interpreter", marks=pytest.mark.interpreter),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


@pytest.fixture(params=PATHS)
def device(request):
    """Runs a test through the references, the interpreted Triton kernels, and the GPU's best path."""
    yield from run_on(request.param)


@pytest.fixture(params=[*PATHS, pytest.param("portable", marks=pytest.mark.gpu)])
def gemm_device(request):
    """As `device`, and on the GPU also through the portable kernels that the Hopper ones displace."""
    yield from run_on(request.param)


@pytest.fixture(params=["reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def real_device(request):
    """As `device`, for tests too large for the interpreter."""
    yield from run_on(request.param)
