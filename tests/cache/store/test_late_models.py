"""A job that has only the model to save, for an engine that is built already."""

import pytest

from tests.support.desk import Order
from trtcache.errors import BuildFailedError
from trtcache.record import Failure
from trtcache_service.local_cache import LocalCache


@pytest.mark.parametrize("status", ["queued", "failed", "cancelled"])
def test_the_engine_can_be_fetched_however_that_job_fares(desk, folder, status):
    built = desk.build(order := Order())
    desk.submit(order, debug={"save_model": True})
    if status == "failed":
        desk.worker = lambda *_, **__: Failure.of(BuildFailedError("It broke."))
        desk.work()
    elif status == "cancelled":
        desk.service.delete(built.key)
    record = desk.service.record(built.key)
    assert (record.status, record.engine, record.links["blob"]) == (status, built.engine, built.links["blob"])
    desk.service._verifier = None  # The desk's service stands in for a LocalCache without a verify key.
    for name, sha256 in (("pulled", None), ("locked", built.engine.sha256)):
        LocalCache.fetch(desk.service, built.key, folder / name, sha256=sha256)
        assert (folder / name).read_bytes() == desk.engine(built.key)


def test_a_first_build_that_saves_its_model_shows_no_engine(desk):
    record = desk.submit(Order(debug={"save_model": True}))
    assert (record.status, record.engine, "blob" in record.links) == ("queued", None, False)
