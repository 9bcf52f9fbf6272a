import runpy

import pytest


@pytest.fixture
def example(pytestconfig, tmp_path_factory, monkeypatch):
    """Gives the names that examples/NAME.py defines. All examples share one token cache."""
    monkeypatch.setenv("GALORE_FP8_CACHE", str(tmp_path_factory.getbasetemp() / "example tokens"))
    return lambda name: runpy.run_path(str(pytestconfig.rootpath / "examples" / f"{name}.py"))
