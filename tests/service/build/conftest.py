import pytest

from tests.support.machine import Machine
from tests.support.server import Server


@pytest.fixture(scope="session")
def _machine(tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("machine"))


@pytest.fixture
def machine(_machine):
    """Each test says what it is to `become`."""
    return _machine


@pytest.fixture(scope="session")
def classic(_machine, tmp_path_factory):
    """A real server on that machine, with no backend named."""
    with Server(tmp_path_factory.mktemp("classic"), "--max-builds", "3", **_machine.environment) as running:
        yield running
