"""Multipart bodies, parsed as they arrive, and the form of a build request."""

import difflib
from abc import ABC, abstractmethod
from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from trtcache.errors import InvalidModelError, InvalidOptionsError, TooLargeError
from trtcache.request import BuildRequest, check_json_size, load_json_object, validate
from trtcache.store.operations.uploads import Upload, Uploads

_MAX_FILES = 10_000
_PARTS = tuple(BuildRequest.model_fields)
_LONGEST_PATH = 4096


class StreamedForm(ABC):
    """The parsing that all forms share. A subclass decides where the bytes of each part go."""

    def __init__(self, blobs: Uploads, boundary: bytes) -> None:
        self._blobs = blobs
        self._opened: list[Upload] = []
        self._header_name = self._header_value = self._disposition = b""
        self._part = ""
        self._file_name: str | None = None
        self._has_ended = False
        if not boundary:
            raise _malformed("its Content-Type has no boundary")
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._on_header_name,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_part_start,
                    "on_part_data": self._on_data,
                    "on_part_end": self._on_part_end,
                    "on_end": self._on_end,
                },
            )
        except FormParserError as error:
            raise _malformed(str(error)) from None

    def feed(self, data: bytes) -> None:
        try:
            self._parser.write(data)
        except FormParserError as error:
            raise _malformed(str(error)) from None

    def close(self) -> None:
        for upload in self._opened:
            upload.close()

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _on_part_start(self) -> None:
        _, parameters = parse_options_header(self._disposition)
        self._disposition = b""
        self._part = parameters.get(b"name", b"").decode(errors="replace").lower()
        self._file_name = parameters[b"filename"].decode(errors="replace") if b"filename" in parameters else None
        self._begin_part()

    @abstractmethod
    def _begin_part(self) -> None: ...

    @abstractmethod
    def _on_data(self, data: bytes, start: int, end: int) -> None: ...

    @abstractmethod
    def _on_part_end(self) -> None: ...

    def _on_end(self) -> None:
        self._has_ended = True

    def _require_end(self) -> None:
        if not self._has_ended:
            raise _malformed("it ends before its last boundary")

    def _refuse_path_as_text(self, upload: Upload) -> None:
        if self._file_name is None and 0 < upload.size <= _LONGEST_PATH and _is_text(text := upload.path.read_bytes()):
            raise InvalidOptionsError(
                f"The part {self._part!r} is the text {text.decode()!r:.100}, not a file. With curl, put @ before "
                f"the path: -F {self._part}=@FILE."
            )


class BuildForm(StreamedForm):
    def __init__(self, blobs: Uploads, boundary: bytes) -> None:
        super().__init__(blobs, boundary)
        self.uploads: dict[str, Upload] = {}  # The keys are digests.
        self.names: dict[str, str] = {}  # These are the file names of the parts.
        self._members: dict[str, Any] = {"external_data": {}}
        self._options = bytearray()

    def finish(self) -> BuildRequest:
        self._require_end()
        if "model" not in self._members:
            raise InvalidModelError("The form has no part named 'model'. Add one: curl -F model=@model.onnx.")
        return validate(BuildRequest, self._members)

    def _begin_part(self) -> None:
        if self._part not in _PARTS:
            nearest = difflib.get_close_matches(self._part, _PARTS, n=1, cutoff=0)[0]
            raise InvalidOptionsError(
                f"Unknown form part {self._part!r:.100}; the nearest known name is {nearest!r}. Build options go "
                "together as JSON in the part 'options'."
            )
        if self._part in self._members and self._part != "external_data":
            raise InvalidOptionsError(f"The form has the part {self._part!r} twice. Send it once.")
        if self._part != "options":
            if len(self._opened) >= _MAX_FILES:
                raise TooLargeError(f"The form has over {_MAX_FILES} files, the limit. Save the weights in one file.")
            self._opened.append(self._blobs.begin())

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._part == "options":
            check_json_size(len(self._options) + end - start, "The part 'options'")
            self._options += data[start:end]
        else:
            self._opened[-1].write(memoryview(data)[start:end])

    def _on_part_end(self) -> None:
        if self._part == "options":
            if self._options or self._file_name:  # An empty text field means no options.
                self._members["options"] = load_json_object(bytes(self._options), "The part 'options'")
            return
        upload = self._opened[-1]
        digest = upload.finish()
        if upload.size == 0 and not self._file_name and self._part != "model":
            return  # Browsers and /docs send this for a file field that was left empty.
        self._refuse_path_as_text(upload)
        self.uploads[digest] = upload
        if self._part != "external_data":
            self._members[self._part] = digest
            self.names[self._part] = self._file_name or ""
        elif not self._file_name or self._members["external_data"].setdefault(self._file_name, digest) != digest:
            raise InvalidOptionsError(
                f"Each external_data part needs a file name of its own; {self._file_name!r} is not one. With curl, "
                "give the location in the model: -F 'external_data=@FILE;filename=LOCATION'."
            )


def _is_text(data: bytes) -> bool:
    return data.isascii() and data.decode().isprintable()


def _malformed(reason: str) -> InvalidOptionsError:
    return InvalidOptionsError(
        f"The multipart body is malformed: {reason}. Let the HTTP client write it, as curl -F does."
    )
