"""Promise 1: damage costs only what the damaged file holds."""

import errno
import os
from pathlib import Path

import pytest

from tests.support.desk import DAMAGES, Order, flip, make_older, truncate
from tests.support.production import SIDE_FILES, Production, matching, readable
from tests.support.stories import partition
from trtcache.aliases import Node
from trtcache.errors import InUseError, UnavailableError
from trtcache.store.names import info_name


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(("kind", "ending", "lost"), SIDE_FILES)
def test_a_sound_engine_outlives_every_other_file(desk, kind, ending, lost, damage):
    production = Production(desk)
    files = [str(it) for it in (desk.layout.root / kind).rglob("*") if it.is_file()]
    damage(Path(matching(files, ending)))
    production.assert_only_loss_is(desk, lost)
    assert desk.layout.keys("damaged") == []


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES])
@pytest.mark.parametrize(("kind", "ending"), [it[:2] for it in SIDE_FILES])
def test_a_file_that_cannot_be_read_hides_no_engine_and_is_not_removed(desk, monkeypatch, kind, ending, code):
    production, real_open = Production(desk), Path.open
    unreadable = Path(matching([str(it) for it in (desk.layout.root / kind).rglob("*") if it.is_file()], ending))
    content = unreadable.read_bytes()

    def failing_open(path, *arguments, **keywords):
        if path == unreadable:
            raise OSError(code, os.strerror(code))
        return real_open(path, *arguments, **keywords)

    with monkeypatch.context() as patched:
        patched.setattr(Path, "open", failing_open)
        assert desk.service.aliases.resolve("detector:prod", Node())[0].key == production.key
        assert (desk.listed(), desk.engine(production.key)) == ([production.key], production.engine)
    assert unreadable.read_bytes() == content
    assert desk.service.record(production.key).labels == {"team": "a"}


def test_verify_reports_each_side_file_and_restores_those_with_a_backup(desk):
    production = Production(desk)
    restored = [desk.layout.entry(production.key) / "manifest.json", *desk.layout.root.glob("aliases/*/1/alias.json")]
    for path in [*restored, desk.layout.entry(production.key) / "build.log"]:
        flip(path)
    for dry_run in (True, False):
        engine, alias = (it.fault for it in desk.store.verify(dry_run=dry_run) if it.fault)
        assert ("manifest.json is" in engine, "build.log" in engine, "revision 1" in alias) == (True, True, True)
    assert all(path.read_bytes() == path.with_suffix(".json.bak").read_bytes() for path in restored)
    assert "build.log was damaged" in desk.service.record(production.key).warnings[-1]
    desk.assert_whole()


def test_verify_gives_an_older_entry_and_alias_their_backups(desk):
    key = Production(desk).key
    for path in (backups := list(desk.layout.root.rglob("*.bak"))):
        path.unlink()
    make_older(desk.layout.entry(key), 1000)
    last_use = desk.layout.entry(key).stat().st_mtime
    assert [it for it in desk.store.verify() if it.fault] == []
    assert ([path.exists() for path in backups], desk.layout.entry(key).stat().st_mtime) == ([True, True], last_use)


def test_info_is_written_again_from_a_log_that_has_it_and_never_from_one_that_has_not(desk):
    key = desk.build(order := Order(), inspector_serialize=False).key
    desk.submit(order)
    info = readable(desk, key)["info"]
    flip(path := desk.layout.entry(key) / info_name(key))
    assert readable(desk, key)["info"] == info == path.read_bytes()

    other = desk.build(order := Order(), inspector_serialize=False).key
    flip(desk.layout.entry(other) / "build.log")
    assert (desk.submit(order).cached, readable(desk, other), desk.builds) == (True, {}, 2)


@pytest.mark.parametrize("damage", DAMAGES)
def test_an_alias_that_cannot_be_read_protects_all_that_it_may_name(desk, damage, caplog):
    aliases, (first, second) = desk.service.aliases, (desk.build(Order()).key for _ in range(2))
    for key in (first, second):
        aliases.set("prod", [key])
    for path in list(desk.layout.root.glob("aliases/prod/2/*")):
        damage(path)
    desk.store.prune(unused_for=0)
    assert set(desk.listed()) == {first, second}
    with pytest.raises(InUseError, match="may be in the alias prod"):
        desk.service.delete(second)
    with pytest.raises(UnavailableError, match="damaged"):
        aliases.resolve("prod", Node())
    assert [(it.name, it.damaged) for it in aliases.all()] == [("prod", True)]
    assert [it.keys for it in aliases.get("prod").history] == [[first]]
    assert (caplog.text.count("Revision 2 of the alias prod is damaged"), desk.store.stats().damaged) == (1, 1)

    assert aliases.roll_back("prod").keys == [first]
    desk.store.prune(unused_for=0)
    assert desk.listed() == [first]


def test_an_alias_that_cannot_be_read_keeps_the_sources_that_it_may_need(desk):
    desk.service.aliases.set("prod", [key := desk.build(Order()).key])
    for path in (desk.layout.root / "aliases/prod/1").iterdir():
        path.write_bytes(b"")
    desk.service.prune(unused_for="0s", max_size="1B")
    with pytest.raises(UnavailableError, match=r"Set the alias again\.$"):
        desk.service.aliases.resolve("prod", Node())
    assert desk.service.record(key).source.kept


def test_an_alias_that_cannot_be_read_protects_no_engine_that_came_later(desk):
    desk.service.aliases.set("prod", [named := desk.build(Order()).key])
    for path in (revision := desk.layout.root / "aliases/prod/1").iterdir():
        truncate(path)
    make_older(revision, 3600)
    desk.build(Order())
    desk.store.prune(unused_for=0)
    assert desk.listed() == [named]


def test_the_parts_of_a_pinned_model_outlive_damage_to_the_model(desk):
    whole, parts = partition(desk, Order(), Order())
    desk.work()
    desk.service.pin(whole)
    flip(desk.layout.entry(whole) / "part-0.onnx")
    assert desk.store.entries.get(whole) is None
    for _ in range(2):
        desk.store.prune(unused_for=0)
    assert set(desk.listed()) == set(parts)


def test_a_job_keeps_its_engine_when_its_table_is_lost_during_the_build(desk):
    def lose_the_table(settings, job, folder, is_wanted):
        outcome = desk.replay(settings, job, folder, is_wanted)
        flip(next(desk.layout.root.glob("calibration/*/*/*.cache")))
        return outcome

    desk.work_on(key := desk.submit(Order("int8")).key, lose_the_table)
    assert desk.service.record(key).lacks_table
