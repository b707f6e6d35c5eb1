"""The checks of a server: whether it answers and accepts the token, and what it can build."""

from collections.abc import Iterator
from pathlib import Path

from trtcache.client.client import Client
from trtcache.errors import TrtcacheError
from trtcache.support.temporary import temporary_folder
from trtcache.support.text import format_size
from trtcache.target import AvailableTarget
from trtcache_service.doctor.builds import write_sample_model
from trtcache_service.doctor.findings import Finding, plugin_finding


def check_server(client: Client, *, build: bool) -> Iterator[Finding]:
    """Run the checks in order, and stop at the first that fails. With `build`, also build for every target."""
    check = "server"
    try:
        stats = client.stats()
        use = f"{format_size(stats.size)} of {format_size(stats.max_size)}"
        yield Finding(check, "ok", f"{client.server} holds {use}; {stats.building + stats.queued} jobs")
        check = "targets"
        targets = client.targets()
        yield from (Finding(f"target {number}", "ok", it.describe()) for number, it in enumerate(targets))
        check = "plugins"
        yield from map(plugin_finding, client.plugins())
        check = "build"
        yield from (_build(client, target) for target in targets if build)
    except TrtcacheError as error:
        yield Finding(check, "problem", error.detail)


def _build(client: Client, target: AvailableTarget) -> Finding:
    """The engine is not kept, so that every run really builds."""
    with temporary_folder() as name:
        write_sample_model(folder := Path(name))
        options = {"target": {"gpu": target.gpu}, "use_static_engine": False, "labels": {"made_by": "doctor"}}
        record = client.fetch(client.build(folder / "model.onnx", options), folder / "model.engine")
    assert record.engine is not None
    where = f" on {target.gpu}" if target.gpu else ""
    return Finding(f"build{where}", "ok", f"{record.engine.size:,} bytes in {record.build_seconds:.1f} s, and fetched")
