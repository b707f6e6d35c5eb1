"""The cache that commands use when they are given no server.

`LocalCache` is the `EngineService` itself, so it inherits every operation. Give a new operation the same name and
arguments in `EngineService` and in `Client`, and commands can call it on either with no code here. mypy checks each
call on a `Cache` against both classes. This module adds only the methods that must be different without HTTP: they read
and write the caller's files directly, or they wait for a job that runs in this process.
"""

import json
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from trtcache.aliases import Alias, AliasKeys, Node, alias_name, member_name
from trtcache.client.checks import checked_keys, hex_digest, ready_engine
from trtcache.client.files import CHUNK_BYTES, OnProgress, StrPath, copy_and_hash, replacing
from trtcache.client.folders import resolve_all
from trtcache.client.lifecycle import ValidationData, comparison_request, promote, promotion_request, rebuild_all
from trtcache.client.submission import Submission
from trtcache.errors import InvalidOptionsError, NotFoundError, SignatureInvalidError, TrtcacheError
from trtcache.lifecycle import AliasRebuild, AliasRebuildRequest, ComparisonRecord, Promotion
from trtcache.parts import Analysis
from trtcache.record import CalibrationRecord, Record, Stats
from trtcache.request import validate
from trtcache.signatures.statements import ALARM, Signed
from trtcache.store.index.listing import Filter
from trtcache.store.names import is_key
from trtcache.store.operations.references import ExpectedState
from trtcache_service.engines.calibrations import convert_table
from trtcache_service.engines.exports.archive import Export
from trtcache_service.engines.local_files import Submit, submit_files, with_files_stored
from trtcache_service.engines.oci.writer import Archive
from trtcache_service.engines.service import EngineService
from trtcache_service.engines.submit_result import AnyRecord, SubmitResult

if TYPE_CHECKING:
    from trtcache.client.client import Client
    from trtcache.client.signatures import SeenRevisions, Verifier
    from trtcache.imports import ImportedArchive

_Answer = TypeVar("_Answer")

_POLL_SECONDS = 0.1
_PAGE_ITEMS = 1000


Cache: TypeAlias = "Client | LocalCache"


class LocalCache(EngineService):
    """A cache directory with the methods of `trtcache.Client`. That class documents them."""

    def build(self, model: Submission, *, wait: bool = True, progress: OnProgress | None = None) -> Record:
        """With `wait=False` the job stops when this process ends. The next process to look up its key resumes it."""
        submit = partial(self.admission.submit, names=model.names)
        submitted = self._submit_files(submit, model)
        if submitted.record.wants_source:
            with suppress(TrtcacheError):  # The hit is valid without its source.
                submitted = self._submit_files(partial(submit, keep_source=True), model)
        if wait and submitted.record.lacks_table:
            with suppress(TrtcacheError):  # The engine is usable, and its record warns that the table is missing.
                self.calibrate(model, progress=progress)
                return self.why(model)
        return self._finish(submitted, self.record, progress) if wait else submitted.answer()

    def why(self, model: Submission, *, progress: OnProgress | None = None) -> Record:
        return self._submit_files(partial(self.admission.submit, dry_run=True), model).answer()

    def calibrate(self, submission: Submission, *, progress: OnProgress | None = None) -> CalibrationRecord:
        calibrations = self.calibrations
        return self._finish(self._submit_files(calibrations.submit, submission), calibrations.record, progress)

    def analyze(self, submission: Submission, *, progress: OnProgress | None = None) -> Analysis:
        analyses = self.analyses
        return analyses.result(
            self._finish(self._submit_files(analyses.submit, submission), analyses.record, progress).key
        )

    def wait(self, key: str, *, progress: OnProgress | None = None) -> Record:
        return self._wait_for_job(self.record, hex_digest(key), progress)

    def fetch(
        self, engine: str | Record, path: StrPath, *, sha256: str | None = None, progress: OnProgress | None = None
    ) -> Record:
        record, file = ready_engine(engine, sha256, self.record)
        if verifier := self._verifier:
            key = hex_digest(engine) if isinstance(engine, str) else engine.key
            verifier.check_engine(self._bundle(self.signatures.of_engine, key), key, file.sha256, record)
        with self.files.engine(record.key, file.sha256).file as source, replacing(path) as target:
            if not verifier:
                shutil.copyfileobj(source, target, CHUNK_BYTES)
            elif copy_and_hash(source, target) != file.sha256:  # The file can change after the store has checked it.
                raise SignatureInvalidError(f"The file of the engine {key} differs from what was signed. {ALARM}")
        return record

    def resolve(self, alias: str, *, member: str | None = None, **node: Any) -> Record:
        wanted, name = validate(Node, node), alias_name(alias)
        check = self._verifier and self._verifier.alias_check(name, member and member_name(member), wanted)
        record, revision = self.aliases.resolve(name, wanted, member)
        if not check:
            return record
        from trtcache.client.signatures import with_signed_parts

        return with_signed_parts(record, check(self._bundle(self.signatures.of_alias, name, revision), record))

    def check_parts(self, record: Record, files: Mapping[str, Path]) -> None:
        if verifier := self._verifier:
            from trtcache.client.signatures import require_signed_parts

            bundle = self._bundle(self.signatures.of_engine, record.key)
            require_signed_parts(verifier.check_engine(bundle, record.key, None, record), record, files)

    def resolve_members(self, alias: str, **node: Any) -> dict[str, Record]:
        return resolve_all(lambda member: self.resolve(alias, member=member, **node))

    def fetch_model(
        self, key: str, path: Path, *, part: int | None = None, data: bool = False, progress: OnProgress | None = None
    ) -> None:
        files, key = self.files, hex_digest(key)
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
        export: Archive | Export
        key, signed_sha256 = key.strip().lower(), None
        if format.strip().lower() == "oci":
            export = self.archives.of_engine(key) if is_key(key) else self.archives.of_alias(key)
        else:
            if self._verifier and self.record(key).parts:
                raise InvalidOptionsError("No signature covers a partitioned model's export. Pull its parts instead.")
            if self._verifier:
                self.check_signature(key, signed_sha256 := ready_engine(key, None, self.record)[1].sha256)
            export = self.exports.open(hex_digest(key), format, name, batching=batching)
        with export, replacing(path) as target:
            target.writelines(export.chunks())
            if signed_sha256:
                from trtcache.client.signatures import require_signed_export

                require_signed_export(target, format, name, signed_sha256)

    def import_engine(
        self,
        path: Path,
        target: Mapping[str, Any],
        *,
        precision: str | None = None,
        info: Path | None = None,
        calibration_table: Path | None = None,
        labels: Mapping[str, str] | None = None,
        progress: OnProgress | None = None,
    ) -> Record:
        from trtcache.client.imports import checked_import
        from trtcache_service.engines.imports.plans import PlanFiles

        description, _ = checked_import(path, target, precision, labels, info, calibration_table)
        return self.plan_importer.add(PlanFiles(path, path.name, info, calibration_table), description)

    def import_archive(self, path: Path, *, progress: OnProgress | None = None) -> "ImportedArchive":
        return self.archive_importer.add(path)

    def sign(self, key_or_alias: str) -> Signed:
        name = key_or_alias.strip().lower()
        return self.signatures.sign_engine(name) if is_key(name) else self.signatures.sign_alias(name)

    def attestation(self, key_or_alias: str, revision: int | None = None) -> dict[str, Any]:
        name, signatures = key_or_alias.strip().lower(), self.signatures
        return dict(json.loads(signatures.of_engine(name) if is_key(name) else signatures.of_alias(name, revision)))

    def check_signature(self, key: str, sha256: str) -> None:
        if verifier := self._verifier:
            key, sha256 = hex_digest(key), hex_digest(sha256, "SHA-256")
            verifier.check_engine(self._bundle(self.signatures.of_engine, key), key, sha256, None)

    def forget_revision(self, alias: str) -> None:
        self._seen().forget(alias_name(alias))

    def locate(self, key: str) -> str:
        """Return the folder of an engine's files, after downloading them if only the bucket has them."""
        return str(self.store.entries.folder(key))

    def info(self, key: str) -> dict[str, Any]:
        with self.files.info(hex_digest(key)).file as file:
            return dict(json.load(file))

    def log(self, key: str) -> str:
        with self.files.log(hex_digest(key)).file as file:
            return file.read().decode(errors="replace")

    def table(self, of: str | CalibrationRecord, format: Any = "tensorrt", header: str | None = None) -> bytes:
        text = self.files.table(hex_digest(of)) if isinstance(of, str) else self.calibrations.table(of.key)
        return convert_table(text, format, header)

    def engines(self, **filters: str | Sequence[str] | bool | None) -> Iterator[Record]:
        fields = {"label": "labels", "q": "search"}
        given: dict[str, Any] = {
            fields.get(name, name): value for name, value in filters.items() if value or value is False
        }
        self.store.update_index()
        cursor = None
        while True:
            page = self.page(Filter(**given), cursor, _PAGE_ITEMS, count=False)
            yield from page.items
            if (cursor := page.next) is None:
                return

    def list_aliases(self, *, deleted: bool = False) -> list[Alias]:
        return self.aliases.all(deleted=deleted)

    def alias(self, name: str, *, deleted: bool = False) -> Alias:
        return self.aliases.get(name, deleted=deleted)

    def set_alias(
        self, name: str, keys: AliasKeys, *, expected: ExpectedState = None, message: str | None = None
    ) -> Alias:
        return self.aliases.set(name, checked_keys(keys), expected, message)[0]

    def roll_back_alias(
        self, name: str, to: int | None = None, *, expected: ExpectedState = None, message: str | None = None
    ) -> Alias:
        return self.aliases.roll_back(name, to, expected, message)

    def delete_alias(self, name: str, *, expected: ExpectedState = None, message: str | None = None) -> None:
        self.aliases.delete(name, expected, message)

    def compare(
        self,
        key: str,
        other: str,
        validation_data: StrPath,
        *,
        preprocess: Mapping[str, Any] | None = None,
        progress: OnProgress | None = None,
    ) -> ComparisonRecord:
        asked, files = comparison_request(key, other, validation_data, preprocess)
        submitted = with_files_stored(self.store, lambda: self.comparisons.submit(asked), files)
        return self._finish(submitted, self.comparisons.record, progress)

    def promote_alias(
        self,
        name: str,
        keys: AliasKeys,
        validation_data: ValidationData,
        *,
        expected: ExpectedState = None,
        progress: OnProgress | None = None,
        **fields: Any,
    ) -> Promotion:
        asked, files = promotion_request(keys, validation_data, **fields)
        return promote(
            lambda: with_files_stored(self.store, lambda: self.promotions.attempt(name, asked, expected), files),
            lambda comparison: self._wait_for_job(self.comparisons.record, comparison.key, progress),
        )

    def rebuild(
        self,
        key: str,
        options: Mapping[str, Any] | None = None,
        *,
        wait: bool = True,
        dry_run: bool = False,
        progress: OnProgress | None = None,
    ) -> Record:
        submitted = self.rebuilds.engine(hex_digest(key), options or {}, dry_run=dry_run)
        return self._finish(submitted, self.record, progress) if wait and not dry_run else submitted.answer()

    def rebuild_aliases(
        self,
        names: Sequence[str] | None = None,
        target: Mapping[str, Any] | None = None,
        *,
        dry_run: bool = False,
        message: str | None = None,
        progress: OnProgress | None = None,
        on_end: Callable[[AliasRebuild], object] | None = None,
    ) -> list[AliasRebuild]:
        return rebuild_all(
            [alias.name for alias in self.list_aliases()] if names is None else names,
            validate(AliasRebuildRequest, {"target": dict(target or {}), "message": message}),
            partial(self.rebuilds.alias, dry_run=dry_run),
            partial(self.wait, progress=progress),
            on_end,
        )

    def stats(self) -> Stats:
        self.store.update_index()
        return super().stats()

    @cached_property
    def _verifier(self) -> "Verifier | None":
        """Only VERIFY_KEY makes a command verify, as it does with a server."""
        if self.signer.verify_keys is None:
            return None
        from trtcache.client.signatures import Verifier

        return Verifier(self.signer.verify_keys, self._seen())

    def _seen(self) -> "SeenRevisions":
        from trtcache.client.signatures import SeenRevisions

        return SeenRevisions(self.store.cache_dir, "local")

    def _bundle(self, read: Callable[..., bytes], *subject: object) -> bytes | None:
        with suppress(NotFoundError):
            return read(*subject)
        return None

    def _submit_files(self, submit: Submit[_Answer], submission: Submission) -> _Answer:
        return submit_files(self.store, submit, submission.request, lambda: submission.files)

    def _finish(
        self, submitted: SubmitResult[AnyRecord], read: Callable[[str], AnyRecord], progress: OnProgress | None
    ) -> AnyRecord:
        if not submitted.record.is_active:
            return submitted.answer()
        self.store.tidy()  # Without a server, nothing else cleans up the cache.
        return submitted.answer(self._wait_for_job(read, submitted.record.key, progress))

    def _wait_for_job(self, read: Callable[[str], AnyRecord], key: str, progress: OnProgress | None) -> AnyRecord:
        ended = threading.Event()
        with self.runner.listening(key, ended.set), closing(self.store.jobs.follow(key)) as feed:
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
                    self._adopt_parts(record, progress)
                ended.wait(_POLL_SECONDS)

    def _adopt_parts(self, whole: Record, progress: OnProgress | None) -> None:
        """Resume the jobs of a partitioned model's parts that a stopped command left. No server is there to do it."""
        for part in whole.parts or []:
            if part.key:
                self.runner.adopt(part.key)
        if progress and whole.progress:
            progress(whole.progress)
