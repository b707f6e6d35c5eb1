"""Matches a model's external-data locations to files, and rejects paths that lead outside the upload."""

import os
import posixpath
from collections import Counter
from collections.abc import Collection
from pathlib import Path, PureWindowsPath

from trtcache.errors import ExternalDataMissingError, InvalidModelError, InvalidOptionsError, listed

_MAX_LOCATION = 4096


def normalise_location(location: str) -> str:
    """Returns an external-data location as a clean POSIX path, or raises if it could point outside the upload."""
    if not isinstance(location, str):  # protobuf hands over bytes where text is not UTF-8
        raise InvalidModelError(f"The external-data location {location!r} is not UTF-8. Export the model again.")
    if len(location) > _MAX_LOCATION:
        raise InvalidModelError(
            f"The external-data location {location[:80]!r}... has {len(location):,} characters, and no path has over "
            f"{_MAX_LOCATION:,}. Save the model with a location such as 'model.onnx.data'."
        )
    path = PureWindowsPath(location)  # PureWindowsPath understands both kinds of slash, and drive letters.
    if not path.parts or path.anchor or ".." in path.parts or "\0" in location:
        raise InvalidModelError(
            f"The external-data location {location!r} does not stay inside the upload. Save the model with "
            "relative locations that have no '..', such as 'model.onnx.data'."
        )
    return path.as_posix()


def match_locations(locations: Collection[str], file_names: Collection[str], unused: Collection[str]) -> dict[str, str]:
    """Maps each external-data location to the name of the uploaded file that holds it.

    A file matches by its full path, or else by its base name if that is unambiguous. `unused` lists locations that only
    dead weights refer to; a file with such a name is never matched to another location.
    """
    by_path: dict[str, str] = {}
    for name in file_names:
        if (other := by_path.setdefault(posixpath.normpath(name.replace("\\", "/")), name)) != name:
            raise InvalidOptionsError(f"The external data {other!r} and {name!r} name one file. Send only one of them.")
    for location in unused:
        by_path.pop(location, None)
    matches = {location: by_path.pop(location) for location in locations if location in by_path}
    unmatched = [location for location in locations if location not in matches]
    wanted = Counter(map(posixpath.basename, unmatched))
    offered = Counter(map(posixpath.basename, by_path))
    by_base_name = {posixpath.basename(path): name for path, name in by_path.items()}
    for location in unmatched:
        base_name = posixpath.basename(location)
        if wanted[base_name] == offered[base_name] == 1:
            matches[location] = by_base_name[base_name]
    if missing := sorted(set(locations) - matches.keys()):
        raise ExternalDataMissingError(
            f"The model keeps weights in {listed(map(repr, missing))}, which did not come with it. Send each file "
            "as external_data under that name, or on the command line put it beside the model.",
            missing=missing,
        )
    return matches


def files_beside(model: Path, locations: Collection[str]) -> dict[str, Path]:
    """Returns the external-data files that exist in a local model's folder, by location."""
    folder = model.parent.resolve()
    # In a Hugging Face cache, the model and its weights are symbolic links into one `blobs` folder.
    blob_folder = model.resolve().parent
    files = {}
    for location in locations:
        path = folder / location
        if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises on a name that is too long)
            continue
        real = path.resolve()
        if not real.is_relative_to(folder) and not (blob_folder.name == "blobs" and real.parent == blob_folder):
            raise InvalidModelError(
                f"The external-data location {location!r} is a link that leaves the model's folder. Put the file "
                "itself there."
            )
        if real.is_file():
            files[location] = real
    return files
