import pytest

from tests.support import signing
from tests.support.desk import Desk, Order
from tests.support.signing import archive_of, import_archive, key_pair
from trtcache.aliases import Node
from trtcache.errors import InUseError
from trtcache.store.store import move_into_bucket

pytestmark = pytest.mark.fleet


def assert_signed(node, alias):
    found = node.service.verify(dry_run=True)
    assert (found.damaged, found.unsigned) == ([], [])
    assert node.service.signatures.of_alias(alias)


def test_what_one_node_signs_the_others_serve_at_once(fleet):
    keyless, one, two = fleet.node(), *(fleet.node(signing_key=key_pair().private) for _ in range(2))
    assert two.service.aliases.set("a", [one.build(Order()).key])[0].warnings == []
    key = keyless.build(Order()).key
    assert "no signature" in two.service.aliases.set("b", [key])[0].warnings[-1]
    one.service.signatures.sign_engine(key)
    assert keyless.service.signatures.of_engine(key) == one.service.signatures.of_engine(key)
    assert two.service.aliases.set("b", [key])[0].warnings == []
    assert_signed(fleet.node(verify_key=key_pair().public), "b")


def test_imports_reach_every_node(fleet, tmp_path):
    with Desk(tmp_path, signing_key=key_pair().private) as origin:
        for order in (first := Order(), second := Order("int8")):
            origin.service.aliases.set(f"{order.options['precision']}", [origin.build(order).key])
        conflicting, archive, engine = archive_of(origin, "fp32"), archive_of(origin, "int8"), origin.engine(second.key)
    one, two = fleet.node(), fleet.node(verify_key=key_pair().public)
    import_archive(one, archive)
    assert (two.service.aliases.resolve("int8", Node())[0].key, two.engine(second.key)) == (second.key, engine)
    assert (bool(two.files.table(second.key)), import_archive(two, archive).changed) == (True, False)
    assert_signed(two, "int8")
    assert not two.service.record(second.key).source.kept
    two.build(first)
    with pytest.raises(InUseError):
        import_archive(one, conflicting)
    key = signing.import_plan(one, data := signing.plan()).key
    assert (two.engine(key), signing.import_plan(two, data).cached) == (data, True)


def test_signatures_move_into_a_bucket(fleet, tmp_path):
    with Desk(tmp_path, signing_key=key_pair().private) as origin:
        origin.service.aliases.set("a", [origin.build(Order()).key])
    assert [it for it in move_into_bucket(tmp_path / "cache", None, fleet.url) if it.fault] == []
    assert_signed(fleet.node(verify_key=key_pair().public), "a")
