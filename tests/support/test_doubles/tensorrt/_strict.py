"""Objects that lack whatever the real ones lack in this version."""

import enum
import json
import os
from pathlib import Path

MACHINE = json.loads(Path(os.environ["TEST_DOUBLE_MACHINE"]).read_text())
VERSION = tuple(map(int, MACHINE["version"].split(".")))
FAULT = MACHINE["fault"]


def _names(spans):
    names = []
    for span, text in spans.items():
        first, last = (tuple(map(int, end.split("."))) for end in span.split("-"))
        names += text.split() if first <= VERSION[:2] <= last else []
    return names


_API = {owner: _names(spans) for owner, spans in json.loads(Path(__file__).with_name("api.json").read_text()).items()}
ENUMS = {
    name: enum.IntEnum(name, _API[name], start=0)
    for name in (
        *("BuilderFlag", "DeviceType", "HardwareCompatibilityLevel"),
        *("NetworkDefinitionCreationFlag", "OnnxParserFlag", "RuntimePlatform"),
    )
}


def has(owner, name):
    return name in _API[owner]


def current_gpu():
    from pycuda import driver

    return driver.current_gpu()


class Strict:
    """Its class has the real one's name. What it does not define goes to `_real`, an object of TensorRT-RTX."""

    _real = None

    def __getattribute__(self, name):
        _check(self, name)
        return super().__getattribute__(name)

    def __getattr__(self, name):
        _check(self, name)
        return getattr(self._real, name)

    def __setattr__(self, name, value):
        _check(self, name)
        if name.startswith("_") or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self._real, name, value)


def _check(instance, name):
    owner = type(instance).__name__
    if not name.startswith("_") and not has(owner, name):
        raise AttributeError(f"TensorRT {MACHINE['version']}: {owner!r} object has no attribute {name!r}")


def wrap(owner, real):
    wrapped = type(owner, (Strict,), {})()
    wrapped._real = real
    return wrapped


def log_error(logger, message):
    logger.log(logger.ERROR, message)
