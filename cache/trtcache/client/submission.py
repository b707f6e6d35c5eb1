"""A build request together with the local files that it names."""

import mmap
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trtcache.client.files import StrPath, existing_file
from trtcache.client.files import file_sha256 as file_sha256
from trtcache.errors import InvalidOptionsError
from trtcache.graph.locations import files_beside
from trtcache.options import Options
from trtcache.request import BuildRequest, source_name, validate

_LOCATION_ENTRY = b"\n\x08location"  # Every tensor with external data has these bytes in its protobuf.


class Submission:
    """A model with its options and data, hashed once so that several calls can share the work.

    `request` names the files by digest, `files` maps each digest to its path, and `paths` lists all the paths.
    """

    def __init__(
        self,
        model: StrPath,
        options: Options | Mapping[str, Any] | None = None,
        *,
        external_data: Mapping[str, StrPath] | None = None,
        calibration_data: StrPath | None = None,
        validation_data: StrPath | None = None,
        calibration_table: StrPath | None = None,
        reference_model: StrPath | None = None,
    ) -> None:
        """Hash the files. Data is a .npy, .npz or .zip file.

        `external_data` maps each location that the model names to a file. By default the files are looked for beside
        the model.
        """
        options = options if isinstance(options, Options) else validate(Options, dict(options or {}))
        given = {
            "model": model,
            "calibration_data": calibration_data,
            "validation_data": validation_data,
            "calibration_table": calibration_table,
            "reference_model": reference_model,
        }
        parts = {part: existing_file(Path(it), f"The {part}") for part, it in given.items() if it is not None}
        if external_data is None:
            external_data = files_beside(parts["model"], external_locations(parts["model"]))
        if reference := parts.get("reference_model"):
            external_data = _joined(external_data, files_beside(reference, external_locations(reference)))
        external = {name: existing_file(Path(it), "The external data") for name, it in external_data.items()}

        self.names = {part: source_name(path.name) for part, path in parts.items()}
        self.paths = [*parts.values(), *external.values()]
        digests = {path: f"sha256:{file_sha256(path)}" for path in dict.fromkeys(self.paths)}
        self.files = {digest: path for path, digest in digests.items()}
        self.request = BuildRequest.model_validate(
            {part: digests[path] for part, path in parts.items()}
            | {"external_data": {name: digests[path] for name, path in external.items()}, "options": options}
        )


def _joined(own: Mapping[str, StrPath], of_reference: Mapping[str, Path]) -> dict[str, StrPath]:
    for location in own.keys() & of_reference.keys():
        if Path(own[location]).resolve() != of_reference[location].resolve():
            raise InvalidOptionsError(
                f"The model and the reference_model both name their external data {location!r}, but the files differ. "
                "Save one of the models again, with another name for its external data."
            )
    return {**own, **of_reference}


def external_locations(model: Path) -> list[str]:
    """List the model's external data files. A byte search comes first, to avoid importing onnx for most models."""
    with model.open("rb") as file:
        if not file.read(1):
            return []
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if content.find(_LOCATION_ENTRY) < 0:
                return []

    if find_spec("onnx") is None:
        raise InvalidOptionsError(
            f"{str(model)!r} seems to have external data, and the light install cannot read the names of those files. "
            "Pass them as external_data={location: path}, or use the full install."
        )
    from trtcache.graph.model import Model

    return Model(model).locations
