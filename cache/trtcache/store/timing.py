"""The timings of tactics, which builds for one GPU share."""

import hashlib
import logging
from collections.abc import Callable

from trtcache.capabilities import Gpu
from trtcache.store import durable
from trtcache.store.layout import Layout
from trtcache.store.locks import Locks
from trtcache.support.checksums import canonical_json
from trtcache.target import Target

_DIGEST_BYTES = 32

_log = logging.getLogger(__name__)


class TimingCache:
    """One file for each target and kind of GPU: a SHA-256, then TensorRT's bytes. Losing it costs only time."""

    def __init__(self, layout: Layout, target: Target, gpu: Gpu) -> None:
        # With hardware compatibility the target names no GPU, but timings hold only for the one that took them.
        name = hashlib.sha256(canonical_json([target.model_dump(), gpu.name, gpu.sm_count])).hexdigest()
        self._layout = layout
        self._path = layout.root / "timing" / name
        self._lock = Locks(layout).timing(name)

    def read(self) -> bytes:
        """Empty where there is none, or it is damaged."""
        try:
            stored = self._path.read_bytes()
        except FileNotFoundError:
            return b""
        digest, timings = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(timings).digest() != digest:
            _log.warning("The timing cache %s is damaged and will be replaced", self._path.name)
            return b""
        return timings

    def update(self, merge: Callable[[bytes], bytes]) -> None:
        """`merge` is given what is stored now, which another build may have added to, and returns its replacement."""
        with self._lock:
            timings = merge(self.read())
            durable.write_file(self._layout, self._path, hashlib.sha256(timings).digest() + timings)
