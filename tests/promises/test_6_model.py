"""Promise 6, and the size limit, against a model: what goes, in which order, and what never does."""

import functools
from contextlib import ExitStack, suppress

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.support.desk import Desk, Order, quick_folder
from trtcache.errors import CacheFullError, InUseError, NotFoundError
from trtcache.store.disk.scratch import size_of
from trtcache.store.kinds import KINDS

LIMIT = 400_000
numbers = st.integers(0, 5)


@functools.cache
def _order(number):
    return Order("int8" if number % 2 else "fp32")


class Cache(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.desk = self.stack.enter_context(Desk(self.stack.enter_context(quick_folder()), max_size=LIMIT))
        self.engines = {}  # bytes by number, the least recently used first
        self.pins, self.waiting, self.tables, self.claims = set(), {}, {}, []

    def teardown(self):
        self.stack.close()

    def _sizes(self):
        layout = self.desk.layout
        return {(kind, key): size_of(layout.item(kind, key)) for kind in KINDS for key in layout.keys(kind)}

    def _kept(self, number):
        return [("engines", _order(number).key), ("calibration", self.tables.get(number))]

    def _protected(self):
        items = {
            item for number in self.pins & self.engines.keys() | self.waiting.keys() for item in self._kept(number)
        }
        return items | {("blobs", it[7:]) for number in self.waiting for it in _order(number).request().digests()}

    def _retained(self):
        pinned = self.pins & self.engines.keys()
        return {("blobs", it[7:]) for number in pinned for it in _order(number).request().digests()}

    def _follow_eviction(self):
        """The engines that have gone must be the least recently used of those that are not pinned."""
        free = [number for number in self.engines if number not in self.pins]
        gone = [number for number in free if not self.desk.layout.entry(_order(number).key).exists()]
        assert gone == free[: len(gone)]
        for number in gone:
            del self.engines[number]

    @initialize(first=st.permutations(range(6)))
    def fill(self, first):
        for number in first[:4]:
            self.put(number, 70_000)

    @rule(number=numbers)
    def request(self, number):
        with suppress(CacheFullError):
            record = self.desk.submit(_order(number))
            self._follow_eviction()
            assert record.cached == (number in self.engines)
            if record.cached:
                self.engines[number] = self.engines.pop(number)
            else:
                self.waiting[number] = None
                spec = self.desk.store.jobs.get(record.key).spec
                self.tables[number] = spec.calibration and spec.calibration.key

    @precondition(lambda self: not self.waiting)
    @rule(number=numbers, size=st.sampled_from([30_000, 70_000, 150_000]))
    def put(self, number, size):
        self.request(number)
        self.build(size)

    @precondition(lambda self: self.waiting)
    @rule(size=st.sampled_from([30_000, 70_000]))
    def build(self, size):
        self.desk.padding = size
        while self.waiting:
            self.desk.work(jobs=1)
            self._follow_eviction()
            number = next(it for it in self.waiting if not self.desk.service.record(_order(it).key).is_active)
            del self.waiting[number]
            if error := self.desk.service.record(_order(number).key).error:
                assert error.code == "cache_full"
                self.desk.service.delete(_order(number).key)
            else:
                self.engines[number] = self.desk.engine(_order(number).key)

    @precondition(lambda self: self.engines)
    @rule(data=st.data())
    def get(self, data):
        number = data.draw(st.sampled_from(list(self.engines)))
        self.engines[number] = self.engines.pop(number)
        assert self.desk.engine(_order(number).key) == self.engines[number]

    @precondition(lambda self: self.engines)
    @rule(data=st.data())
    def pin_or_unpin(self, data):
        number = data.draw(st.sampled_from(list(self.engines)))
        (self.desk.service.unpin if number in self.pins else self.desk.service.pin)(_order(number).key)
        self.pins ^= {number}

    @precondition(lambda self: self.engines)
    @rule(data=st.data())
    def delete(self, data):
        key = _order(number := data.draw(st.sampled_from(list(self.engines)))).key
        if number in self.pins:
            with pytest.raises(InUseError):
                self.desk.service.delete(key)
        else:
            self.desk.service.delete(key)
            del self.engines[number]
            with pytest.raises(NotFoundError):
                self.desk.engine(key)

    @rule(size=st.integers(1, 40).map(lambda it: it * 10_000), keep=st.booleans())
    def reserve(self, size, keep):
        before, protected = self._sizes(), self._protected()
        room = LIMIT - size - sum(claimed for _, claimed in self.claims)
        reservation = self.desk.store.uploads.reserve()
        if sum(before.get(item, 0) for item in protected) > room:
            with pytest.raises(CacheFullError):
                reservation.grow_to(size)
            assert self._sizes() == before
            return
        reservation.grow_to(size)
        self._follow_eviction()
        after = self._sizes()
        if gone := before.keys() - after.keys():
            rank = {item: len(_RANK) if item in self._retained() else _RANK[item[0]] for item in before}
            last = max(gone, key=lambda item: (rank[item], before[item]))
            assert sum(after.values()) <= room < sum(after.values()) + before[last]  # enough, and no more
            assert all(rank[item] >= rank[last] for item in after.keys() - protected)
        self.claims.append((reservation, size))
        if not keep:
            self.release()

    @precondition(lambda self: self.claims)
    @rule()
    def release(self):
        self.claims.pop()[0].close()

    @rule()
    def prune_all(self):
        expected = (self._protected() | self._retained()) & self._sizes().keys()
        self.desk.store.prune(unused_for=0)
        self._follow_eviction()
        assert self._sizes().keys() == expected

    @invariant()
    def the_directory_is_as_the_model_says(self):
        self._follow_eviction()
        sizes = self._sizes()
        assert sum(sizes.values()) == self.desk.space.used()
        assert sum(sizes.values()) + sum(size for _, size in self.claims) <= LIMIT
        assert {key for kind, key in sizes if kind == "engines"} == {_order(number).key for number in self.engines}
        assert all(item in sizes for number in self.engines for item in self._kept(number) if item[1])
        assert all(item in sizes for item in self._protected() if item[0] == "blobs")


_RANK = {"blobs": 0, "engines": 1, "statistics": 2, "calibration": 3}

TestCache = Cache.TestCase
TestCache.settings = settings(
    max_examples=12,
    stateful_step_count=30,
    derandomize=True,
    phases=[Phase.generate],  # Shrinking a failure takes minutes.
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
