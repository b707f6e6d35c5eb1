"""Binding a cache directory to one bucket for good.

Whatever a bound directory holds and its bucket lacks counts as deleted, so the wrong bucket would empty it.
"""

from trtcache.errors import UnavailableError
from trtcache.store.bucket.bucket import Bucket, Identity
from trtcache.store.bucket.throttling import BucketThrottledError
from trtcache.store.disk.layout import Layout, keys_in
from trtcache.store.outage import BucketDownError
from trtcache.support import durable
from trtcache.support.checksums import DamagedError


def bound_to(layout: Layout) -> Identity | None:
    try:
        return Identity.load(durable.read_if_present(layout.binding) or b"")
    except DamagedError:
        return None


def bind(layout: Layout, identity: Identity) -> None:
    layout.scratch.write_file(layout.binding, identity.dump())


def check_binding(layout: Layout, bucket: Bucket) -> None:
    """Bind an empty directory, and refuse any other that is not this bucket's. A bound one opens during an outage."""
    try:
        identity = bucket.identify()
    except BucketDownError as error:
        will_pass = bucket.objects.breaker.is_tripped or isinstance(error, BucketThrottledError)
        if will_pass and (bound := bound_to(layout)) and bound.url == bucket.objects.url:
            return
        raise
    # The contents are read before the binding, since another process may bind the directory and fill it meanwhile.
    has_own = any((layout.keys("engines"), keys_in(layout.pins), any(layout.root.glob("aliases/*"))))
    if (bound := bound_to(layout)) is None and has_own:
        raise UnavailableError(
            f"The cache directory {layout.cache_dir} has engines, pins or aliases of its own. Move them into "
            f"{identity.url} with `trtcache move-in`, or choose an empty directory with --cache-dir."
        )
    if bound and bound.id != identity.id:
        raise UnavailableError(
            f"The cache directory {layout.cache_dir} holds copies from {bound.url}, and {identity.url} is another "
            "bucket or has been emptied since. Check TRTCACHE_BUCKET, or choose an empty directory with --cache-dir."
        )
    if bound != identity:
        bind(layout, identity)
