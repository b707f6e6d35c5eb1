"""Opening the files that belong to a key: the engine, its info, calibration table, log, saved model and parts."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from trtcache.errors import EngineNotKeptError, NotFoundError, NotReadyError, TrtcacheError
from trtcache.keys.specs import BuildSpec
from trtcache.store.manifests import EngineManifest
from trtcache.store.names import (
    BUILD_LOG,
    DATA_NAME,
    MODEL_NAME,
    engine_name,
    info_in_log,
    info_name,
    part_name,
    unknown_key,
)
from trtcache.store.outage import BucketDownError
from trtcache.store.store import Store
from trtcache.support.checksums import FileDigest
from trtcache_service.jobs.interface import Runner, engine_job


@dataclass
class OpenFile:
    """A verified file. It is open, so it stays readable even if its entry is evicted. The caller closes it."""

    file: BinaryIO
    name: str
    sha256: str | None = None  # It is None for a log that is still growing.
    status: os.stat_result = field(init=False)

    def __post_init__(self) -> None:
        self.status = os.fstat(self.file.fileno())


def _lost(key: str, name: str) -> NotFoundError:
    return NotFoundError(
        f"{name} of the engine {key} was damaged; the engine is sound. Only a build writes that file, so if you need "
        "it, delete the engine and build it again."
    )


def _require_info_of_import(manifest: EngineManifest) -> None:
    if manifest.source and manifest.source.imported and not manifest.has_info:
        raise NotFoundError(
            f"The engine {manifest.key} is an import without an info file, and an import is never loaded to read its "
            "layers. Delete it, and import it again with the JSON from trtexec --exportLayerInfo."
        )


def _in_parts(key: str) -> NotFoundError:
    return NotFoundError(f"{key} is built in parts. Its record lists them, and each engine among them has its own key.")


class Files:
    def __init__(self, store: Store, runner: Runner) -> None:
        self._store = store
        self._runner = runner

    def engine(self, key: str, sha256: str | None = None) -> OpenFile:
        """Open a key's engine. With `sha256`, only an engine with exactly that digest is opened."""
        entries = self._store.entries
        manifest = entries.manifest(key) if sha256 else self.manifest(key)
        if manifest and manifest.engine and not (manifest.keeps_engine and sha256 in (None, manifest.engine.sha256)):
            with suppress(BucketDownError):  # The local spool may have the engine.
                self._store.entries.refresh(key)  # Another node may just have built it again.
                manifest = entries.manifest(key) if sha256 else self.manifest(key)
        if manifest and manifest.engine is None:
            raise _in_parts(key)
        built = manifest.engine.sha256 if manifest and manifest.engine else ""
        wanted = sha256 or built
        is_kept = manifest is not None and manifest.keeps_engine and built == wanted
        file = entries.open(manifest, engine_name(key)) if manifest and is_kept else entries.open_spooled(key, wanted)
        if file is not None:
            self._store.usage.note("engines", key)
            return OpenFile(file, engine_name(key), wanted)
        if is_kept or manifest is None:
            latest = self._store.entries.get(key)  # This sets a damaged entry aside.
            if latest and latest != manifest and not sha256:  # The engine was built again meanwhile.
                return self.engine(key)
        if sha256:
            raise EngineNotKeptError(
                f"The engine {key} with SHA-256 {sha256} is gone. The key's record names its present bytes."
            )
        if is_kept or ((job := engine_job(self._runner, key)) and job.is_active):
            raise self._absence(key)
        raise EngineNotKeptError(
            f"The engine {key} was built with use_static_engine false, and its ten minutes are over. Send its "
            "request to build it again.",
            remedy="build",
        )

    def engine_digest(self, key: str, sha256: str | None = None) -> FileDigest | None:
        """The digest of a kept engine, without opening it.

        If this returns None, `engine` gives the file or the reason.
        """
        manifest = self._store.entries.manifest(key)
        digest = manifest.files.get(engine_name(key)) if manifest else None
        return digest if digest and sha256 in (None, digest.sha256) else None

    def info(self, key: str) -> OpenFile:
        manifest = self.manifest(key)
        if manifest.engine is None:
            raise _in_parts(key)
        _require_info_of_import(manifest)
        if not manifest.has_info and not manifest.lost_files:
            raise NotFoundError(
                f"The engine {key} was built with inspector_serialize false, so its layers are in its log. Repeat "
                "the request with inspector_serialize true to get the file; that builds nothing."
            )
        return self._open(manifest, info_name(key))

    def log(self, key: str) -> OpenFile:
        try:
            return OpenFile(self._runner.log_path(key).open("rb"), BUILD_LOG)
        except FileNotFoundError:
            return self._open(self.manifest(key), BUILD_LOG)

    def layers(self, manifest: EngineManifest) -> Any:
        """An entry's engine info.

        Without an info file it is read from the entry's own log, never from a later job's.
        """
        _require_info_of_import(manifest)
        name = info_name(manifest.key)
        with self._open(manifest, name if manifest.has_info else BUILD_LOG).file as file:
            if (text := file.read() if manifest.has_info else info_in_log(file.read())) is None:
                raise _lost(manifest.key, name)
        return json.loads(text)

    def table(self, key: str) -> bytes:
        """An engine's calibration table. It is stored before TensorRT starts, so a failed build has one too."""
        if (calibration := self.spec(key).calibration) is None:
            raise NotFoundError(f"The engine {key} is not INT8, so it has no calibration table.")
        if (table := self._store.tables.get(calibration.key)) is None:
            if (entry := self._store.entries.manifest(key)) is None:
                raise self._absence(key)
            if entry.parts:
                raise _in_parts(key)
            if (job := self._runner.job(calibration.key)) and job.is_active:
                raise NotReadyError(f"The calibration table of {key} was lost, and is being made again. Retry soon.")
            raise NotFoundError(
                f"The calibration table of {key} is damaged or gone; the engine is sound. Repeat the engine's request "
                "with its data to make the table again. That builds no engine."
            )
        return table.text

    def saved_model(self, key: str, data: bool = False) -> OpenFile:
        name, models = DATA_NAME if data else MODEL_NAME, self._store.models
        if (digest := models.files(key).get(name)) and (file := models.open(key, name, digest)):
            self._store.usage.note("models", key)
            return OpenFile(file, name, digest.sha256)
        raise NotFoundError(
            f"No {name} is kept for {key}. Repeat the request with debug.save_model; that builds no engine that is "
            "there. Only a model of over 2 GB has a data file."
        )

    def part(self, key: str, index: int, data: bool = False) -> OpenFile:
        manifest = self.manifest(key)
        if (name := part_name(index, "onnx.data" if data else "onnx")) not in manifest.files:
            raise NotFoundError(f"{key} has no file {name}. Its record lists its parts, each with its links.")
        opened = self._open(manifest, name)
        opened.name = DATA_NAME if data else name  # The part's model refers to its data by this name.
        return opened

    def spec(self, key: str) -> BuildSpec:
        return (engine_job(self._runner, key) or self.manifest(key)).spec

    def manifest(self, key: str) -> EngineManifest:
        if manifest := self._store.entries.manifest(key):
            return manifest
        # The entry may be in the middle of being published.
        if manifest := self._store.read_or_wait_for_change(key, lambda: self._store.entries.get(key)):
            return manifest
        raise self._absence(key)

    def _open(self, manifest: EngineManifest, name: str) -> OpenFile:
        key = manifest.key
        if name not in manifest.files:
            raise _lost(key, name)
        if (file := self._store.entries.open(manifest, name)) is None:
            latest = self._store.entries.get(key)  # This sets the entry aside if the engine or a part is damaged.
            if latest and not manifest.is_essential(name):
                latest = self._store.entries.drop_damaged_files(key)
            # The entry was built again meanwhile, or the file has been dropped or written again.
            if latest and latest != manifest:
                return self._open(latest, name)
            if latest is None or (file := self._store.entries.open(latest, name)) is None:
                raise self._absence(key)
        return OpenFile(file, name, manifest.files[name].sha256)

    def _absence(self, key: str) -> TrtcacheError:
        if (job := engine_job(self._runner, key)) is None:
            return unknown_key(key)
        advice, remedy = ("Wait for it.", "wait") if job.is_active else ("Send its request to try again.", "build")
        return NotReadyError(
            f"The engine {key} is not ready: its status is {job.status}. {advice}", remedy=remedy, key=key
        )
