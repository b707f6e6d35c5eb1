"""What a team's token may import."""

from contextvars import copy_context

import pytest

from tests.support.desk import Desk, Order, flip
from tests.support.signing import archive_of, import_archive, repacked
from trtcache.errors import ForbiddenError
from trtcache_service.engines.oci.image import ALIAS_LABEL
from trtcache_service.tokens import Grant, current_grant


def _as_team(desk, archive):
    context = copy_context()
    context.run(current_grant.set, Grant("speech", "build", ("speech-*",)))
    return context.run(import_archive, desk, archive)


def test_a_team_imports_only_its_aliases_and_replaces_no_engine_of_another(desk, folder):
    key = desk.build(Order()).key
    for name in ("speech-en", "vision"):
        desk.service.aliases.set(name, [key])
    own = archive_of(desk, "speech-en")
    with Desk(folder / "site") as site:
        for archive in (archive_of(desk, "vision"), repacked(own, labels=lambda it: it.pop(ALIAS_LABEL))):
            with pytest.raises(ForbiddenError):
                _as_team(site, archive)
        assert site.listed() == []
        assert _as_team(site, own).alias.keys == [key]

        site.service.aliases.set("vision", [key])
        assert not _as_team(site, own).changed
        flip(next(site.layout.entry(key).glob("*.engine")))
        with pytest.raises(ForbiddenError, match="another alias uses"):
            _as_team(site, own)
