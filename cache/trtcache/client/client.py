"""The `Client` class."""

import io
import json
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, Self, TypeVar

from platformdirs import user_cache_path
from pydantic import BaseModel, ByteSize, RootModel, TypeAdapter, ValidationError

from trtcache.aliases import Alias, Aliases, AliasKeys, Node, alias_name, member_name
from trtcache.client.attestations import RemoteAttestations
from trtcache.client.checks import checked_keys, hex_digest, is_key, ready_engine
from trtcache.client.download_cache import DownloadCache
from trtcache.client.files import OnProgress, StrPath, existing_file, replacing
from trtcache.client.folders import resolve_all, write_resolved
from trtcache.client.jobs import AnyRecord, post_submission, post_with_files, wait_for_job
from trtcache.client.lifecycle import ValidationData, comparison_request, promote, promotion_request, rebuild_all
from trtcache.client.signatures import (
    SeenRevisions,
    Verifier,
    require_signed_export,
    require_signed_parts,
    with_signed_parts,
)
from trtcache.client.submission import Submission
from trtcache.client.transfers import Download, check_export, download_from_start
from trtcache.client.transport import RetryPolicy, ServiceDownError, Transport
from trtcache.errors import (
    ForbiddenError,
    InvalidOptionsError,
    NotFoundError,
    SignatureInvalidError,
    TrtcacheError,
    UnauthorizedError,
)
from trtcache.explain import Diff
from trtcache.lifecycle import AliasRebuild, AliasRebuildRequest, ComparisonRecord, Promotion, RebuildRequest
from trtcache.options import Options
from trtcache.parts import Analysis
from trtcache.record import CalibrationRecord, EngineFile, Page, Record, Stats
from trtcache.request import validate
from trtcache.signatures.bundle import TrustedKeys, verify_key_path
from trtcache.signatures.statements import EngineClaims, Signed
from trtcache.target import AvailableTarget
from trtcache.upkeep import Pruning, Verification

if TYPE_CHECKING:
    from trtcache.imports import ImportedArchive

_Model = TypeVar("_Model", bound=BaseModel)

Expected = int | Literal["absent"] | None  # The revision that an alias must be at. None accepts any state.

_BUILD_RETRY_FACTOR = 10  # An accepted job, or room in the queue, is worth this many times `retry_for`.
_LIMITS_WITH_A_COPY = RetryPolicy(while_down=2, while_busy=math.inf, read_timeout=10)
_PAGE_ITEMS = 1000

_log = logging.getLogger("trtcache.client")


class _OfflineRecord(Record):
    """A saved record that was returned because the server is down. Fetching it does not try the server again."""


class _Targets(BaseModel):
    items: list[AvailableTarget]


class _Plugins(BaseModel):
    items: list[dict[str, Any]]


class Client:
    """Builds, fetches and manages engines on a trtcache server.

    The methods block, and threads may share one client. A failed request raises a `TrtcacheError`. Where a method takes
    `progress`, that function is called with a `Transfer` during uploads and downloads, and a `Progress` during jobs.
    """

    def __init__(
        self,
        server: str | None = None,
        token: str | None = None,
        *,
        cache_dir: StrPath | None = None,
        max_copies: int | str | None = None,
        retry_for: float | None = None,
        timeout: float = 300,
        verify_key: StrPath | None = None,
    ) -> None:
        """Set up the client, without connecting yet. Each argument but `timeout` defaults to its TRTCACHE_* variable.

        Fetched engines are also kept in the folder `copies` under `cache_dir`, up to a total size of `max_copies`
        (default 20GB; 0 keeps none). While the server is down, a request is retried for `retry_for` seconds (default
        30). An attempt fails if the server sends nothing for `timeout` seconds.

        `verify_key` is a PEM file of trusted public keys. With it, an engine or an alias that none of them has signed
        raises SignatureInvalidError, and nothing is written or loaded.
        """
        if not (server := server or os.environ.get("TRTCACHE_SERVER")):
            raise InvalidOptionsError("No server is named. Pass its address, or set TRTCACHE_SERVER.")
        folder = Path(cache_dir or os.environ.get("TRTCACHE_CACHE_DIR") or user_cache_path("trtcache")).expanduser()
        max_size = int(_setting("max_copies", max_copies, ByteSize, "20GB"))
        self._copies = DownloadCache(folder.absolute() / "copies", max_size)
        seconds = _setting("retry_for", retry_for, float, "30")
        self._policy = RetryPolicy(while_down=seconds, while_busy=seconds * _BUILD_RETRY_FACTOR, read_timeout=timeout)
        self._transport = Transport(server, os.environ.get("TRTCACHE_TOKEN") if token is None else token)
        self.server = self._transport.url
        self._seen = SeenRevisions(folder.absolute(), self.server)
        self._signed: RemoteAttestations | None = None
        if keys := verify_key_path(verify_key):
            verifier = Verifier(TrustedKeys.read(keys), self._seen)
            self._signed = RemoteAttestations(self._transport, self._copies, verifier, _LIMITS_WITH_A_COPY)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections to the server. Leaving a `with` block does this too."""
        self._transport.close()

    # Building

    def build(
        self,
        model: StrPath | Submission,
        options: Options | Mapping[str, Any] | None = None,
        *,
        wait: bool = True,
        timeout: float | None = None,
        progress: OnProgress | None = None,
        **files: Any,
    ) -> Record:
        """Find or build the engine for an ONNX model, and return its record.

        `files` are the keyword arguments of `Submission`, such as `calibration_data`. Only files that the server lacks
        are uploaded. With `wait=False` the record may still be queued or building. After `timeout` seconds
        NotReadyError is raised, and the build goes on.
        """
        submission = _submission(model, options, files)
        request = f"{self.server} request {_compact(submission.request.as_sent())}"

        others = [f"{part}={name}" for part, name in submission.names.items() if part != "model"]
        names: dict[str, Any] = {"name": submission.names["model"], "file_name": others}

        def post(policy: RetryPolicy) -> Record:
            found = self._submit(Record, "/engines", submission, progress, first_policy=policy, **names)
            if found.wants_source:
                with suppress(TrtcacheError):  # The hit is valid without its source.
                    return self._submit(Record, "/engines", submission, progress, keep_source=True, **names)
            return found

        if not wait:
            return self._with_offline_fallback(request, post)
        record = self._submit_and_wait(lambda: self._with_offline_fallback(request, post), progress, timeout)
        if record.lacks_table and not isinstance(record, _OfflineRecord):
            with suppress(TrtcacheError):  # The engine is usable, and its record warns that the table is missing.
                self.calibrate(submission, progress=progress)
                record = self.why(submission)
        if not record.cached:
            self._save_record(request, record)
        return record

    def why(
        self,
        model: StrPath | Submission,
        options: Options | Mapping[str, Any] | None = None,
        *,
        progress: OnProgress | None = None,
        **files: Any,
    ) -> Record:
        """Tell whether `build` with these arguments would be a cache hit, without building.

        The record has the key and the status `ready`, `building` or `absent`. On a miss, its `miss` says how the
        request differs from the most similar cached engine.
        """
        return self._submit(Record, "/engines", _submission(model, options, files), progress, dry_run=True)

    def calibrate(self, submission: Submission, *, progress: OnProgress | None = None) -> CalibrationRecord:
        """Find or make an INT8 calibration table, without building an engine. Pass the result to `table`."""
        return self._submit_and_wait(
            lambda: self._submit(CalibrationRecord, "/calibrations", submission, progress), progress, None
        )

    def analyze(self, submission: Submission, *, progress: OnProgress | None = None) -> Analysis:
        """Report which nodes of a model TensorRT supports, without building."""
        return self._submit(Analysis, "/analyses", submission, progress)

    def wait(self, key: str, *, timeout: float | None = None, progress: OnProgress | None = None) -> Record:
        """Wait for a build, and return its record. Raises the build's error, or NotReadyError after `timeout` s."""
        return self._wait_for(self.record(key), progress, timeout)

    def cancel(self, key: str) -> Record:
        """Stop a queued or running build. It never deletes: a build that has ended raises AlreadyFinishedError."""
        return self._request(Record, "POST", f"{_engine_path(key)}/cancel", repeatable=False)

    # Fetching

    def resolve(self, alias: str, *, member: str | None = None, **node: Any) -> Record:
        """Return the record of the alias's engine that loads on a node.

        The keywords describe the node: `backend`, `version`, `cuda`, `platform`, `compute_capability`, `gpu` and
        `sm_count`. TargetUnavailableError is raised unless they single out one engine. An alias that has members
        needs `member`.
        """
        path, wanted = _alias_path(alias), validate(Node, node)
        query = wanted.model_dump(exclude_none=True)
        query |= {} if member is None else {"member": member_name(member)}
        request = f"{self.server} {path} {query}"
        if (signed := self._signed) is None:
            return self._with_offline_fallback(request, lambda it: self._request(Record, "GET", path, it, params=query))
        check = signed.verifier.alias_check(alias_name(alias), query.get("member"), wanted)

        def send(policy: RetryPolicy) -> Record:
            response = self._transport.call("GET", path, policy, params=query)
            record, etag = self._transport.parse(Record, response), response.headers.get("etag", "")
            engine = signed.check_alias(check, request, path, etag, record, policy)
            if (saved := self._copies.saved_record(request)) and saved.engine and saved.engine.sha256 != engine.sha256:
                self._copies.drop_record(request)  # A signed revision has replaced that engine.
            return with_signed_parts(record, engine)

        if isinstance(record := self._with_offline_fallback(request, send), _OfflineRecord):
            signed.check_saved_alias(check, request, alias_name(alias), record)
        return record

    def resolve_members(self, alias: str, **node: Any) -> dict[str, Record]:
        """Like `resolve`, for all members, from one revision. Without members, the one name is empty."""
        request = f"{self.server} {_alias_path(alias)} members {sorted(node.items())}"
        saved = self._copies.saved_record(request)  # While the server is down, this tells which members there are.
        members = saved.alias.members if saved and saved.alias else ()
        records = resolve_all(lambda member: self.resolve(alias, member=member, **node), members)
        if (first := next(iter(records.values()))).alias:
            self._copies.save_record(request, first)
        elif saved:
            self._copies.drop_record(request)
        return records

    def pull(self, alias: str, path: StrPath, *, progress: OnProgress | None = None, **node: Any) -> dict[str, Record]:
        """Write all that an alias has for a node, and return the records as `resolve_members` does.

        `path` is a file for one engine, and a folder for members or for the parts of a partitioned model.
        """
        return write_resolved(self, self.resolve_members(alias, **node), path, progress)

    def fetch(
        self, engine: str | Record, path: StrPath, *, sha256: str | None = None, progress: OnProgress | None = None
    ) -> Record:
        """Write an engine, given by its key or its record, to `path`, and return its record.

        The file appears only once it is complete and its checksum is right. With `sha256`, EngineNotKeptError is raised
        unless the engine has exactly that digest.
        """
        record, file = self._engine_to_fetch(engine, sha256)
        with replacing(path) as target:
            self._write_engine(record.key, file, target, progress)
        return record

    def load(
        self,
        alias_or_key: str,
        *,
        sha256: str | None = None,
        member: str | None = None,
        backend: str | None = None,
        runtime: Any = None,
        progress: OnProgress | None = None,
    ) -> Any:
        """Fetch and verify an engine, and return it as an `ICudaEngine` of this machine's own TensorRT.

        An alias gives its engine for that TensorRT and for the calling thread's current GPU. TargetUnavailableError is
        raised if there is no TensorRT, no GPU or no engine that loads on them.

        `backend`, or TRTCACHE_BACKEND, chooses between `tensorrt` and `tensorrt-rtx` if both are installed. Pass a
        `runtime` of your own to set its logger or allocator. `sha256` is as in `fetch`, and `member` as in `resolve`.
        """
        from trtcache.node.loading import EngineLoader

        name = alias_name(alias_or_key)
        loader = EngineLoader(backend or os.environ.get("TRTCACHE_BACKEND"))
        found = name if is_key(name) else self.resolve(name, member=member, **loader.node.model_dump(exclude_none=True))
        record, file = self._engine_to_fetch(found, sha256)
        loader.check(name, record)
        plan = io.BytesIO()  # TensorRT reads the engine from memory, so no writable disk is needed.
        self._write_engine(record.key, file, plan, progress)
        return loader.deserialize(record, plan.getbuffer(), runtime)

    def fetch_model(
        self,
        key: str,
        path: StrPath,
        *,
        part: int | None = None,
        data: bool = False,
        progress: OnProgress | None = None,
    ) -> None:
        """Write the ONNX model that `debug.save_model` kept, or that of one `part` of a partitioned model, to `path`.

        With `data`, write its external weights instead. Only a model of over 2 GB has those.
        """
        route = _engine_path(key) + ("" if part is None else f"/parts/{part:d}") + "/model" + ".data" * data
        with replacing(path) as file:
            download_from_start(self._transport, self._policy, route, {}, file, progress or _ignore)

    def export(
        self,
        key: str,
        path: StrPath,
        format: str,
        *,
        name: str | None = None,
        batching: bool = True,
        progress: OnProgress | None = None,
    ) -> None:
        """Write a tar with the engine as a Triton model (`triton`) or an ONNX Runtime EPContext model (`ort`).

        `name` is the model's name in the tar. `batching` tells Triton that the first axis is the batch. The format
        `oci` gives an archive for `import_archive`, and `key` may then be an alias. The signatures in an archive are
        checked when it is imported, and not here.
        """
        if format.strip().lower() == "oci":
            from trtcache.client.imports import check_archive

            with replacing(path) as file:
                route, only_format = f"{_key_or_alias_path(key)}/export", {"format": "oci"}
                download_from_start(self._transport, self._policy, route, only_format, file, progress or _ignore)
                check_archive(file)
            return
        route, query = f"{_engine_path(key)}/export", {"format": format, "name": name, "batching": batching}
        with replacing(path) as file:
            download_from_start(self._transport, self._policy, route, query, file, progress or _ignore)
            record = self.record(key)
            if record.parts and self._signed:
                raise InvalidOptionsError(
                    "The server joins a partitioned model's export, so no signature covers it. Pull the parts instead."
                )
            keys = [part.key for part in record.parts or [] if part.key] or [key]
            engines = [ready_engine(it if record.parts else record, None, self.record)[1] for it in keys]
            if self._signed:
                self._signed.check_engine(hex_digest(key), engines[0].sha256, record, self._policy)
                require_signed_export(file, format, name, engines[0].sha256)
            else:
                check_export(file, *engines)

    # Importing

    def import_engine(
        self,
        path: StrPath,
        target: Mapping[str, Any],
        *,
        precision: str | None = None,
        info: StrPath | None = None,
        calibration_table: StrPath | None = None,
        labels: Mapping[str, str] | None = None,
        progress: OnProgress | None = None,
    ) -> Record:
        """Store a plan that was built elsewhere, and return its record.

        `target` states what the plan's header does not give: `platform`, `compute_capability`, and for classic TensorRT
        the `gpu`. `info` is the JSON of TensorRT's engine inspector. The record is `cached` if the server had the plan.
        """
        from trtcache.client.imports import checked_import, post_import

        description, files = checked_import(path, target, precision, labels, info, calibration_table)
        texts = {
            "target": description.target.model_dump_json(exclude_unset=True),
            "labels": json.dumps(description.labels),
        }
        texts["precision"] = description.precision or ""
        return self._transport.parse(
            Record, post_import(self._transport, self._policy, files, texts, progress or _ignore)
        )

    def import_archive(self, path: StrPath, *, progress: OnProgress | None = None) -> "ImportedArchive":
        """Store the engines, the alias and the signatures of an archive from `export` with the format `oci`."""
        from trtcache.client.imports import post_import
        from trtcache.imports import ImportedArchive

        files = {"archive": existing_file(Path(path), "The archive")}
        response = post_import(self._transport, self._policy, files, {}, progress or _ignore)
        return self._transport.parse(ImportedArchive, response)

    # Signatures

    def sign(self, key_or_alias: str) -> Signed:
        """Have the server vouch for an engine as it is stored, or for an alias's revision and all its engines."""
        return self._request(Signed, "POST", f"{_key_or_alias_path(key_or_alias)}/sign")

    def attestation(self, key_or_alias: str, revision: int | None = None) -> dict[str, Any]:
        """Return the Sigstore bundle of an engine, or of an alias's newest or given revision. It is not verified."""
        path = f"{_key_or_alias_path(key_or_alias)}/attestation"
        return self._get(RootModel[dict[str, Any]], path, revision=revision).root

    def check_signature(self, key: str, sha256: str) -> None:
        """With `verify_key`, raise SignatureInvalidError unless these bytes are signed as the engine of this key."""
        if self._signed:
            self._signed.check_engine(hex_digest(key), hex_digest(sha256, "SHA-256"), None, self._policy)

    def check_parts(self, record: Record, files: Mapping[str, Path]) -> None:
        """With `verify_key`, raise SignatureInvalidError unless a partitioned model and its ONNX files are signed."""
        if self._signed:
            require_signed_parts(self._signed.check_engine(record.key, None, record, self._policy), record, files)

    def forget_revision(self, alias: str) -> None:
        """Accept any signed revision of an alias again, after the server was restored or set up anew."""
        self._seen.forget(alias_name(alias))

    # Inspecting

    def record(self, key: str) -> Record:
        """Return the record of an engine, or of the job that builds it."""
        return self._get(Record, _engine_path(key))

    def locate(self, key: str) -> str:
        """Return the URL of an engine's record. No request is sent."""
        return self.server + _engine_path(key)

    def info(self, key: str) -> dict[str, Any]:
        """Return an engine's layers, inputs and outputs, in the JSON format of TensorRT's engine inspector."""
        return self._get(RootModel[dict[str, Any]], f"{_engine_path(key)}/info").root

    def log(self, key: str) -> str:
        """Return the log of a build. For a running build, that is the log so far."""
        return self._call("GET", f"{_engine_path(key)}/log").decode(errors="replace")

    def table(self, of: str | CalibrationRecord, format: str = "tensorrt", header: str | None = None) -> bytes:
        """Return a calibration table, given an engine's key or the result of `calibrate`.

        `format` is `tensorrt`, `json` or `ort`. `header` replaces the first line of a `tensorrt` table.
        """
        path = f"{_engine_path(of)}/calibration" if isinstance(of, str) else f"/calibrations/{hex_digest(of.key)}"
        return self._call("GET", path, params={"format": format, "header": header})

    def diff(self, key: str, other: str) -> Diff:
        """Compare two engines: their requests, their sizes and the precisions of their layers."""
        return self._get(Diff, f"{_engine_path(key)}/diff/{hex_digest(other)}")

    def engines(self, **filters: str | Sequence[str] | bool | None) -> Iterator[Record]:
        """Yield the records of engines and jobs, newest first. The filters are the query of `GET /engines`."""
        cursor = None
        while True:
            page = self._get(Page, "/engines", **filters, cursor=cursor, limit=_PAGE_ITEMS, count=False)
            yield from page.items
            if (cursor := page.next) is None:
                return

    # Aliases

    def list_aliases(self, *, deleted: bool = False) -> list[Alias]:
        """Return every alias at its current revision. With `deleted`, the deleted aliases are listed too."""
        return self._get(Aliases, "/aliases", deleted=deleted or None).items

    aliases = list_aliases

    def alias(self, name: str, *, deleted: bool = False) -> Alias:
        """Return an alias, with its earlier revisions in `history`. With `deleted`, a deleted alias is found too."""
        return self._get(Alias, f"{_alias_path(name)}/history", deleted=deleted or None)

    def set_alias(self, name: str, keys: AliasKeys, *, expected: Expected = None, message: str | None = None) -> Alias:
        """Point an alias at these engines, one for each target, and create the alias if it is new.

        For engines that belong together, `keys` maps each member's name to its keys. The history keeps `message`. With
        `expected`, PreconditionFailedError is raised unless the alias is at that revision. "absent" means that the
        alias must not exist yet. The result's `warnings` say if inputs or outputs have changed.
        """
        return self._request(
            Alias, "PUT", _alias_path(name), json=_alias_body(keys, message), **_alias_change(expected)
        )

    def roll_back_alias(
        self, name: str, to: int | None = None, *, expected: Expected = None, message: str | None = None
    ) -> Alias:
        """Add a revision with the engines of revision `to`, by default the previous one. See `set_alias` too."""
        path = f"{_alias_path(name)}/rollback"
        return self._request(Alias, "POST", path, params={"to": to, "message": message}, **_alias_change(expected))

    def delete_alias(self, name: str, *, expected: Expected = None, message: str | None = None) -> None:
        """Delete an alias. Its engines and its history stay, so `roll_back_alias` can restore it."""
        self._call("DELETE", _alias_path(name), params={"message": message}, **_alias_change(expected))

    # Releasing and upgrading

    def compare(
        self,
        key: str,
        other: str,
        validation_data: StrPath,
        *,
        preprocess: Mapping[str, Any] | None = None,
        progress: OnProgress | None = None,
    ) -> ComparisonRecord:
        """Run the graphs of two engines on the data, with their precision simulated, and compare their outputs.

        SourceNotKeptError is raised for an import, and if the server no longer has an engine's model.
        """
        asked, files = comparison_request(key, other, validation_data, preprocess)
        return self._submit_and_wait(
            lambda: self._post(ComparisonRecord, "/comparisons", asked, files, progress), progress, None
        )

    def promote_alias(
        self,
        name: str,
        keys: AliasKeys,
        validation_data: ValidationData,
        *,
        min_cosine: float | None = None,
        min_top1_agreement: float | None = None,
        preprocess: Mapping[str, Any] | None = None,
        expected: Expected = None,
        message: str | None = None,
        progress: OnProgress | None = None,
    ) -> Promotion:
        """Like `set_alias`, but first compare each new engine with the engine that it replaces.

        InterfaceChangedError is raised if inputs or outputs change, and AccuracyNotMetError if a limit is missed.
        `min_cosine` defaults to 0.99. `validation_data` is a file, or a file for each member.
        """
        limits = {"min_cosine": min_cosine, "min_top1_agreement": min_top1_agreement}
        asked, files = promotion_request(keys, validation_data, **limits, preprocess=preprocess, message=message)
        path = f"{_alias_path(name)}/promote"
        return promote(
            lambda: self._post(Promotion, path, asked, files, progress, **_alias_change(expected)),
            lambda comparison: self._wait_for(comparison, progress, None),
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
        """Build an engine again from its kept source with the server's present TensorRT, and return the new record.

        `options` override those of the first request. SourceNotKeptError is raised if its files are gone.
        """
        asked = validate(RebuildRequest, {"options": dict(options or {})})

        def post() -> Record:
            return self._post(Record, f"{_engine_path(key)}/rebuild", asked, params={"dry_run": dry_run})

        return self._submit_and_wait(post, progress, None) if wait and not dry_run else post()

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
        """Rebuild the engines of these aliases, by default of all, and add the new engines beside the old.

        `target` overrides fields of each engine's target. A failure is reported in the result, and is not raised.
        `on_end` gets each alias's result as soon as it is known. After an interruption, call this again.
        """
        if names is None:
            names = [alias.name for alias in self.list_aliases()]
        return rebuild_all(
            [names] if isinstance(names, str) else names,
            validate(AliasRebuildRequest, {"target": dict(target or {}), "message": message}),
            lambda name, asked: self._post(
                AliasRebuild, f"{_alias_path(name)}/rebuild", asked, params={"dry_run": dry_run}
            ),
            lambda key: self.wait(key, progress=progress),
            on_end,
        )

    # Managing the cache

    def pin(self, key: str) -> None:
        """Protect an engine from eviction and deletion."""
        self._call("PUT", f"{_engine_path(key)}/pin")

    def unpin(self, key: str) -> None:
        """Remove an engine's pin, so that it can be evicted or deleted again."""
        self._call("DELETE", f"{_engine_path(key)}/pin")

    def delete(self, key: str) -> None:
        """Remove an engine, or cancel its build if that has not finished."""
        self._call("DELETE", _engine_path(key), repeatable=False)

    def stats(self) -> Stats:
        """Return the cache's size, its counts of hits and builds, and the build time that it has saved."""
        return self._get(Stats, "/stats")

    def targets(self) -> list[AvailableTarget]:
        """List the TensorRT versions and GPUs that the server can build for."""
        return self._get(_Targets, "/targets").items

    def plugins(self) -> list[dict[str, Any]]:
        """List the plugins that the server has, each with its operators and any problems."""
        return self._get(_Plugins, "/plugins").items

    def verify(self, *, dry_run: bool = False) -> Verification:
        """Check every stored file's checksum, and restore or remove damaged files. `dry_run` only reports them."""
        return self._upkeep(Verification, "verify", dry_run=dry_run)

    def prune(self, *, max_size: str | None = None, unused_for: str | None = None, dry_run: bool = False) -> Pruning:
        """Remove leftover files, and evict until the cache fits its limit or `max_size`, such as "50GB".

        `unused_for`, such as "30d", also evicts what was not used for that long. `dry_run` only lists what would go.
        """
        return self._upkeep(Pruning, "prune", max_size=max_size, unused_for=unused_for, dry_run=dry_run)

    # Sending requests

    def _call(self, method: str, path: str, **arguments: Any) -> bytes:
        return self._transport.call(method, path, self._policy, **arguments).content

    def _get(self, kind: type[_Model], path: str, /, **query: Any) -> _Model:
        return self._request(kind, "GET", path, params=query)

    def _request(
        self, kind: type[_Model], method: str, path: str, policy: RetryPolicy | None = None, **arguments: Any
    ) -> _Model:
        return self._transport.parse(kind, self._transport.call(method, path, policy or self._policy, **arguments))

    def _upkeep(self, kind: type[_Model], work: str, **query: Any) -> _Model:
        # A large cache takes a long time, and a repeated request would not report what the first one found.
        policy = replace(self._policy, read_timeout=math.inf)
        return self._request(kind, "POST", f"/upkeep/{work}", policy, params=query, repeatable=False)

    def _submit(
        self, kind: type[_Model], route: str, submission: Submission, progress: OnProgress | None, **arguments: Any
    ) -> _Model:
        response = post_submission(self._transport, self._policy, route, submission, progress or _ignore, **arguments)
        return self._transport.parse(kind, response)

    def _post(
        self,
        kind: type[_Model],
        route: str,
        body: BaseModel,
        files: Mapping[str, Path] | None = None,
        progress: OnProgress | None = None,
        **arguments: Any,
    ) -> _Model:
        arguments["json"] = body.model_dump(mode="json", exclude_unset=True)
        response = post_with_files(self._transport, self._policy, route, files or {}, progress or _ignore, **arguments)
        return self._transport.parse(kind, response)

    def _submit_and_wait(
        self, submit: Callable[[], AnyRecord], progress: OnProgress | None, timeout: float | None
    ) -> AnyRecord:
        if not (first := submit()).is_active:
            return first
        try:
            last = self._wait_for(first, progress, timeout)
        except NotFoundError:  # The server has restarted on another disk, and no longer knows the job.
            last = self._wait_for(first := submit(), progress, timeout)
        # Warnings that concern only this request come with the first response alone.
        return last.model_copy(update={"warnings": list(dict.fromkeys(last.warnings + first.warnings))})

    def _wait_for(self, record: AnyRecord, progress: OnProgress | None, timeout: float | None) -> AnyRecord:
        seconds = self._policy.while_busy if timeout is None else min(self._policy.while_busy, timeout)
        return wait_for_job(self._transport, replace(self._policy, while_down=seconds), record, progress, timeout)

    # Using the local copies

    def _engine_to_fetch(self, engine: str | Record, sha256: str | None) -> tuple[Record, EngineFile]:
        record, file = ready_engine(engine, sha256, lambda key: self._look_up(key, sha256))
        if record is engine and not isinstance(record, _OfflineRecord):  # The caller's record may be old.
            self._save_record(record.key, record)
            if self._copies.has(file):
                record = self._revalidate(record, file.sha256)
        if self._signed:
            key = hex_digest(engine) if isinstance(engine, str) else engine.key
            is_offline = isinstance(record, _OfflineRecord)
            self._signed.check_engine(key, file.sha256, record, self._policy, is_offline=is_offline)
        return record, file

    def _write_engine(self, key: str, file: EngineFile, target: BinaryIO, progress: OnProgress | None) -> None:
        def download(into: BinaryIO) -> None:
            Download(self._transport, key, file, into, progress or _ignore).run(self._policy)

        if self._copies.has(file) and self._copies.copy_to(file, target):
            return
        if self._copies.can_keep(file):
            self._copies.add(file, download)
        if not (self._copies.has(file) and self._copies.copy_to(file, target)):
            download(target)

    def _look_up(self, key: str, sha256: str | None) -> Record:
        def is_wanted(record: Record) -> bool:
            return sha256 is None or bool(record.engine and record.engine.sha256 == hex_digest(sha256))

        return self._with_offline_fallback(
            key, lambda policy: self._request(Record, "GET", _engine_path(key), policy), is_wanted
        )

    def _revalidate(self, record: Record, sha256: str) -> Record:
        """Before a local copy is used, let the server refuse the engine, and note that the engine is in use."""

        def send(policy: RetryPolicy) -> Record:
            path, headers = f"{_engine_path(record.key)}/blob", {"If-None-Match": f'"{sha256}"', "Range": "bytes=0-0"}
            self._transport.call("GET", path, policy, params={"sha256": sha256}, headers=headers)
            return record

        return self._with_offline_fallback(record.key, send, lambda saved: saved.engine == record.engine)

    def _with_offline_fallback(
        self, request: str, send: Callable[[RetryPolicy], Record], is_wanted: Callable[[Record], bool] = lambda _: True
    ) -> Record:
        """Return the record that `send` gets from the server, and save it under the name `request`.

        While the server is down, return the record saved earlier instead, provided that its engine has a local copy.
        """
        saved, policy = self._copies.saved_record(request), self._policy
        if saved and is_wanted(saved):
            policy = RetryPolicy(*map(min, astuple(policy), astuple(_LIMITS_WITH_A_COPY)))
        try:
            record = send(policy)
        except ServiceDownError as down:
            if not (saved and is_wanted(saved)):
                raise
            warning = f"{down.detail} The local copy of the engine {saved.key} is used, as the service last named it."
            _log.warning("%s", warning, extra={"is_in_record": True})
            return _OfflineRecord(**dict(saved) | {"cached": True, "warnings": [*saved.warnings, warning]})
        except TrtcacheError as refusal:
            # An engine or alias that the server has withdrawn must not come back during the next outage.
            withdraws_nothing = isinstance(refusal, UnauthorizedError | ForbiddenError | SignatureInvalidError)
            if not (refusal.retryable or withdraws_nothing):
                self._copies.drop_record(request)
            raise
        self._save_record(request, record)
        return record

    def _save_record(self, request: str, record: Record) -> None:
        """On a node that verifies, an answer that fails verification never takes the place of a usable copy."""
        saved = self._copies.saved_record(request) if self._signed else None
        if self._signed and saved and record.engine and EngineClaims.of(saved) != EngineClaims.of(record):
            key = request if is_key(request) else record.key
            try:
                self._signed.check_engine(key, record.engine.sha256, record, self._policy)
            except SignatureInvalidError:  # Fetching the engine reports this.
                return
        self._copies.save_record(request, record)


def _engine_path(key: str) -> str:
    return f"/engines/{hex_digest(key)}"


def _alias_path(name: str) -> str:
    return f"/aliases/{alias_name(name)}"


def _key_or_alias_path(name: str) -> str:
    return _engine_path(name) if is_key(name.strip().lower()) else _alias_path(name)


def _alias_body(keys: AliasKeys, message: str | None) -> dict[str, Any]:
    body = {"members" if isinstance(keys, Mapping) else "keys": checked_keys(keys)}
    return body | ({"message": message} if message else {})


def _alias_change(expected: Expected) -> dict[str, Any]:
    """A change is never sent twice: it could undo someone else's change, and a rollback would undo itself."""
    headers = (
        {} if expected is None else {"If-None-Match": "*"} if expected == "absent" else {"If-Match": f'"{expected}"'}
    )
    return {"headers": headers, "repeatable": False}


def _ignore(_: object) -> None:
    pass


def _submission(model: StrPath | Submission, options: Any, files: dict[str, Any]) -> Submission:
    if not isinstance(model, Submission):
        return Submission(model, options, **files)
    if options is not None or files:
        raise InvalidOptionsError("A Submission has its own options and files. Give them when you make it.")
    return model


def _setting(name: str, given: object, kind: type[float] | type[ByteSize], default: str) -> float:
    variable = f"TRTCACHE_{name.upper()}"
    value = (os.environ.get(variable, "").strip() or default) if given is None else given
    try:
        if (number := float(TypeAdapter(kind).validate_python(value))) >= 0:
            return number
    except (ValidationError, OverflowError):
        pass
    raise InvalidOptionsError(f"{name} or {variable} is {value!r:.100}. Write it as {default}, or 0 for none.")


def _compact(members: dict[str, Any]) -> str:
    return json.dumps(members, ensure_ascii=False, separators=(",", ":"))
