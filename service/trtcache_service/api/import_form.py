"""The multipart body of an import."""

from pathlib import Path
from typing import Any

from python_multipart.multipart import parse_options_header

from trtcache.errors import DigestMismatchError, InvalidOptionsError, listed
from trtcache.imports import PlanDescription, is_archive
from trtcache.request import check_json_size, load_json_object, validate
from trtcache.store.operations.uploads import Upload, Uploads
from trtcache.support.checksums import FileDigest
from trtcache_service.api.form import StreamedForm
from trtcache_service.engines.imports.plans import PlanFiles

_FILES = {
    "engine": "A TensorRT plan, with or without Ultralytics' prefix.",
    "archive": "In place of all other parts: an OCI archive.",
    "info": "The JSON of TensorRT's engine inspector.",
    "calibration_table": "From TensorRT or ONNX Runtime.",
}
_TEXTS = {
    "target": 'Where the plan loads, as JSON: {"platform": "linux-aarch64", "compute_capability": "8.7"}.',
    "labels": "Labels, as a JSON object.",
    "precision": "The plan's precision, for its record.",
    "sha256": "The SHA-256 of the file in `engine`, to be checked.",
}
_PROPERTIES = {name: {"type": "string", "format": "binary", "description": text} for name, text in _FILES.items()}
_PROPERTIES |= {name: {"type": "string", "description": text} for name, text in _TEXTS.items()}
IMPORT_BODY = {
    "required": True,
    "content": {"multipart/form-data": {"schema": {"type": "object", "properties": _PROPERTIES}}},
}
_EXAMPLE = "curl -F engine=@model.engine -F target=@target.json, or -F archive=@FILE.tar"


class ImportForm(StreamedForm):
    def __init__(self, blobs: Uploads, content_type: str | None) -> None:
        media_type, parameters = parse_options_header(content_type)
        if media_type.lower() != b"multipart/form-data":
            raise InvalidOptionsError(f"An import is a form. Send it as in {_EXAMPLE}.")
        super().__init__(blobs, parameters.get(b"boundary", b""))
        self._files: dict[str, Upload] = {}
        self._texts: dict[str, bytearray] = {}
        self._plan_name = ""

    def finish(self) -> Path | None:
        """Check the form as a whole, and return its archive. If it has a plan instead, call `plan`."""
        self._require_end()
        # Browsers and /docs send an empty part for a field that was left empty.
        self._files = {part: it for part, it in self._files.items() if it.size}
        self._texts = {part: it for part, it in self._texts.items() if it.strip()}
        if len(main := [part for part in ("engine", "archive") if part in self._files]) != 1:
            raise InvalidOptionsError(f"The form needs a file in one of the parts engine and archive: {_EXAMPLE}.")
        upload = self._files[main[0]]
        if (stated := self._text("sha256")) and f"sha256:{stated.lower().removeprefix('sha256:')}" != upload.finish():
            raise DigestMismatchError(f"The file that arrived is {upload.finish()}, not {stated!r:.80}. Send it again.")
        if main == ["engine"] and not is_archive(upload.path):
            return None
        if others := sorted((self._files.keys() | self._texts.keys()) - {*main, "sha256"}):
            raise InvalidOptionsError(f"An archive describes its own engines. Leave out {listed(others)}.")
        return upload.path

    def plan(self) -> tuple[PlanFiles, PlanDescription]:
        said: dict[str, Any] = {"precision": self._text("precision")}
        for part in self._texts.keys() & {"target", "labels"}:
            said[part] = load_json_object(bytes(self._texts[part]), f"The part {part!r}")
        plan, others = self._files["engine"], {part: it.path for part, it in self._files.items() if part != "engine"}
        digest = FileDigest(size=plan.size, sha256=plan.finish().removeprefix("sha256:"))
        return PlanFiles(plan.path, self._plan_name or "engine", **others, upload=digest), validate(
            PlanDescription, said
        )

    def _text(self, part: str) -> str | None:
        return self._texts[part].decode(errors="replace").strip() if part in self._texts else None

    def _begin_part(self) -> None:
        if (part := self._part) not in _PROPERTIES:
            raise InvalidOptionsError(f"Unknown form part {part!r:.100}. An import takes {listed(_PROPERTIES)}.")
        if part in self._files or part in self._texts:
            raise InvalidOptionsError(f"The form has the part {part!r} twice. Send it once, and each plan by itself.")
        if part in _TEXTS:
            self._texts[part] = bytearray()
            return
        self._opened.append(self._blobs.begin())
        self._files[part] = self._opened[-1]
        if part == "engine":
            self._plan_name = self._file_name or ""

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if (text := self._texts.get(self._part)) is None:
            self._files[self._part].write(memoryview(data)[start:end])
        else:
            check_json_size(len(text) + end - start, f"The part {self._part!r}")
            text += data[start:end]

    def _on_part_end(self) -> None:
        if upload := self._files.get(self._part):
            upload.finish()
            self._refuse_path_as_text(upload)
