"""Answers from memory."""

from tests.support.desk import Order
from tests.support.stories import partition
from trtcache.support import file_state
from trtcache_service.engines.answers import Answer


def test_a_record_is_forgotten_when_a_model_takes_the_engine_as_a_part_or_is_renamed(desk, monkeypatch):
    monkeypatch.setattr(file_state, "SETTLED_NS", 0)
    answers, key = desk.service.answers, desk.build(order := Order()).key

    def remember():
        answers.begin().remember("record", 0, Answer(key, b"{}", ()))
        assert answers.recall("record")

    remember()
    whole, _ = partition(desk, order, Order())
    assert answers.recall("record") is None
    assert [it.key for it in desk.service.record(key).part_of] == [whole]
    remember()
    desk.store.entries.close_job(desk.store.entries.manifest(whole), {"name": "renamed"})
    assert answers.recall("record") is None
