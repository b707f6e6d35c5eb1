"""Writing the note that lets the next equal `trtcache build` take the shortcut."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from trtcache.client.files import file_sha256
from trtcache.errors import TrtcacheError
from trtcache.record import Record
from trtcache.request import BuildRequest
from trtcache.store.layout import engine_name
from trtcache.store.states import Watch
from trtcache_service.cli.report import BuildReport
from trtcache_service.cli.request_flags import EngineFlags, data_paths
from trtcache_service.cli.shortcut import Note, Shortcut

if TYPE_CHECKING:
    from trtcache_service.engines.service import EngineService

_SETTLE_SECONDS = 0.025  # a watch takes no younger file


class NoteTaker:
    """Make it before the options file is read, so that it can tell if that changes meanwhile."""

    def __init__(self, shortcut: Shortcut, flags: EngineFlags) -> None:
        self._shortcut = shortcut
        self._files = data_paths(*flags.groups)
        self._options_file = flags.source.options
        self._options = self._options_digest()

    def leave(
        self, service: "EngineService", request: BuildRequest, key: str, report: Callable[[Record], BuildReport]
    ) -> None:
        """Only for a plain hit: one that changes nothing, and whose key rests on no files but the command's."""
        options = request.options
        is_plain = all(path.is_file() for path in self._files.values())
        if not is_plain or options.plugins or options.debug.save_model:
            return
        host = service.host
        time.sleep(_SETTLE_SECONDS)
        with suppress(TrtcacheError, OSError):
            started = time.time_ns()
            hit = service.admission.submit(request, {}, dry_run=True).answer()
            entry, code = service.watch(key, started), Watch.since(self._shortcut.started_ns, _code())
            if not (entry and code and hit.key == key and hit.cached and hit.engine and hit.engine.kept):
                return
            has_info = "info" in hit.links or not options.inspector_serialize
            if not (has_info and options.labels.items() <= hit.labels.items() and host.last_report):
                return
            if self._options is None or self._options != self._options_digest():
                return
            inputs = {str(path): _digits(getattr(request, part)) for part, path in self._files.items()}
            note = Note(
                question=self._shortcut.question,
                model=_digits(request.model),
                inputs=inputs | self._options,
                external_data={location: _digits(it) for location, it in request.external_data.items()},
                probe_arguments=host.probe_arguments,
                machine=host.last_report,
                states=entry.states | code.states,
                cache_dir=str(service.settings.cache_dir),
                engine=str(service.store.layout.entry(key) / engine_name(key)),
                sha256=hit.engine.sha256,
                index_file=str(service.store.index_path),
                build_seconds=hit.build_seconds or 0,
                report=report(hit),
            )
            self._shortcut.leave(note)

    def _options_digest(self) -> dict[str, str] | None:
        """None for what can be read only once, such as a pipe."""
        if (path := self._options_file) is None:
            return {}
        with suppress(OSError):
            return {str(path): file_sha256(path)} if path.is_file() else None
        return None


def _digits(digest: str) -> str:
    return digest.removeprefix("sha256:")


def _code() -> list[Path]:
    """trtcache's own modules, and the folders that change when any package is installed."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("trtcache")]
    folders = [it for it in map(Path, sys.path) if it.name in ("site-packages", "dist-packages")]
    return [Path(module.__file__) for module in modules if module.__file__] + folders
