"""What becomes of the parts of a partitioned model that is deleted."""

from tests.support.desk import Order
from trtcache.parts import Part
from trtcache.store.layout import part_name
from trtcache.store.manifest import FileDigest, StoredPart
from trtcache_service.build.outcome import Partitioned


def _partition(desk, *orders):
    """The key of a new model with these parts, and theirs. Their jobs are left waiting."""

    def cut(settings, job, folder, is_wanted):
        parts, files = [], {}
        for index, order in enumerate(orders):
            (path := folder / part_name(index, "onnx")).write_bytes(order.files["model"])
            files[path.name] = FileDigest.of_file(path)
            part = Part(index=index, kind="engine", nodes=[], node_count=3, inputs=[], outputs=[])
            parts.append(StoredPart(part=part, request=order.request()))
        return Partitioned(parts, files, [], 0)

    key = desk.submit(Order(partition=True)).key
    desk.work_on(key, cut)
    whole = desk.service.record(key)
    assert whole.status == "building"
    return key, [part.key for part in whole.parts]


def _statuses(desk, keys):
    return [desk.service.record(key).status for key in keys]


def test_only_the_builds_that_nothing_else_wants_are_cancelled(desk):
    built, own, pinned, shared = (Order() for _ in range(4))
    desk.build(built)
    first, parts = _partition(desk, built, own, pinned, shared)
    second, _ = _partition(desk, shared)
    desk.service.pin(parts[2])
    desk.service.delete(first)
    assert _statuses(desk, parts) == ["ready", "cancelled", "queued", "queued"]
    desk.service.delete(second)
    assert _statuses(desk, parts) == ["ready", "cancelled", "queued", "cancelled"]
    desk.work()
    assert _statuses(desk, parts) == ["ready", "cancelled", "ready", "cancelled"]
    assert desk.builds == 2


def test_a_part_that_was_asked_for_by_itself_goes_on(desk):
    desk.submit(before := Order())
    whole, parts = _partition(desk, before, after := Order())
    desk.submit(after)
    desk.service.delete(whole)
    assert _statuses(desk, parts) == ["queued", "queued"]
