"""`trtcache pull`, which in the full install can also read a local cache."""

from trtcache.cli.flag_groups import with_flag_groups
from trtcache.cli.pull import PULL_HELP, PullFlags, run_pull
from trtcache_service.cli.connection import CacheLocation


@with_flag_groups
def pull(*, flags: PullFlags, location: CacheLocation) -> None:
    run_pull(flags, location.open(must_exist=True))


pull.__doc__ = PULL_HELP
