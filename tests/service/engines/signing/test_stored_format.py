"""A directory and an archive that an earlier version wrote. Never change them."""

import shutil

import pytest

from tests.support.paths import FIXTURES
from trtcache_service.local_cache import LocalCache
from trtcache_service.settings import Settings

_FIXTURE = FIXTURES / "v1-signatures"


@pytest.mark.parametrize("source", ["directory", "archive.tar"])
def test_stored_signatures_and_imports_still_verify(source, tmp_path):
    if source == "directory":
        shutil.copytree(_FIXTURE / source, tmp_path / "cache")
    with LocalCache(Settings(cache_dir=tmp_path / "cache", verify_key=_FIXTURE / "public.pem")) as cache:
        if source == "archive.tar":
            assert cache.import_archive(_FIXTURE / source).alias.revision == 1
        built, imported = (cache.resolve("pair:prod", member=member) for member in ("built", "imported"))
        for record in (built, imported):
            cache.fetch(record, tmp_path / "engine")
        assert (built.source.imported, imported.source.imported) == (False, True)
        assert ((found := cache.verify()).damaged, found.unsigned) == ([], [])
        assert cache.import_engine(tmp_path / "engine", imported.target.model_dump()).cached  # The key is the same.
