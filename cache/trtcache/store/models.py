"""The ONNX that TensorRT was given. It is published before the build, so that it is there after a failed one."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from trtcache.store import durable
from trtcache.store.layout import MANIFEST, Layout, OnChange
from trtcache.store.verifier import Verifier
from trtcache.support.checksums import ChecksummedModel, DamagedError, FileDigest

MODEL_NAME = "model.onnx"
DATA_NAME = "model.onnx.data"


class ModelManifest(ChecksummedModel):
    key: str
    files: dict[str, FileDigest]


class SavedModels:
    def __init__(self, layout: Layout, on_change: OnChange) -> None:
        self._layout = layout
        self._on_change = on_change
        self._verifier = Verifier()

    def files(self, key: str) -> dict[str, FileDigest]:
        """Empty if there is no model. The files are not looked at."""
        with suppress(FileNotFoundError, NotADirectoryError, DamagedError):
            manifest = ModelManifest.load((self._layout.item("models", key) / MANIFEST).read_bytes())
            if manifest.key == key:
                return manifest.files
        return {}

    def open(self, key: str, name: str, digest: FileDigest, *, reread: bool = False) -> BinaryIO | None:
        try:
            return self._verifier.open(self._layout.item("models", key) / name, digest, reread=reread)
        except (FileNotFoundError, DamagedError):
            return None

    def is_whole(self, key: str, *, reread: bool = False) -> bool:
        files = self.files(key)
        for name, digest in files.items():
            if (file := self.open(key, name, digest, reread=reread)) is None:
                return False
            file.close()
        return bool(files)

    def publish(self, key: str, write: Callable[[Path], list[Path]]) -> None:
        with durable.private_folder(self._layout) as folder:
            files = {path.name: FileDigest.of_file(path) for path in write(folder)}
            (folder / MANIFEST).write_bytes(ModelManifest(key=key, files=files).dump())
            durable.sync_folder(folder)
            self.remove(key)
            durable.move_in_first(folder, self._layout.item("models", key))
        self._on_change("models", key)

    def remove(self, key: str) -> None:
        if (folder := self._layout.item("models", key)).exists():
            durable.remove(self._layout, folder)
            self._on_change("models", key)
