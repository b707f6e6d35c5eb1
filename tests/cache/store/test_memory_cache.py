"""The in-memory cache is bounded, and checks each value against its files."""

import time

import pytest

from tests.support.desk import Desk, Order
from trtcache.errors import InUseError
from trtcache.store.disk import memory_cache
from trtcache.store.disk.memory_cache import MemoryCache
from trtcache.support.file_state import SETTLED_NS, Watch


def test_the_least_recently_used_answers_go_when_it_is_full(monkeypatch):
    monkeypatch.setattr(memory_cache, "MAX_ANSWER_BYTES", 100_000)
    memory = MemoryCache()
    for number in range(100):
        memory.remember(number, "answer", Watch(), 9500)
        memory.recall(0)
    memory.remember("too large", "answer", Watch(), 50_000)
    assert [it for it in [*range(100), "too large"] if memory.recall(it)] == [0, *range(91, 100)]


@pytest.mark.parametrize("change", ["rewrite", "remove", "create"])
def test_an_answer_goes_when_one_of_its_files_changes(tmp_path, change):
    (present := tmp_path / "present").write_text("old")
    absent, memory = tmp_path / "absent", MemoryCache()
    assert Watch.since(time.time_ns() - SETTLED_NS, [present]) is None
    time.sleep(2 * SETTLED_NS / 1e9)
    memory.remember("question", "answer", Watch.since(time.time_ns(), [present, absent]))
    assert memory.recall("question") == "answer"
    {"rewrite": lambda: present.write_text("new"), "remove": present.unlink, "create": absent.touch}[change]()
    assert memory.recall("question") is None


def test_a_delete_sees_an_alias_that_another_process_has_just_moved(folder):
    with Desk(folder) as desk, Desk(folder) as other:
        first, second, third = (desk.build(Order()).key for _ in range(3))
        other.service.aliases.set("prod", [first])
        time.sleep(2 * SETTLED_NS / 1e9)
        desk.service.delete(third)
        other.service.aliases.set("prod", [second])
        with pytest.raises(InUseError, match="alias prod"):
            desk.service.delete(second)
        desk.service.delete(first)
