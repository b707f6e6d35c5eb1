import pytest

from tests.fleet.bucket_nodes import fleet_on
from tests.fleet.bucket_server import BucketServer
from tests.fleet.machines import Farm
from tests.fleet.temporal_server import TemporalServer
from tests.support.signing import key_pair


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """No flag shortens the 15 seconds in which SeaweedFS takes no writes, so the files that need none run in them.

    These tests mostly wait, so the bucket's and the farm's run side by side, each with servers of their own.
    """
    for item in items:
        if item.get_closest_marker("fleet"):
            item.add_marker(pytest.mark.xdist_group("farm" if item.path.name.startswith("test_farm") else "bucket"))
    waiting = {item.path for item in items if "bucket_server" in item.fixturenames}
    items.sort(key=lambda item: item.path in waiting)


@pytest.fixture(scope="session", autouse=True)
def _early_bucket(request):
    if any("bucket_server" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("bucket_server")


@pytest.fixture(scope="session")
def bucket_server(tmp_path_factory):
    with BucketServer(tmp_path_factory.mktemp("bucket")) as running:
        yield running


@pytest.fixture
def fleet(bucket_server):
    with fleet_on(bucket_server) as it:
        yield it


@pytest.fixture(scope="module")
def temporal(tmp_path_factory):
    with TemporalServer(tmp_path_factory.mktemp("temporal")) as running:
        yield running


@pytest.fixture(scope="module")
def farm(tmp_path_factory, temporal, bucket_server):
    """A test that ends one of its machines puts another in that place."""
    temporal.await_start()
    environment = bucket_server.environment() | {"TRTCACHE_TEMPORAL": temporal.address}
    environment["TRTCACHE_SIGNING_KEY"] = str(key_pair().private)
    with Farm(tmp_path_factory.mktemp("farm"), environment) as running:
        yield running
