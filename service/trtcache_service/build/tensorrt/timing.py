"""Carrying the timings of tactics from one build to the next."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trtcache.capabilities import Feature, Gpu
from trtcache.support.checksums import canonical_json
from trtcache.target import Target
from trtcache_service.build.tensorrt.backend import Backend


def timing_key(target: Target, gpu: Gpu) -> str:
    """With hardware compatibility the target names no GPU, but timings hold only for the GPU that measured them."""
    return hashlib.sha256(canonical_json([target.model_dump(), gpu.name, gpu.sm_count])).hexdigest()


@contextmanager
def shared_timings(backend: Backend, config: Any) -> Iterator[None]:
    """Gives the build in the block the target's timings, and afterwards stores those that it added."""
    if not backend.has(Feature.TIMING_CACHE) or backend.device is None:
        yield
        return
    key = timing_key(backend.choice.target, backend.device.gpu)
    earlier = backend.store.timing.get(key) or b""
    cache = config.create_timing_cache(earlier)  # it must outlive the build
    if cache is not None and config.set_timing_cache(cache, ignore_mismatch=False):
        backend.log.write("info", f"Starting from a timing cache of {len(earlier):,} bytes.")
    else:
        backend.log.write("info", "TensorRT does not take the stored timing cache, so it will be replaced.")
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, ignore_mismatch=False)
    backend.logger.errors.clear()  # Errors about a rejected timing cache must not be blamed on the build.

    yield

    def merge(latest: bytes) -> bytes:
        if latest != earlier and (others := config.create_timing_cache(latest)) is not None:
            cache.combine(others, ignore_mismatch=False)
        return bytes(cache.serialize())

    try:
        backend.store.timing.update(key, merge)
    except OSError as error:  # The build must not fail over its timing cache.
        backend.log.write("warning", f"The timing cache could not be stored: {error}")
