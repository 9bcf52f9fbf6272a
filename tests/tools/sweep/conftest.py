import pytest

from tests.support.ranks import run_ranks


@pytest.fixture(scope="session")
def fork_server():
    """A process has one fork server. Started for ranks, it has also loaded what a trial needs."""
    run_ranks(0, int)
