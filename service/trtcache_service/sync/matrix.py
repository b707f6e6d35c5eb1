"""Reading engines.toml. Its "matrix" is one engine for each combination of a model, a precision and a target."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from trtcache.errors import InvalidOptionsError, NotFoundError, TooLargeError, listed
from trtcache.options import Options, Precision, QuantizationOptions, TargetOptions
from trtcache.precisions import PRECISIONS
from trtcache.request import validate
from trtcache.section import Section
from trtcache.support.text import decode_text

MAX_FILE_BYTES = 4 << 20
MAX_ENGINES = 4096
NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}"  # Names become parts of file paths.

_DEFAULT_TARGET = "default"
_STRING_OR_NO_BREAK_SPACE = re.compile(r"""("(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?)|\xa0""")
_FROM_THE_MATRIX = {"precision": "precisions", "target": "[targets.NAME]"}

_OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_Precisions = Annotated[list[Precision], Field(min_length=1), _OneOrMore]
_Path = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00-\x1f]*$")]


class _File(Section):
    precisions: _Precisions = Field(["fp32"])
    output: _Path | None = None
    options: dict[str, Any] = Field({})
    targets: dict[str, dict[str, Any]] = Field({})
    models: dict[str, dict[str, Any]] = Field({})


class _Model(Section):
    path: _Path
    precisions: _Precisions | None = None
    targets: Annotated[list[str], Field(min_length=1), _OneOrMore] | None = None
    calibration_data: _Path | None = None
    validation_data: _Path | None = None
    calibration_table: _Path | None = None
    reference_model: _Path | None = None
    options: dict[str, Any] = Field({})


@dataclass(frozen=True)
class MatrixEntry:
    """One engine of the matrix."""

    name: str  # model/precision/target
    model: str  # A path, or an hf:// address.
    files: dict[str, Path]  # Keyword arguments of `Submission`, such as calibration_data.
    options: Options


@dataclass(frozen=True)
class Matrix:
    entries: list[MatrixEntry]
    output: Path | None


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file in UTF-8 or UTF-16, with or without a BOM, and with any line endings."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise NotFoundError(f"{str(path)!r} cannot be read: {error.strerror}. Check the path.") from None
    if len(data) > MAX_FILE_BYTES:
        raise TooLargeError(f"{str(path)!r} is over {MAX_FILE_BYTES} bytes. Give the file that lists the engines.")
    try:
        text = re.sub(r"\r\n?", "\n", decode_text(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidOptionsError(f"Line {line} of {str(path)!r} is not UTF-8. Save the file as that.") from None
    try:
        members: dict[str, Any] = json.loads(json.dumps(_parse(text), default=str))  # Dates become strings.
    except (ValueError, RecursionError) as error:
        place = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        lines = text.split("\n")
        quoted = f": {lines[int(place[1]) - 1].strip()!r:.200}" if place else ""
        raise InvalidOptionsError(
            f"{str(path)!r} is not valid TOML: {error}{quoted}. A line is [table] or name = value; text needs straight "
            "quotes, and a path forward slashes."
        ) from None
    return members


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:  # Text pasted from a web page may have no-break spaces.
        return tomllib.loads(_STRING_OR_NO_BREAK_SPACE.sub(lambda found: found[1] or " ", text))


@contextmanager
def locating_errors(path: Path, table: str = "") -> Iterator[None]:
    """Add the file's name, and the table's, to an InvalidOptionsError from the block."""
    try:
        yield
    except InvalidOptionsError as error:
        raise InvalidOptionsError(f"In {f'[{table}] of ' if table else ''}{str(path)!r}: {error.detail}") from None


def read_matrix(path: Path) -> Matrix:
    """Read and check the file, without opening any model. Its paths are relative to its folder."""
    members = read_toml(path)
    with locating_errors(path):
        file = validate(_File, members)
        if not file.models:
            raise InvalidOptionsError('There is no model. Add [models.NAME], with path = "model.onnx".')
        _check_names("models", file.models)
        _check_names("targets", file.targets)
    with locating_errors(path, "options"):
        shared = _options(file.options)
    targets = {}
    for name, given in (file.targets or {_DEFAULT_TARGET: {}}).items():
        with locating_errors(path, f"targets.{name}"):
            targets[name] = validate(TargetOptions, given)
    entries: list[MatrixEntry] = []
    for name, given in file.models.items():
        with locating_errors(path, f"models.{name}"):
            model = validate(_Model, given)
            options = validate(Options, _merged(shared, _options(model.options)))
            chosen = {it: targets[it] for it in _target_names(model.targets, list(targets))}
        entries += _entries(path.parent, name, model, options, model.precisions or file.precisions, chosen)
        if len(entries) > MAX_ENGINES:
            raise TooLargeError(f"{str(path)!r} lists over {MAX_ENGINES} engines. Split it into several files.")
    return Matrix(entries, None if file.output is None else _resolved(path.parent, file.output))


def _entries(
    folder: Path,
    name: str,
    model: _Model,
    options: Options,
    precisions: list[Precision],
    targets: dict[str, TargetOptions],
) -> Iterator[MatrixEntry]:
    source = model.path if model.path.lower().startswith("hf://") else str(_resolved(folder, model.path))
    for precision in dict.fromkeys(precisions):
        # Files and options that this precision does not use are left out, as they would cause a warning.
        files = {
            "calibration_data": model.calibration_data if precision != "fp32" else None,
            "validation_data": model.validation_data,
            "calibration_table": model.calibration_table if PRECISIONS[precision].needs_calibration else None,
            "reference_model": model.reference_model,
        }
        changes: dict[str, Any] = {
            "precision": precision,
            "remainder": options.remainder_for(precision) if PRECISIONS[precision].is_quantized else "fp32",
            "accuracy": options.accuracy.for_precision(precision),
            "quantization": options.quantization
            if PRECISIONS[precision].is_weights_only
            else QuantizationOptions(smoothing=options.quantization.smoothing),
            "keep_float": options.keep_float if precision != "fp32" else [],
        }
        paths = {part: _resolved(folder, text) for part, text in files.items() if text}
        for target, wanted in targets.items():
            yield MatrixEntry(
                f"{name}/{precision}/{target}", source, paths, options.model_copy(update=changes | {"target": wanted})
            )


def _options(given: dict[str, Any]) -> dict[str, Any]:
    """Validate an options table, and return it with its names in lower case."""
    options = validate(Options, given)
    for option, place in _FROM_THE_MATRIX.items():
        if option in options.model_fields_set:
            raise InvalidOptionsError(f"The option {option} comes from the matrix. Give it in {place}.")
    if options.partition or not options.use_static_engine:
        option = "partition" if options.partition else "use_static_engine"
        raise InvalidOptionsError(f"A lock file names single engines that are kept. Leave {option} out.")
    return options.model_dump(exclude_unset=True)


def _merged(shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Lay a model's options over the shared options, one level deep: a value such as `preprocess` is replaced."""
    return {**shared} | {name: shared.get(name, {}) | it if isinstance(it, dict) else it for name, it in own.items()}


def _check_names(table: str, names: Mapping[str, object]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if not re.fullmatch(NAME, name):
            raise InvalidOptionsError(
                f"{name!r:.200} in [{table}] cannot name a file. Give up to 100 letters, digits and `_.-`."
            )
        if seen.setdefault(name.lower(), name) != name:
            raise InvalidOptionsError(
                f"{seen[name.lower()]!r} and {name!r} in [{table}] differ in case alone. Rename one."
            )


def _target_names(wanted: list[str] | None, known: list[str]) -> list[str]:
    by_lower_case = {name.lower(): name for name in known}
    for name in wanted or []:
        if name.strip().lower() not in by_lower_case:
            raise InvalidOptionsError(f"There is no target {name!r:.200}, only {listed(known)}. Add [targets.NAME].")
    return [by_lower_case[name.strip().lower()] for name in wanted or known]


def _resolved(folder: Path, text: str) -> Path:
    text = text.strip().replace("\\", "/")  # The file may have been written on Windows.
    return Path.home() / text[2:] if text.startswith("~/") else folder / text
