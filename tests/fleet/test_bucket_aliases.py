"""A node answers for aliases from memory, and still sees every acknowledged move."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.desk import Order
from trtcache.aliases import Node
from trtcache.errors import InUseError
from trtcache.store.bucket import aliases

pytestmark = pytest.mark.fleet


def _resolved(node, name="prod"):
    return node.service.aliases.resolve(name, Node())[0].key


def test_an_acknowledged_move_is_seen_at_once_by_a_node_that_keeps_resolving(fleet):
    writer, reader = fleet.node(), fleet.node()
    keys, stop = [writer.build(Order()).key for _ in range(2)], threading.Event()
    writer.service.aliases.set("prod", keys[:1])

    def keep_resolving():
        while not stop.wait(0.005):
            reader.store.references.known_revision("prod")
            _resolved(reader)

    with ThreadPoolExecutor() as pool:
        resolving = pool.submit(keep_resolving)
        try:
            for key in [*reversed(keys)] * 2:
                writer.service.aliases.set("prod", [key])
                assert _resolved(reader) == key
        finally:
            stop.set()
    resolving.result()


def test_a_warm_node_reads_only_the_change_log(fleet, monkeypatch):
    monkeypatch.setattr(aliases, "TRUST_SECONDS", 0)
    node = fleet.node()
    key = node.build(Order()).key
    for name in ("prod", "staging"):
        node.service.aliases.set(name, [key])
    node.service.aliases.all()
    with node.requests() as calls:
        assert (_resolved(node), len(node.service.aliases.all())) == (key, 2)
    assert [(name, it["Key"].rpartition("/")[2]) for name, it in calls] == [("GetObject", "alias-changes.json")] * 2


@pytest.mark.parametrize("fault", ["too many moves", "lost log", "damaged log", "not logged"])
def test_a_move_that_the_log_does_not_show_is_found(fleet, monkeypatch, fault):
    monkeypatch.setattr(aliases, "TRUST_SECONDS", 0)
    monkeypatch.setattr(aliases, "_LOGGED_MOVES", 2)
    writer, reader = fleet.node(), fleet.node()
    old, new = (writer.build(Order()).key for _ in range(2))
    writer.service.aliases.set("prod", [old])
    assert (_resolved(reader), len(reader.service.aliases.all())) == (old, 1)
    if fault == "not logged":  # The release writes no log.
        monkeypatch.setattr(writer.tier.revisions, "log_move", lambda *_: None)
    writer.service.aliases.set("prod", [new])
    if fault == "too many moves":
        for name in "ab":
            writer.service.aliases.set(name, [old])
    elif fault == "not logged":
        with pytest.raises(InUseError, match="alias prod"):
            reader.service.delete(new)
    else:
        (fleet.delete if fault == "lost log" else fleet.flip)("alias-changes.json")
    assert _resolved(reader) == new
