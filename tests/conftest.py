import os

import pytest

from tests.support.server import Server

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each server and command compiles trtcache again
for name in [name for name in os.environ if name.startswith("TRTCACHE_")]:
    del os.environ[name]
os.environ["TRTCACHE_BACKEND"] = "tensorrt-rtx"  # even where classic TensorRT is installed


def pytest_collection_modifyitems(items):
    """The longest go first, or one core would end the run alone."""
    items.sort(key=lambda item: item.path.name not in ("test_real_models.py", "test_schema.py"))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One real server for all tests that can share it. Each of them uses models of its own."""
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running
