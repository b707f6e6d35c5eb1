"""A directory is the tier of one bucket, for good. What it holds and the bucket does not is taken for deleted."""

from trtcache.errors import UnavailableError
from trtcache.store import durable
from trtcache.store.bucket.mirror import read_bytes
from trtcache.store.bucket.remote import Identity, Remote
from trtcache.store.bucket.throttling import BucketThrottledError
from trtcache.store.layout import Layout, keys_in
from trtcache.store.outage import BucketDownError
from trtcache.support.checksums import DamagedError


def bound_to(layout: Layout) -> Identity | None:
    try:
        return Identity.load(read_bytes(layout.binding) or b"")
    except DamagedError:
        return None


def bind(layout: Layout, identity: Identity) -> None:
    durable.write_file(layout, layout.binding, identity.dump())


def check_binding(layout: Layout, remote: Remote) -> None:
    """Binds a directory that has nothing to lose. One that is bound opens during an outage too, to serve its hits."""
    try:
        identity = remote.identify()
    except BucketDownError as error:
        will_pass = remote.objects.breaker.is_tripped or isinstance(error, BucketThrottledError)
        if will_pass and (bound := bound_to(layout)) and bound.url == remote.objects.url:
            return
        raise
    # In this order, as another process may bind the directory and begin to fill it meanwhile.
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
