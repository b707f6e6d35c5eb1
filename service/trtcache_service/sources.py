"""The inputs that commands accept beyond plain files: models on the Hugging Face Hub, and folders of data."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtcache.client.files import existing_file
from trtcache.client.submission import Submission
from trtcache.errors import ExternalDataMissingError, InvalidModelError, NotFoundError, TrtcacheError, UnavailableError
from trtcache.graph.locations import files_beside
from trtcache.options import Options
from trtcache.support.temporary import temporary_folder

if TYPE_CHECKING:
    from trtcache.graph.model import Model

_HUB_PREFIX = "hf://"
_HUB_FILE = re.compile(r"(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")


@dataclass(frozen=True)
class Source:
    """A parsed model, and the local paths of its files."""

    path: Path
    model: "Model"
    external_data: dict[str, Path]


@contextmanager
def submission_of(model: str, options: Options, **parts: Path | None) -> Iterator[Submission]:
    """Download the model and zip folders of data, where needed. The zips are deleted when the block ends.

    `parts` are keyword arguments of `Submission`, such as `calibration_data`.
    """
    files: dict[str, Any] = {part: path for part, path in parts.items() if path is not None}
    with ExitStack() as stack:
        for part, path in files.items():
            if part.endswith("_data") and path.is_dir():
                from trtcache_calibration.data.archives import pack_folder

                files[part] = Path(stack.enter_context(temporary_folder()), f"{path.resolve().name[:50] or part}.zip")
                pack_folder(path, files[part])
        if model.lower().startswith(_HUB_PREFIX):
            from trtcache_service.sources import open_source

            source = open_source(model)
            yield Submission(source.path, options, external_data=source.external_data, **files)
        else:
            yield Submission(model, options, **files)


def open_source(name: str) -> Source:
    """Parse the model at a path or an hf:// address, and find its external data."""
    from trtcache.graph.model import Model  # It imports onnx, which a cache hit does not need.

    if not name.lower().startswith(_HUB_PREFIX):
        path = existing_file(Path(name), "The model")
        model = Model(path)
        return Source(path, model, files_beside(path, model.locations))
    match = _HUB_FILE.fullmatch(name[len(_HUB_PREFIX) :])
    if match is None or ".." in match["file"].split("/"):
        raise InvalidModelError(f"{name!r} names no file. Write hf://owner/repo/file or hf://owner/repo@revision/file.")
    repo, revision, file = match.group("repo", "revision", "file")
    path = _download(repo, revision, file, NotFoundError)
    model = Model(path)
    # The weights come from the model's own commit, because a branch can move between two downloads.
    commit = path.parents[file.count("/")].name
    files = {
        location: _download(repo, commit, posixpath.join(posixpath.dirname(file), location), ExternalDataMissingError)
        for location in model.locations
    }
    return Source(path, model, files)


def _download(repo: str, revision: str | None, file: str, if_absent: type[TrtcacheError]) -> Path:
    from huggingface_hub import errors, hf_hub_download

    name = f"{file!r} from {repo!r}"
    try:
        return Path(hf_hub_download(repo, file, revision=revision))
    except (
        errors.RemoteEntryNotFoundError,
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
        errors.HFValidationError,
    ) as error:
        raise if_absent(
            f"The Hugging Face Hub does not give {name}. Check the name; a private or gated model needs HF_TOKEN."
        ) from error
    except Exception as error:  # Network errors share no base class.
        reason = str(error).strip().partition("\n")[0]
        raise UnavailableError(f"Downloading {name} failed: {reason} Check the name and the network.") from error


@contextmanager
def data_file(path: Path) -> Iterator[Path]:
    """Yield a file of samples, or a temporary zip of a folder of samples."""
    if not path.is_dir():
        yield path
        return
    from trtcache_calibration.data.archives import pack_folder

    with temporary_folder() as folder:
        pack_folder(path, packed := Path(folder, "validation_data.zip"))
        yield packed
