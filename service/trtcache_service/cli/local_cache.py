"""A cache directory behind the methods of `trtcache.Client`, with no server."""

import json
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from trtcache.aliases import Alias, Node
from trtcache.client.files import CHUNK_BYTES, OnProgress, replacing
from trtcache.client.names import hex_digest, ready_engine
from trtcache.client.submission import Submission
from trtcache.errors import TrtcacheError
from trtcache.explain import Diff
from trtcache.parts import Analysis
from trtcache.record import CalibrationRecord, Record, Stats
from trtcache.request import validate
from trtcache.store.cleaning import tidy
from trtcache.store.listing import Filter
from trtcache.target import AvailableTarget
from trtcache.upkeep import Pruning, Verification
from trtcache_service.engines import upkeep
from trtcache_service.engines.aliases import Expected
from trtcache_service.engines.local_files import Submit, submit_files
from trtcache_service.engines.service import EngineService
from trtcache_service.engines.stats import cache_stats
from trtcache_service.engines.ticket import AnyRecord, Ticket
from trtcache_service.settings import Settings

_Answer = TypeVar("_Answer")

_POLL_SECONDS = 0.1
_PAGE_ITEMS = 1000


@contextmanager
def open_local_cache(**flags: Any) -> Iterator["LocalCache"]:
    with EngineService(Settings.from_flags(**flags)) as service:
        yield LocalCache(service)


class LocalCache:
    def __init__(self, service: EngineService) -> None:
        self.service = service

    def build(self, model: Submission, *, wait: bool = True, progress: OnProgress | None = None) -> Record:
        """A job that is not waited for stops with this process, and the next to ask about its key takes it over."""
        ticket = self._submit(self.service.admission.submit, model)
        if wait and ticket.record.lacks_table:
            with suppress(TrtcacheError):  # the engine is sound, and its record says that the table is missing
                self.calibrate(model, progress=progress)
                return self.why(model)
        return self._see_through(ticket, self.service.record, progress) if wait else ticket.answer()

    def why(self, model: Submission, *, progress: OnProgress | None = None) -> Record:
        return self._submit(partial(self.service.admission.submit, dry_run=True), model).answer()

    def calibrate(self, submission: Submission, *, progress: OnProgress | None = None) -> CalibrationRecord:
        calibrations = self.service.calibrations
        return self._see_through(self._submit(calibrations.submit, submission), calibrations.record, progress)

    def analyze(self, submission: Submission, *, progress: OnProgress | None = None) -> Analysis:
        analyses = self.service.analyses
        return analyses.result(
            self._see_through(self._submit(analyses.submit, submission), analyses.record, progress).key
        )

    def wait(self, key: str, *, progress: OnProgress | None = None) -> Record:
        return self._follow(self.service.record, hex_digest(key), progress)

    def fetch(
        self, engine: str | Record, path: Path, *, sha256: str | None = None, progress: OnProgress | None = None
    ) -> Record:
        record, file = ready_engine(engine, sha256, self.service.record)
        with self.service.files.engine(record.key, file.sha256).file as source, replacing(path) as target:
            shutil.copyfileobj(source, target, CHUNK_BYTES)
        return record

    def resolve(self, alias: str, **node: Any) -> Record:
        return self.service.aliases.resolve(alias, validate(Node, node))[0]

    def fetch_model(
        self, key: str, path: Path, *, part: int | None = None, data: bool = False, progress: OnProgress | None = None
    ) -> None:
        files, key = self.service.files, hex_digest(key)
        opened = files.saved_model(key, data=data) if part is None else files.part(key, part, data=data)
        with opened.file as source, replacing(path) as target:
            shutil.copyfileobj(source, target, CHUNK_BYTES)

    def export(
        self,
        key: str,
        path: Path,
        format: str,
        *,
        name: str | None = None,
        batching: bool = True,
        progress: OnProgress | None = None,
    ) -> None:
        exports = self.service.exports
        with exports.open(hex_digest(key), format, name, batching=batching) as export, replacing(path) as target:
            target.writelines(export.chunks())

    def diff(self, key: str, other: str) -> Diff:
        return self.service.diff(hex_digest(key), hex_digest(other))

    def record(self, key: str) -> Record:
        return self.service.record(hex_digest(key))

    def info(self, key: str) -> dict[str, Any]:
        with self.service.files.info(hex_digest(key)).file as file:
            return dict(json.load(file))

    def log(self, key: str) -> str:
        with self.service.files.log(hex_digest(key)).file as file:
            return file.read().decode(errors="replace")

    def table(self, of: str | CalibrationRecord, format: Any = "tensorrt", header: str | None = None) -> bytes:
        from trtcache_service.engines.table_forms import convert_table

        service = self.service
        text = service.files.table(hex_digest(of)) if isinstance(of, str) else service.calibrations.table(of.key)
        return convert_table(text, format, header)

    def engines(self, **filters: str | Sequence[str] | None) -> Iterator[Record]:
        fields = {"label": "labels", "q": "search"}
        given: dict[str, Any] = {fields.get(name, name): value for name, value in filters.items() if value}
        self.service.store.inventory.reconcile()
        cursor = None
        while True:
            page = self.service.list(Filter(**given), cursor, _PAGE_ITEMS)
            yield from page.items
            if (cursor := page.next) is None:
                return

    def pin(self, key: str) -> None:
        self.service.pin(hex_digest(key))

    def unpin(self, key: str) -> None:
        self.service.unpin(hex_digest(key))

    def delete(self, key: str) -> None:
        self.service.delete(hex_digest(key))

    def cancel(self, key: str) -> Record:
        return self.service.cancel(hex_digest(key))

    def aliases(self) -> list[Alias]:
        return self.service.aliases.all()

    def alias(self, name: str) -> Alias:
        return self.service.aliases.get(name)

    def set_alias(self, name: str, keys: Sequence[str], *, expected: Expected = None) -> Alias:
        return self.service.aliases.set(name, list(map(hex_digest, keys)), expected)[0]

    def roll_back_alias(self, name: str, to: int | None = None, *, expected: Expected = None) -> Alias:
        return self.service.aliases.roll_back(name, to, expected)

    def delete_alias(self, name: str, *, expected: Expected = None) -> None:
        self.service.aliases.delete(name, expected)

    def verify(self, *, dry_run: bool = False) -> Verification:
        return upkeep.verify(self.service, dry_run=dry_run)

    def prune(self, *, max_size: str | None = None, unused_for: str | None = None, dry_run: bool = False) -> Pruning:
        return upkeep.prune(self.service, max_size, unused_for, dry_run=dry_run)

    def stats(self) -> Stats:
        self.service.store.inventory.reconcile()
        return cache_stats(self.service.store)

    def targets(self) -> list[AvailableTarget]:
        return self.service.host.targets()

    def _submit(self, submit: Submit[_Answer], submission: Submission) -> _Answer:
        return submit_files(self.service.store, submit, submission.request, lambda: submission.files)

    def _see_through(
        self, ticket: Ticket[AnyRecord], read: Callable[[str], AnyRecord], progress: OnProgress | None
    ) -> AnyRecord:
        if not ticket.record.is_active:
            return ticket.answer()
        tidy(self.service.store)  # where no server runs, nobody else does
        return ticket.answer(self._follow(read, ticket.record.key, progress))

    def _follow(self, read: Callable[[str], AnyRecord], key: str, progress: OnProgress | None) -> AnyRecord:
        ended = threading.Event()
        with self.service.runner.listening(key, ended.set), closing(self.service.follow(key)) as feed:
            while True:
                ended.clear()
                record = read(key)
                for advance in feed.read():
                    if progress:
                        progress(advance)
                if not record.is_active:
                    record.raise_if_failed()
                    return record
                if isinstance(record, Record) and record.parts:
                    self._tend_parts(record, progress)
                ended.wait(_POLL_SECONDS)

    def _tend_parts(self, whole: Record, progress: OnProgress | None) -> None:
        """Their jobs have keys of their own, and with no server nobody else takes over those of a stopped command."""
        for part in whole.parts or []:
            if part.key:
                self.service.runner.adopt(part.key)
        if progress and whole.progress:
            progress(whole.progress)
