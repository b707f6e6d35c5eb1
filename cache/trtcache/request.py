"""A request for an engine, and reading one from JSON with errors that name the field."""

import difflib
import json
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, Field, ValidationError
from pydantic_core import ErrorDetails

from trtcache.errors import InvalidOptionsError, TooLargeError, listed
from trtcache.options import Options, ShapeRange
from trtcache.precisions import PRECISIONS
from trtcache.section import Section
from trtcache.support.text import decode_text

MAX_JSON_BYTES = 1 << 20
MAX_NAME_LENGTH = 255
# The files that a request may have beside its model and the external data.
OPTIONAL_PARTS = ("calibration_data", "validation_data", "calibration_table", "reference_model")

_Parsed = TypeVar("_Parsed", bound=BaseModel)


def normalise_digest(text: str) -> str:
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", text := text.strip().lower()):
        raise ValueError("a digest is 'sha256:' followed by 64 hex digits")
    return text


Digest = Annotated[str, AfterValidator(normalise_digest), Field(description="`sha256:` and 64 hex digits.")]


class BuildRequest(Section):
    """A request for an engine. Its files are uploaded first, and named here by their digests."""

    model: Digest
    external_data: dict[str, Digest] = Field(
        {}, description="The model's weight files, by their location in the model or by a unique base name."
    )
    calibration_data: Digest | None = None
    validation_data: Digest | None = Field(
        None, description="Samples on which accuracy is checked, in place of the calibration data."
    )
    calibration_table: Digest | None = Field(
        None, description="A table of scales for quantization, in place of calibration data."
    )
    reference_model: Digest | None = Field(
        None,
        description="The float model that an already quantized `model` came from. Accuracy is checked against it. Its "
        "weight files go in `external_data` too.",
    )
    options: Options = Options()

    def as_sent(self) -> dict[str, Any]:
        """The request as a client sends it in JSON."""
        members = self.model_dump(mode="json", exclude_defaults=True, exclude={"options"})
        return members | ({"options": options} if (options := self.options.as_sent()) else {})

    def digests(self) -> list[str]:
        data = [getattr(self, part) for part in OPTIONAL_PARTS]
        return list(dict.fromkeys(filter(None, [self.model, *self.external_data.values(), *data])))

    def selectors(self) -> tuple[str | None, list[str]]:
        """The calibration table and the `keep_float` patterns, each only if it applies to the precision.

        They name tensors and nodes, so they must be matched against the model.
        """
        options = self.options
        table = self.calibration_table if PRECISIONS[options.precision].needs_calibration else None
        return table, [] if options.precision == "fp32" else sorted(set(options.keep_float))


def source_name(text: str) -> str:
    """A file's name as a source records it: without its folders, printable, and of a limited length."""
    name = re.split(r"[/\\]", text)[-1]
    return "".join(it if it.isprintable() else "?" for it in name[:MAX_NAME_LENGTH])


def check_json_size(size: int, what: str) -> None:
    if size > MAX_JSON_BYTES:
        raise TooLargeError(f"{what} is over {MAX_JSON_BYTES} bytes, the limit for JSON. Send files as files.")


def load_json_object(data: bytes, what: str) -> dict[str, Any]:
    """Parse a JSON object in UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    check_json_size(len(data), what)
    try:
        text = decode_text(data)
        if not text.strip():  # An empty file usually comes from a script that failed.
            raise InvalidOptionsError(f"{what} is empty. Write a JSON object in it.")
        value = json.loads(text, object_pairs_hook=_without_duplicates)
    except (ValueError, RecursionError) as error:
        rest = error.doc[error.pos :].splitlines()[:1] if isinstance(error, json.JSONDecodeError) else []
        place = f", at {rest[0][:40]!r}" if rest else ""
        raise InvalidOptionsError(
            f"{what} is not valid JSON: {error}{place}. JSON has double quotes, no comments and no trailing commas."
        ) from None
    if not isinstance(value, dict):
        raise InvalidOptionsError(f"{what} must be a JSON object, in braces.")
    return value


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError(f"{Counter(name for name, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return members


def validate(kind: type[_Parsed], data: dict[str, Any]) -> _Parsed:
    try:
        json.dumps(data, ensure_ascii=False).encode()  # a lone surrogate could be neither stored nor hashed
        return kind.model_validate(data)
    except (UnicodeEncodeError, RecursionError):
        raise InvalidOptionsError(
            "The request holds text that is not Unicode, or is nested too deeply. Send plain UTF-8."
        ) from None
    except ValidationError as error:
        # A bare shape in a profile is expanded to min and max, so one fault in it is reported several times.
        faults = dict.fromkeys(_explain(kind, details) for details in error.errors())
        raise InvalidOptionsError(listed(faults, " ")) from None


def read_options(file: Path | None, flags: dict[str, Any]) -> Options:
    """Read options from a JSON file, and override them with `flags`: values by dotted path, None if not given."""
    options: dict[str, Any] = {}
    if file is not None:
        what = f"The options file {str(file)!r:.200}"
        try:
            with file.open("rb") as opened:
                data = opened.read(MAX_JSON_BYTES + 1)
        except OSError as error:
            raise InvalidOptionsError(f"{what} cannot be read: {error.strerror}. Give a JSON file's path.") from None
        options = validate(Options, load_json_object(data, what)).model_dump(exclude_unset=True)
    for name, value in flags.items():
        section, _, field = name.rpartition(".")
        if name in ("labels", "dims") and value is not None:
            options[name] = options.get(name, {}) | value
        elif value is not None:
            (options.setdefault(section, {}) if section else options)[field] = value
    return validate(Options, options)


def _explain(kind: type[BaseModel], error: ErrorDetails) -> str:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).removeprefix(".")
    if error["type"] == "extra_forbidden":
        return f"Unknown field {path!r}; the nearest known name is {_nearest(kind, error['loc'])!r}."
    given = f" (got {error['input']!r:.80})" if isinstance(error["input"], str | int | float) else ""
    return f"{path or 'options'}: {error['msg'].removeprefix('Value error, ')}{given}."


def _nearest(kind: type[BaseModel], location: tuple[int | str, ...]) -> str:
    """Suggest a field for an unknown name.

    A close match in any section wins, as the caller may have used the wrong section.
    """
    *section, name = map(str, location)
    in_profile = "profiles" in section
    known = _field_paths(ShapeRange if in_profile else kind)
    own = [path for path in known if in_profile or path.split(".")[:-1] == section]
    by_name = {path.rpartition(".")[2]: path for path in [*reversed(known), *own]}
    close = difflib.get_close_matches(name[:100], by_name, n=1, cutoff=0.75)
    close = close or difflib.get_close_matches(
        name[:100], [it.rpartition(".")[2] for it in own or known], n=1, cutoff=0
    )
    return by_name[close[0]]


def _field_paths(kind: type[BaseModel]) -> list[str]:
    paths = list(kind.model_fields)
    for name, field in kind.model_fields.items():
        if isinstance(field.default, BaseModel):
            paths += [f"{name}.{inner}" for inner in _field_paths(type(field.default))]
    return paths
