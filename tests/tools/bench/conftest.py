import pytest
import torch


@pytest.fixture
def on_the_cpu(monkeypatch):
    """On a GPU a benchmark takes its real sizes, and kernels whose arithmetic torch cannot count."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
