"""Identifies the TensorRT that this process has imported, and prepares it for loading plugins."""

import ctypes
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trtcache.capabilities import BACKENDS, CLASSIC, RTX
from trtcache_service.build.plugins.dynamic_loader import add_alias, loaded_path

MODULES = {backend: traits.module for backend, traits in BACKENDS.items()}

_TITLES = {RTX: "TensorRT-RTX", CLASSIC: "TensorRT"}
_LIBRARIES = {
    RTX: re.compile(r"libtensorrt_(?:onnxparser_)?rtx\.so(?:\.(\d+)[.\d]*)?"),
    CLASSIC: re.compile(r"lib(?:nvinfer(?:_(?:vc_)?plugin|_lean|_dispatch)?|nvonnxparser)\.so(?:\.(\d+)[.\d]*)?"),
}


@dataclass(frozen=True)
class Release:
    """A TensorRT backend and major version, which a plugin must have been linked against.

    `major` is None for a library name that has no version.
    """

    backend: str
    major: int | None

    @classmethod
    def of_module(cls, trt: Any) -> Self:
        return cls(RTX if trt.__name__.startswith(MODULES[RTX]) else CLASSIC, int(trt.__version__.split(".")[0]))

    @classmethod
    def of_library(cls, name: str) -> Self | None:
        """Returns the release that a TensorRT library's file name indicates, or None for any other library."""
        for backend, pattern in _LIBRARIES.items():
            if match := pattern.fullmatch(Path(name).name):
                return cls(backend, int(match[1]) if match[1] else None)
        return None

    @property
    def library_name(self) -> str:
        return f"{BACKENDS[self.backend].library}.so.{self.major}"

    def accepts(self, linked: "Release") -> bool:
        """Returns whether this TensorRT can load a plugin that was linked against `linked`."""
        return linked.backend == self.backend and linked.major in (None, self.major)

    def __str__(self) -> str:
        return _TITLES[self.backend] + ("" if self.major is None else f" {self.major}")


def prepare_for_plugins(trt: Any) -> None:
    """Makes the symbols of the imported TensorRT visible to plugins and to its own ONNX parser."""
    release = Release.of_module(trt)
    if loaded_path(release.library_name) is None:
        return
    # A plugin that was not linked to TensorRT looks for getPluginRegistry among the global symbols.
    ctypes.CDLL(release.library_name, os.RTLD_NOLOAD | os.RTLD_GLOBAL)
    if BACKENDS[release.backend].opens_unversioned_library:
        # For a plugin node, TensorRT-RTX's parser opens the unversioned library name. The wheel has no such file, and
        # without an alias the parser aborts the process.
        add_alias(f"{BACKENDS[release.backend].library}.so", release.library_name)
