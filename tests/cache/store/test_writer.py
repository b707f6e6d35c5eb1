import errno
import hashlib
import os
from contextlib import closing

import pytest

from trtcache.store.store import Store

_DATA = os.urandom(1 << 20) * 20


@pytest.fixture
def blobs(tmp_path):
    with closing(Store(tmp_path)) as store:
        store.open()
        yield store.uploads


def test_pieces_of_any_size_are_hashed_in_order(blobs):
    with closing(blobs.begin()) as upload:
        for piece in (_DATA[:7], _DATA[7:-9], _DATA[-9:]):
            upload.write(piece)
        blobs.keep_after_hit(upload)
    assert blobs.is_intact(f"sha256:{hashlib.sha256(_DATA).hexdigest()}")


def test_a_fault_in_an_early_flush_is_not_lost(blobs, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fdatasync", fail)
    with closing(blobs.begin()) as upload:
        upload.write(_DATA[: 8 << 20])
        with pytest.raises(OSError, match="Input/output"):
            blobs.keep_after_hit(upload)
        assert blobs.size(upload.finish()) is None
