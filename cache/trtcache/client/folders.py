"""Fetching what takes several files: the members of an alias, and the parts of a partitioned model."""

import io
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from trtcache.aliases import WHOLE, member_name
from trtcache.client.files import OnProgress, StrPath, check_output, write_output
from trtcache.errors import InvalidOptionsError, TargetUnavailableError, UnavailableError
from trtcache.record import Record

MEMBERS_FILE = "members.json"
PARTS_FILE = "parts.json"
_MODEL_DATA = "model.onnx.data"  # An ONNX part of over 2 GB looks for its weights under this name.
_MAX_ROUNDS = 50
_LISTED_NAME = re.compile(r"[\w-]+(\.engine|\.onnx|/model\.onnx)?")  # A listing can name no file outside its folder.


class Fetcher(Protocol):
    """A `Client`, or the full install's local cache."""

    def fetch(
        self, engine: str | Record, path: StrPath, *, sha256: str | None = None, progress: OnProgress | None = None
    ) -> Record: ...

    def fetch_model(
        self, key: str, path: Path, *, part: int | None = None, data: bool = False, progress: OnProgress | None = None
    ) -> None: ...

    def check_parts(self, record: Record, files: Mapping[str, Path]) -> None: ...


def resolve_all(resolve: Callable[[str | None], Record], members: Sequence[str] = ()) -> dict[str, Record]:
    """Resolve every member of an alias in one revision. `members` is a guess, such as the members seen last time."""
    for _ in range(_MAX_ROUNDS):
        try:
            records = {member: resolve(member) for member in members} or {WHOLE: resolve(None)}
        except TargetUnavailableError as error:
            if "members" not in error.extra:
                raise
            members = error.extra["members"]
            continue
        places = [record.alias for record in records.values() if record.alias]
        if all(it.revision == places[0].revision and it.members == list(members) for it in places):
            return records
        members = places[-1].members
    raise UnavailableError(
        "The members could not be read from one revision: the alias keeps moving, or the server is down and this "
        "machine's copies are of different revisions. Retry."
    )


def write_resolved(
    source: Fetcher, records: dict[str, Record], path: StrPath, progress: OnProgress | None
) -> dict[str, Record]:
    """Write what `resolve_all` has found: one engine to the file `path`, or else several files into that folder."""
    if (whole := records.get(WHOLE)) is None:
        _write_members(source, records, Path(path), progress)
    elif whole.parts:
        write_parts(source, whole, Path(path), progress)
    else:
        return {WHOLE: source.fetch(whole, path, progress=progress)}
    return records


def _write_members(source: Fetcher, records: dict[str, Record], folder: Path, progress: OnProgress | None) -> None:
    """Write each member's engine, or its folder of parts. Nothing is replaced until all have arrived."""
    with _filling(folder, MEMBERS_FILE) as staged:
        listing: dict[str, Any] = {}
        for member, record in records.items():
            name = member_name(member) + ("" if record.parts else ".engine")  # A server cannot smuggle in a path.
            if record.parts:
                _fetch_parts(source, record, staged / name, progress)
            else:
                record = source.fetch(record, staged / name, progress=progress)
            listing[member] = {"file": name, "key": record.key, "sha256": record.engine and record.engine.sha256}
        place = next(iter(records.values())).alias
        assert place is not None
        _write_json(staged / MEMBERS_FILE, {"alias": place.name, "revision": place.revision, "members": listing})


def write_parts(
    source: Fetcher, record: Record, folder: Path, progress: OnProgress | None, inputs: Sequence[Path] = ()
) -> None:
    """Write a partitioned model's parts. Nothing is replaced until all have arrived, and none of `inputs` ever is."""
    with _filling(folder, PARTS_FILE, inputs) as staged:
        _fetch_parts(source, record, staged, progress)


def _fetch_parts(source: Fetcher, record: Record, folder: Path, progress: OnProgress | None) -> None:
    listing, onnx_files = [], {}
    for part in record.parts or []:
        name = f"part-{part.index}.{part.kind}"
        if part.key is None and "model_data" in part.links:  # All such parts use one name for their weights.
            name = f"part-{part.index}/model.onnx"
            data = (folder / name).with_name(_MODEL_DATA)
            onnx_files[f"part-{part.index}.onnx.data"] = data
            source.fetch_model(record.key, data, part=part.index, data=True, progress=progress)
        if part.key is None:
            onnx_files[f"part-{part.index}.onnx"] = folder / name
            source.fetch_model(record.key, folder / name, part=part.index, progress=progress)
        else:
            source.fetch(part.key, folder / name, sha256=part.engine_sha256, progress=progress)
        listing.append({"file": name} | part.model_dump(mode="json", exclude={"links"}))
    source.check_parts(record, onnx_files)
    _write_json(folder / PARTS_FILE, {"key": record.key, "parts": listing})


@contextmanager
def _filling(folder: Path, listing: str, inputs: Sequence[Path] = ()) -> Iterator[Path]:
    """Yield a temporary folder, and move its files into `folder` if the block raises no error.

    The file `listing` is removed first and moved last, so while it exists, the files that it lists belong together.
    Files that only the earlier listing names are removed, because they are of another revision.
    """
    if folder.exists() and not folder.is_dir():
        raise InvalidOptionsError(f"There are several files to write, and -o {str(folder)!r} is a file. Give a folder.")
    nearest = next(it for it in (folder, *folder.resolve().parents) if it.exists())
    with tempfile.TemporaryDirectory(prefix=".trtcache-", dir=nearest) as temporary:
        yield (staged := Path(temporary))
        names = [path.relative_to(staged) for path in staged.rglob("*") if path.is_file()]
        for name in names:
            check_output(folder / name, list(inputs))
        stale = set(_listed_files(folder, listing)) - {folder / name for name in names}
        (folder / listing).unlink(missing_ok=True)
        _remove(stale, folder, inputs)
        for name in sorted(names, key=lambda it: (it == Path(listing), it.suffix == ".json")):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(staged / name, folder / name)


def _listed_files(folder: Path, listing: str) -> Iterator[Path]:
    """The files that an earlier pull wrote, as far as its listing can be read."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        content = json.loads((folder / listing).read_bytes())
        items = content["members"].values() if listing == MEMBERS_FILE else content["parts"]
        for path in (folder / it["file"] for it in items if _LISTED_NAME.fullmatch(it["file"])):
            if listing == MEMBERS_FILE and not path.suffix:
                yield from _listed_files(path, PARTS_FILE)
            else:
                yield path
            if path.name == "model.onnx" and path.parent != folder:
                yield path.with_name(_MODEL_DATA)
        yield folder / listing


def _remove(files: set[Path], folder: Path, inputs: Sequence[Path]) -> None:
    """Remove files from a folder, with the inner folders that this empties."""
    for path in files:
        inner = path.parents[: len(path.relative_to(folder).parts) - 1]
        if path.is_file() and not any(it.is_symlink() for it in inner) and not any(map(path.samefile, inputs)):
            path.unlink()
            with suppress(OSError):
                for parent in inner:
                    parent.rmdir()


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_output(io.BytesIO(json.dumps(content, indent=2).encode()), path)
