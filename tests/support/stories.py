"""Things that callers do, to be broken off at every step. Each act can be repeated, and says what it promises."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path

from tests.support import models, signing
from tests.support.desk import Desk, Order, quick_folder
from tests.support.steps import Step, stepping
from trtcache.lifecycle import AliasRebuildRequest
from trtcache.parts import Part
from trtcache.store.job import PartitionResult
from trtcache.store.manifests import StoredPart
from trtcache.store.names import part_name
from trtcache.support.checksums import FileDigest


@dataclass(frozen=True)
class Act:
    do: object
    holds: object  # true from when `do` has returned


def is_served(desk, order):
    record = desk.service.record(order.key)
    return record.status == "ready" and hashlib.sha256(desk.engine(order.key)).hexdigest() == record.engine.sha256


def publish_an_int8_engine(desk):
    order = Order("int8", labels={"team": "a"})

    def labels(desk):
        return desk.service.record(order.key).labels

    def build(desk):
        if desk.service.record(order.key).status == "failed":
            desk.submit(order, upload=False)
        desk.work()
        desk.service.record(order.key).raise_if_failed()

    return [
        Act(lambda desk: desk.submit(order), lambda desk: labels(desk)["team"] == "a"),
        Act(build, lambda desk: is_served(desk, order) and desk.files.table(order.key)),
        Act(lambda desk: desk.service.pin(order.key), lambda desk: desk.service.record(order.key).pinned),
        Act(lambda desk: desk.submit(order, upload=False, labels={"b": "2"}), lambda desk: labels(desk)["b"] == "2"),
    ]


def hand_over_and_then_keep(desk):
    order = Order(use_static_engine=False, inspector_serialize=False)
    desk.submit(order)

    def is_complete(desk):
        record = desk.service.record(order.key)
        return is_served(desk, order) and record.engine.kept and "info" in record.links

    return [
        Act(lambda desk: desk.build(order, upload=False), lambda desk: is_served(desk, order)),
        Act(
            lambda desk: desk.build(order, upload=False, use_static_engine=True, inspector_serialize=True), is_complete
        ),
    ]


def upload_at_the_cost_of_an_engine(desk):
    old, pinned, data = Order(labels={"a": "1"}), Order(), bytes(40_000)
    desk.padding = 30_000
    desk.build(old)
    desk.service.pin(desk.build(pinned).key)

    def holds(desk):
        has_blob = desk.store.uploads.is_intact(models.digest(data))
        return has_blob and is_served(desk, pinned) and not desk.layout.entry(old.key).exists()

    return [Act(lambda desk: desk.store.uploads.size(models.digest(data)) or desk.put_blob(data), holds)]


def release_members_and_rebuild(desk):
    """The encoder's entry has no source, as from trtcache 0.1, and the decoder's model has been evicted."""
    encoder, decoder = Order(), Order()
    asked = AliasRebuildRequest(target={"compute_capability": "8.9"})
    for order in (encoder, decoder):  # A rebuild's jobs are ordinary ones, which the other stories break off.
        desk.build(order, target=asked.target)
    members = {"encoder": [desk.build(encoder).key], "decoder": [desk.build(decoder).key]}
    desk.directory.entries.rewrite_manifest(desk.files.manifest(encoder.key).model_copy(update={"source": None}))
    desk.directory.remove_item("blobs", models.digest(decoder.files["model"])[7:])
    desk.directory.inventory.refresh("engines", encoder.key)

    def hit(order, **how):
        """A hit is served even if the disk refuses its source. Then the next hit stores it."""

        def holds(desk):
            return is_served(desk, order) and desk.submit(order, **how).source.kept

        return Act(lambda desk: desk.submit(order, **how), holds)

    def sizes(desk):
        """The number of engines of each member, in every revision. Members never move apart."""
        alias = desk.service.aliases.get("speech")
        return [[len(it) for it in revision.members.values()] for revision in (alias, *alias.history)]

    def rebuild(desk):
        for engine in desk.service.rebuilds.alias("speech", asked).engines:
            if engine.error:
                raise engine.error.to_error()

    return [
        hit(encoder, upload=False),
        Act(lambda desk: desk.service.aliases.set("speech", members), lambda desk: sizes(desk)[-1] == [1, 1]),
        hit(decoder),
        Act(rebuild, lambda desk: sizes(desk) == [[2, 2], [1, 1]]),
    ]


def import_a_plan_and_sign_it(desk):
    data, keys = signing.plan(), []

    def add(desk):
        keys[:] = [signing.import_plan(desk, data, labels={"a": "1"}).key]

    def is_signed(name):
        return lambda desk: desk.service.signatures.of_alias(name) and desk.service.signatures.of_engine(keys[0])

    def set_unsigned(desk):
        desk.service.aliases.set("unsigned", keys)

    return [
        Act(add, lambda desk: desk.engine(keys[0]) == data and desk.service.record(keys[0]).labels == {"a": "1"}),
        Act(set_unsigned, lambda desk: desk.service.aliases.get("unsigned").keys == keys),
        Act(lambda desk: desk.service.signatures.sign_alias("unsigned"), is_signed("unsigned")),
        Act(lambda desk: desk.service.aliases.set("signed", keys), is_signed("signed")),
    ]


def import_an_archive(desk):
    with quick_folder() as folder, open_desk(folder) as origin:
        origin.service.aliases.set("a", [origin.build(order := Order("int8", labels={"a": "1"})).key])
        data = signing.archive_of(origin, "a")

    def holds(desk):
        is_whole = is_served(desk, order) and desk.files.table(order.key) and desk.service.record(order.key).labels
        return is_whole and desk.service.signatures.of_alias("a") and desk.service.verify(dry_run=True).unsigned == []

    return [Act(lambda desk: signing.import_archive(desk, data), holds)]


STORIES = [
    import_a_plan_and_sign_it,
    import_an_archive,
    release_members_and_rebuild,
    publish_an_int8_engine,
    hand_over_and_then_keep,
    upload_at_the_cost_of_an_engine,
]


@dataclass(frozen=True)
class Scene:
    """One act, and the directory as it was before it."""

    act: Act
    earlier: list[Act]
    steps: list[Step]
    start: Path

    def copy(self):
        shutil.rmtree(folder := self.start.with_name("run"), ignore_errors=True)
        return shutil.copytree(self.start, folder)

    def assert_nothing_is_lost(self, desk):
        desk.assert_whole()
        assert all(act.holds(desk) for act in self.earlier)

    def retry(self, desk):
        self.act.do(desk)
        assert self.act.holds(desk)
        desk.assert_tidy()


def open_desk(folder):
    return Desk(folder, max_size=100_000, signing_key=signing.key_pair().private)


def scenes(folder, story):
    with open_desk(folder / "story") as desk:
        acts = story(desk)
    for number, act in enumerate(acts):
        start = shutil.copytree(folder / "story", folder / f"before-{number}")
        with open_desk(folder / "story") as desk, stepping() as steps:
            act.do(desk)
        yield Scene(act, acts[:number], steps, start)


def partition(desk, *orders):
    """The key of a new model with these parts, and theirs. Their jobs are left waiting."""

    def cut(settings, job, folder, is_wanted):
        parts, files = [], {}
        for index, order in enumerate(orders):
            (path := folder / part_name(index, "onnx")).write_bytes(order.files["model"])
            files[path.name] = FileDigest.of_file(path)
            part = Part(index=index, kind="engine", nodes=[], node_count=3, inputs=[], outputs=[])
            parts.append(StoredPart(part=part, request=order.request()))
        return PartitionResult(parts, files, [], 0)

    key = desk.submit(Order(partition=True)).key
    desk.work_on(key, cut)
    whole = desk.service.record(key)
    assert whole.status == "building"
    return key, [part.key for part in whole.parts]
