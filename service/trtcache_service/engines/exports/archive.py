"""An engine packed for a runtime, as a tar that is made while it is read."""

import os
import re
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import PurePosixPath
from typing import Literal, Self

from trtcache.errors import InvalidOptionsError, UnavailableError
from trtcache.store.manifests import EngineManifest
from trtcache.store.names import part_name, unknown_key
from trtcache.store.store import Store
from trtcache_service.engines.exports.engine_description import EngineDescription
from trtcache_service.engines.files import Files, OpenFile

ExportFormat = Literal["triton", "ort", "oci"]  # engines/oci writes the last.

DEFAULT_NAME = "model"

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_CHUNK_BYTES = 1 << 20
_END = bytes(2 * tarfile.BLOCKSIZE)
MAX_INLINE_BYTES = 1 << 30  # The ONNX parts of a partitioned model are joined in memory.


class Export:
    """A tar that holds some small files and then the stored files, with the engines last. The caller closes it."""

    def __init__(self, name: str, files: Mapping[str, bytes], stored: Mapping[str, OpenFile], mtime: int) -> None:
        self.name = name
        folders = sorted({str(it) for path in (*files, *stored) for it in PurePosixPath(path).parents} - {"."})
        self._head = b"".join(
            [
                *(_header(folder, None, mtime) for folder in folders),
                *(_header(path, len(data), mtime) + data + _padding(len(data)) for path, data in files.items()),
            ]
        )
        self._stored = [(_header(path, it.status.st_size, mtime), it) for path, it in stored.items()]
        sizes = (len(header) + it.status.st_size + len(_padding(it.status.st_size)) for header, it in self._stored)
        self.size = len(self._head) + sum(sizes) + len(_END)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for _, opened in self._stored:
            opened.file.close()

    def chunks(self) -> Iterator[bytes]:
        pending = self._head
        for header, opened in self._stored:
            yield pending + header
            descriptor, verified = opened.file.fileno(), opened.status
            for start in range(0, verified.st_size, _CHUNK_BYTES):
                chunk = os.pread(descriptor, _CHUNK_BYTES, start)
                now = os.fstat(descriptor)
                if (now.st_size, now.st_mtime_ns) != (verified.st_size, verified.st_mtime_ns):
                    raise UnavailableError(f"{opened.name} was changed on the disk during the export. Ask again.")
                yield chunk
            pending = _padding(verified.st_size)
        yield pending + _END


class Exports:
    def __init__(self, store: Store, files: Files) -> None:
        self._store = store
        self._files = files

    def open(self, key: str, form: str, name: str | None = None, *, batching: bool = True) -> Export:
        """Prepare an export. Any refusal is raised here, before a byte is sent. `batching` applies to Triton."""
        name = DEFAULT_NAME if name is None else name
        if (form := form.strip().lower()) not in ("triton", "ort"):
            raise InvalidOptionsError(f"There is no export format {form!r:.80}. Give triton, ort or oci.")
        if not _NAME.fullmatch(name):
            raise InvalidOptionsError(
                f"The name {name!r:.200} cannot name a file. Give up to 128 letters, digits and `_.-`, and begin with "
                "neither `.` nor `-`."
            )
        if (whole := self._store.entries.manifest(key)) and whole.parts:
            return self._open_parts(whole, form, name)
        with ExitStack() as stack:
            engine = self._files.engine(key)
            stack.enter_context(engine.file)
            manifest, subject = self._describe(key)
            if form == "triton":
                from trtcache_service.engines.exports.triton import triton_config

                engine_path = f"{name}/1/model.plan"
                files = {f"{name}/config.pbtxt": triton_config(subject, name, batching=batching).encode()}
            else:
                from trtcache_service.engines.exports.ort import context_model, context_notes

                engine_path = engine.name
                # Not <name>.onnx, which would be unpacked over the model that the engine was built from.
                files = {f"{name}_ctx.onnx": context_model(subject, name, engine_path)}
                if notes := context_notes(subject):  # Few tools show the doc_string, which has them too.
                    files[f"{name}_ctx.txt"] = "".join(f"{note}\n" for note in notes).encode()
            export = Export(f"{name}-{form}.tar", files, {engine_path: engine}, int(manifest.created_at.timestamp()))
            stack.pop_all()
        return export

    def _describe(self, key: str) -> tuple[EngineManifest, EngineDescription]:
        if (manifest := self._store.entries.manifest(key)) is None:
            raise unknown_key(key)
        spec, info = manifest.spec, self._files.layers(manifest)
        return manifest, EngineDescription.of(
            key, spec.engine_target, spec.builder, info, embeds_plugins=spec.embeds_plugins
        )

    def _open_parts(self, whole: EngineManifest, form: str, name: str) -> Export:
        from trtcache_service.engines.exports.ort_parts import EnginePart, OnnxPart, joined_model

        if form != "ort":
            raise InvalidOptionsError(
                f"{whole.key} is built in parts, and a Triton model is one engine. Export it in the format ort, or "
                "export each engine by its own key."
            )
        inline = sum(whole.files[part_name(it.part.index, "onnx")].size for it in whole.parts if not it.part.key)
        if inline > MAX_INLINE_BYTES:
            raise InvalidOptionsError(
                f"The ONNX parts of {whole.key} have {inline:,} bytes, and an export joins up to {MAX_INLINE_BYTES:,}. "
                "Pull the parts, and run them in order."
            )
        with ExitStack() as stack:
            parts: list[EnginePart | OnnxPart] = []
            weights: dict[str, OpenFile] = {}
            engines: dict[str, OpenFile] = {}
            for part in (stored.part for stored in whole.parts):
                if part.key:
                    stack.enter_context((engine := self._files.engine(part.key)).file)
                    if engines.setdefault(engine.name, engine) is not engine:  # Equal parts share an engine.
                        engine.file.close()
                    parts.append(EnginePart(part, self._describe(part.key)[1], engine.name))
                    continue
                weights_file = f"{name}_ctx.{part_name(part.index, 'data')}"
                if part_name(part.index, "onnx.data") in whole.files:
                    weights[weights_file] = self._files.part(whole.key, part.index, data=True)
                    stack.enter_context(weights[weights_file].file)
                with self._files.part(whole.key, part.index).file as file:
                    parts.append(OnnxPart(part, file.read(), weights_file))
            model, notes = joined_model(name, parts, *whole.model_tensors)
            files = {f"{name}_ctx.onnx": model}
            if notes:
                files[f"{name}_ctx.txt"] = "".join(f"{note}\n" for note in notes).encode()
            export = Export(f"{name}-{form}.tar", files, weights | engines, int(whole.created_at.timestamp()))
            stack.pop_all()
        return export


def _header(path: str, size: int | None, mtime: int) -> bytes:
    """The tar header of a file or, with no size, of a folder. The PAX format allows long names and files over 8 GiB."""
    member = tarfile.TarInfo(path)
    member.mtime = mtime
    member.type, member.mode, member.size = (
        (tarfile.DIRTYPE, 0o755, 0) if size is None else (tarfile.REGTYPE, 0o644, size)
    )
    return member.tobuf(tarfile.PAX_FORMAT)


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)
