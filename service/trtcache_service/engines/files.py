"""Opening what belongs to a key: engine, info, calibration table and log."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from trtcache.errors import EngineNotKeptError, NotFoundError, NotReadyError, TrtcacheError
from trtcache.keys.specs import BuildSpec
from trtcache.store.entries import has_info, info_in_log, keeps_engine
from trtcache.store.layout import BUILD_LOG, engine_name, info_name, part_name
from trtcache.store.manifest import EngineManifest
from trtcache.store.models import DATA_NAME, MODEL_NAME
from trtcache.store.outage import BucketDownError
from trtcache.store.store import Store
from trtcache.support.checksums import FileDigest
from trtcache_service.jobs.interface import Runner


@dataclass
class OpenFile:
    """Verified and open, so that it stays whole whatever becomes of its entry. The taker closes it."""

    file: BinaryIO
    name: str
    sha256: str | None = None  # None for a log that is still growing
    status: os.stat_result = field(init=False)

    def __post_init__(self) -> None:
        self.status = os.fstat(self.file.fileno())


def unknown_key(key: str) -> NotFoundError:
    return NotFoundError(f"There is no engine {key}. POST /engines builds it.")


def _lost(key: str, name: str) -> NotFoundError:
    return NotFoundError(
        f"{name} of the engine {key} was damaged; the engine is sound. Only a build writes that file, so if you need "
        "it, delete the engine and build it again."
    )


def _in_parts(key: str) -> NotFoundError:
    return NotFoundError(f"{key} is built in parts. Its record lists them, and each engine among them has its own key.")


class Files:
    def __init__(self, store: Store, runner: Runner) -> None:
        self._store = store
        self._runner = runner

    def engine(self, key: str, sha256: str | None = None) -> OpenFile:
        """With `sha256`, exactly those bytes or none."""
        entries = self._store.entries
        manifest = entries.manifest(key) if sha256 else self.manifest(key)
        if manifest and manifest.engine and not (keeps_engine(manifest) and sha256 in (None, manifest.engine.sha256)):
            with suppress(BucketDownError):  # the spool may have it
                self._store.look_again(key)  # another node may just have built it again
                manifest = entries.manifest(key) if sha256 else self.manifest(key)
        if manifest and manifest.engine is None:
            raise _in_parts(key)
        built = manifest.engine.sha256 if manifest and manifest.engine else ""
        wanted = sha256 or built
        is_kept = manifest is not None and keeps_engine(manifest) and built == wanted
        file = entries.open(manifest, engine_name(key)) if manifest and is_kept else entries.open_spooled(key, wanted)
        if file is not None:
            self._store.usage.note("engines", key)
            return OpenFile(file, engine_name(key), wanted)
        if is_kept or manifest is None:
            latest = self._store.whole_entry(key)  # sets it aside if it is damaged
            if latest and latest != manifest and not sha256:  # it was built again meanwhile
                return self.engine(key)
        if sha256:
            raise EngineNotKeptError(
                f"The engine {key} with SHA-256 {sha256} is gone. POST /engines gives the key's present bytes."
            )
        if is_kept or ((job := self._runner.engine_job(key)) and job.is_active):
            raise self._absence(key)
        raise EngineNotKeptError(
            f"The engine {key} was built with use_static_engine false, and its ten minutes are over. POST /engines "
            "builds it again."
        )

    def engine_digest(self, key: str, sha256: str | None = None) -> FileDigest | None:
        """Of a kept engine, without opening it. None wherever `engine` has more to say."""
        manifest = self._store.entries.manifest(key)
        digest = manifest.files.get(engine_name(key)) if manifest else None
        return digest if digest and sha256 in (None, digest.sha256) else None

    def info(self, key: str) -> OpenFile:
        manifest = self.manifest(key)
        if manifest.engine is None:
            raise _in_parts(key)
        if not has_info(manifest) and not manifest.lost_files:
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
        """The entry's info, from its own log where it has no file, and never from a later job's."""
        name = info_name(manifest.spec.key)
        with self._open(manifest, name if has_info(manifest) else BUILD_LOG).file as file:
            if (text := file.read() if has_info(manifest) else info_in_log(file.read())) is None:
                raise _lost(manifest.spec.key, name)
        return json.loads(text)

    def table(self, key: str) -> bytes:
        """A job has its table from before TensorRT starts, however the build ends."""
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
        opened.name = DATA_NAME if data else name  # as the part's model calls it
        return opened

    def spec(self, key: str) -> BuildSpec:
        return (self._runner.engine_job(key) or self.manifest(key)).spec

    def manifest(self, key: str) -> EngineManifest:
        if manifest := self._store.entries.manifest(key):
            return manifest
        with self._store.locks.changing(key):  # it may be in the middle of being published
            if manifest := self._store.whole_entry(key):
                return manifest
            raise self._absence(key)

    def _open(self, manifest: EngineManifest, name: str) -> OpenFile:
        key = manifest.spec.key
        if name not in manifest.files:
            raise _lost(key, name)
        if (file := self._store.entries.open(manifest, name)) is None:
            latest = self._store.whole_entry(key)  # sets it aside if the engine or a part is damaged
            if latest and not manifest.is_essential(name):
                latest = self._store.drop_damaged_files(key)
            # It was built again meanwhile, or the file has been dropped or written again.
            if latest and latest != manifest:
                return self._open(latest, name)
            if latest is None or (file := self._store.entries.open(latest, name)) is None:
                raise self._absence(key)
        return OpenFile(file, name, manifest.files[name].sha256)

    def _absence(self, key: str) -> TrtcacheError:
        if (job := self._runner.engine_job(key)) is None:
            return unknown_key(key)
        remedy = f"Wait with GET /engines/{key}?wait=600." if job.is_active else "POST /engines tries again."
        return NotReadyError(f"The engine {key} is not ready: its status is {job.status}. {remedy}")
