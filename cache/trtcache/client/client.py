"""The client. Its methods block, and threads may share one."""

import logging
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, Self

from platformdirs import user_cache_path
from pydantic import ByteSize, TypeAdapter, ValidationError

from trtcache.aliases import Node
from trtcache.client.copies import Copies
from trtcache.client.files import OnProgress, StrPath, replacing
from trtcache.client.jobs import AnyRecord, Asker, follow
from trtcache.client.names import hex_digest, ready_engine
from trtcache.client.routes import Routes, alias_path, engine_path
from trtcache.client.submission import Submission
from trtcache.client.transfers import Download, check_export, download_whole
from trtcache.client.transport import RetryPolicy, ServiceDownError, Transport
from trtcache.errors import ForbiddenError, InvalidOptionsError, NotFoundError, TrtcacheError, UnauthorizedError
from trtcache.options import Options
from trtcache.parts import Analysis
from trtcache.record import CalibrationRecord, Record
from trtcache.request import validate

_BUILD_PATIENCE = 10  # times `retry_for`: a job that is accepted, or a place in the queue, is worth a longer wait
_WITH_A_COPY = RetryPolicy(down=2, busy=math.inf, silence=10)

_log = logging.getLogger("trtcache.client")


class _Recalled(Record):
    """A record from the local copy. Fetching it need not ask the service again."""


class Client(Routes):
    def __init__(
        self,
        server: str | None = None,
        token: str | None = None,
        *,
        cache_dir: StrPath | None = None,
        max_copies: int | str | None = None,
        retry_for: float | None = None,
        timeout: float = 300,
    ) -> None:
        """Each argument but `timeout` defaults to its TRTCACHE_* variable.

        Fetched engines are kept in `copies` under `cache_dir`, up to `max_copies` (20GB; 0 keeps none). A request is
        tried again for `retry_for` seconds (30), and given up on after `timeout` seconds of silence.
        """
        if not (server := server or os.environ.get("TRTCACHE_SERVER")):
            raise InvalidOptionsError("No server is named. Pass its address, or set TRTCACHE_SERVER.")
        folder = Path(cache_dir or os.environ.get("TRTCACHE_CACHE_DIR") or user_cache_path("trtcache")).expanduser()
        self._copies = Copies(folder.absolute() / "copies", int(_setting("max_copies", max_copies, ByteSize, "20GB")))
        seconds = _setting("retry_for", retry_for, float, "30")
        patience = RetryPolicy(down=seconds, busy=seconds * _BUILD_PATIENCE, silence=timeout)
        super().__init__(Transport(server, os.environ.get("TRTCACHE_TOKEN") if token is None else token), patience)
        self.server = self._transport.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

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
        """Find or build an engine. `files` are those of a `Submission`; only what the service lacks is uploaded."""
        submission = _submission(model, options, files)
        question = f"{self.server} request {submission.request.model_dump_json(exclude_defaults=True)}"

        def ask(patience: RetryPolicy) -> Record:
            return self._transport.parse(Record, self._asker(progress, patience).post("/engines", submission))

        if not wait:
            return self._ask_or_recall(question, ask)
        record = self._see_through(lambda: self._ask_or_recall(question, ask), progress, timeout)
        if record.lacks_table and not isinstance(record, _Recalled):
            with suppress(TrtcacheError):  # the engine is sound, and its record says that the table is missing
                self.calibrate(submission, progress=progress)  # this uploads the data if the service lacks it
                record = self.why(submission)
        if not record.cached:
            self._copies.remember(question, record)
        return record

    def why(
        self,
        model: StrPath | Submission,
        options: Options | Mapping[str, Any] | None = None,
        *,
        progress: OnProgress | None = None,
        **files: Any,
    ) -> Record:
        """Builds nothing. The record has the key, the status `ready`, `building` or `absent`, and the `miss`."""
        response = self._asker(progress).post("/engines", _submission(model, options, files), dry_run=True)
        return self._transport.parse(Record, response)

    def calibrate(self, submission: Submission, *, progress: OnProgress | None = None) -> CalibrationRecord:
        def ask() -> CalibrationRecord:
            return self._transport.parse(CalibrationRecord, self._asker(progress).post("/calibrations", submission))

        return self._see_through(ask, progress, None)

    def analyze(self, submission: Submission, *, progress: OnProgress | None = None) -> Analysis:
        """Which nodes TensorRT supports, with no build."""
        return self._transport.parse(Analysis, self._asker(progress).post("/analyses", submission))

    def wait(self, key: str, *, timeout: float | None = None, progress: OnProgress | None = None) -> Record:
        """Raises the build's error if it fails, and NotReadyError after `timeout` seconds."""
        return self._follow(self.record(key), progress, timeout)

    def fetch(
        self, engine: str | Record, path: StrPath, *, sha256: str | None = None, progress: OnProgress | None = None
    ) -> Record:
        """Write an engine to `path`, verified and atomically. With `sha256`, exactly those bytes or none."""
        record, file = ready_engine(engine, sha256, lambda key: self._look_up(key, sha256))
        was_handed_in = record is engine and not isinstance(record, _Recalled)
        if was_handed_in:
            self._copies.remember(record.key, record)
        if was_handed_in and self._copies.has(file):
            record = self._confirm(record)

        def download(target: BinaryIO) -> None:
            Download(self._transport, record.key, file, target, progress or _ignore).run(self._patience)

        with replacing(Path(path)) as target:
            if not (self._copies.has(file) and self._copies.copy_to(file, target)):
                if self._copies.takes(file):
                    self._copies.add(file, download)
                if not (self._copies.has(file) and self._copies.copy_to(file, target)):
                    download(target)
        return record

    def resolve(self, alias: str, **node: Any) -> Record:
        """The engine of an alias that loads on a node. The fields are those of `trtcache.aliases.Node`."""
        path, query = alias_path(alias), validate(Node, node).model_dump(exclude_none=True)
        question = f"{self.server} {path} {query}"
        return self._ask_or_recall(question, lambda patience: self._ask(Record, "GET", path, patience, params=query))

    def fetch_model(
        self,
        key: str,
        path: StrPath,
        *,
        part: int | None = None,
        data: bool = False,
        progress: OnProgress | None = None,
    ) -> None:
        """The ONNX kept by `debug.save_model`, or a part's. With `data`, its weights, where they lie beside it."""
        route = engine_path(key) + ("" if part is None else f"/parts/{part:d}") + "/model" + ".data" * data
        with replacing(Path(path)) as file:
            download_whole(self._transport, self._patience, route, {}, file, progress or _ignore)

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
        """Write a tar of a Triton model (`triton`) or an ONNX Runtime EPContext model (`ort`)."""
        route, query = f"{engine_path(key)}/export", {"format": format, "name": name, "batching": batching}
        with replacing(Path(path)) as file:
            download_whole(self._transport, self._patience, route, query, file, progress or _ignore)
            check_export(file, ready_engine(key, None, self.record)[1])

    def _asker(self, progress: OnProgress | None, patience: RetryPolicy | None = None) -> Asker:
        return Asker(self._transport, patience or self._patience, self._patience, progress or _ignore)

    def _see_through(
        self, ask: Callable[[], AnyRecord], progress: OnProgress | None, timeout: float | None
    ) -> AnyRecord:
        if not (first := ask()).is_active:
            return first
        try:
            last = self._follow(first, progress, timeout)
        except NotFoundError:  # the service came back with another disk
            last = self._follow(first := ask(), progress, timeout)
        # Some warnings concern this request alone, and came with the first answer.
        return last.model_copy(update={"warnings": list(dict.fromkeys(last.warnings + first.warnings))})

    def _follow(self, record: AnyRecord, progress: OnProgress | None, timeout: float | None) -> AnyRecord:
        down = self._patience.busy if timeout is None else min(self._patience.busy, timeout)
        return follow(self._transport, replace(self._patience, down=down), record, progress, timeout)

    def _look_up(self, key: str, sha256: str | None) -> Record:
        def is_wanted(record: Record) -> bool:
            return sha256 is None or bool(record.engine and record.engine.sha256 == hex_digest(sha256))

        return self._ask_or_recall(
            key, lambda patience: self._ask(Record, "GET", engine_path(key), patience), is_wanted
        )

    def _confirm(self, record: Record) -> Record:
        """The copy saves the download, but the service still has its say, and learns that the engine is in use."""
        assert record.engine is not None
        sha256 = record.engine.sha256

        def ask(patience: RetryPolicy) -> Record:
            path, headers = f"{engine_path(record.key)}/blob", {"If-None-Match": f'"{sha256}"', "Range": "bytes=0-0"}
            self._transport.call("GET", path, patience, params={"sha256": sha256}, headers=headers)
            return record

        return self._ask_or_recall(record.key, ask, lambda copy: copy.engine == record.engine)

    def _ask_or_recall(
        self, question: str, ask: Callable[[RetryPolicy], Record], is_wanted: Callable[[Record], bool] = lambda _: True
    ) -> Record:
        """The service's answer. Only while it is down, and the engine is here, its last answer to the same question."""
        copy = self._copies.recall(question)
        patience = self._patience
        if copy and is_wanted(copy):
            patience = RetryPolicy(*map(min, vars(patience).values(), vars(_WITH_A_COPY).values()))
        try:
            record = ask(patience)
        except ServiceDownError as down:
            if not (copy and is_wanted(copy)):
                raise
            warning = f"{down.detail} The local copy of the engine {copy.key} is used, as the service last named it."
            _log.warning("%s", warning, extra={"is_in_record": True})
            return _Recalled(**dict(copy) | {"cached": True, "warnings": [*copy.warnings, warning]})
        except TrtcacheError as refusal:
            # What the service has withdrawn must not come back with the next outage.
            if not refusal.retryable and not isinstance(refusal, UnauthorizedError | ForbiddenError):
                self._copies.forget(question)
            raise
        self._copies.remember(question, record)
        return record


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
