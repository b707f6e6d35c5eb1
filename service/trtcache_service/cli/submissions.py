"""What a command takes beyond plain files: a model on the Hugging Face Hub, and data in a folder."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from trtcache.client.submission import Submission
from trtcache.options import Options


@contextmanager
def submission_of(model: str, options: Options, **parts: Path | None) -> Iterator[Submission]:
    """`parts` are the data and the table, by their names in a request. Send the submission within the block."""
    files: dict[str, Any] = {part: path for part, path in parts.items() if path is not None}
    with ExitStack() as stack:
        for part, path in files.items():
            if part.endswith("_data") and path.is_dir():
                from trtcache_calibration.data.archives import pack_folder

                files[part] = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trtcache-")), f"{part}.zip")
                pack_folder(path, files[part])
        if model.lower().startswith("hf://"):
            from trtcache_service.cli.sources import open_source

            source = open_source(model)
            yield Submission(source.path, options, external_data=source.external_data, **files)
        else:
            yield Submission(model, options, **files)
