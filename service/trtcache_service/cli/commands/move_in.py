"""`trtcache move-in`."""

import json
import sys
from collections import Counter
from dataclasses import asdict

from typer import Exit

from trtcache.cli.output import reported_failures
from trtcache.errors import InvalidOptionsError
from trtcache_service.cli.flags import common


def move_in(
    bucket: common.Bucket = None,
    as_json: common.AsJson = False,
    cache_dir: common.CacheDir = None,
    index_dir: common.IndexDir = None,
) -> None:
    """Move a cache directory's contents into a bucket. Stop the directory's servers first.

    The directory then serves as the bucket's local cache. The exit status is 1 if anything was left out.
    """
    from trtcache.store.store import move_into_bucket
    from trtcache_service.settings import Settings

    with reported_failures(as_json=as_json):
        settings = Settings.from_flags(cache_dir=cache_dir, index_dir=index_dir, bucket=bucket)
        if settings.bucket is None:
            raise InvalidOptionsError("No bucket is named. Give --bucket s3://NAME/PREFIX, or set TRTCACHE_BUCKET.")
        results = list(move_into_bucket(settings.cache_dir, settings.index_dir, settings.bucket))
    moved, left_out = Counter(it.kind for it in results if not it.fault), [it for it in results if it.fault]
    if as_json:
        print(json.dumps({"moved": moved, "left_out": list(map(asdict, left_out))}, indent=2))
    for it in [] if as_json else left_out:
        print(f"{it.kind}/{it.name}: {it.fault}")
    counts = ", ".join(f"{kind} {count:,}" for kind, count in moved.items()) or "nothing"
    print(
        f"Moved {counts}; {len(left_out):,} left out. Use TRTCACHE_BUCKET={settings.bucket} from now on.",
        file=sys.stderr,
    )
    raise Exit(1 if left_out else 0)
