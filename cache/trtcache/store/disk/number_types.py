"""Finding the number types, such as FP8, in an entry that an older trtcache built without recording them."""

import json
import mmap
import re
from collections.abc import Callable
from typing import Any, BinaryIO

from trtcache.capabilities import BACKENDS
from trtcache.precisions import NUMBER_TYPES, in_table_order
from trtcache.store.manifests import EngineManifest
from trtcache.store.names import BUILD_LOG, engine_name, info_in_log, info_name

# For its default target, TensorRT-RTX writes the oldest GPU that it can compile for into the engine.
_OLDEST_GPU = re.compile(rb"\n  accelerators=\{sm([0-9]+) \}\n")
_TYPE_BY_OLDEST_GPU = {b"89": "fp8", b"120": "fp4"}


def read_number_types(manifest: EngineManifest, open_file: Callable[[str], BinaryIO | None]) -> tuple[str, ...]:
    """Read the types from the engine info. The large engine file is searched only if the info may hide a type."""
    spec, info = manifest.spec, _read_info(manifest, open_file)
    layers = info.get("Layers", [])
    tensors = [it for layer in layers for role in ("Inputs", "Constants", "Outputs") for it in layer.get(role, [])]
    names = {it.get("Datatype", "") for it in tensors} | {it["DataType"] for it in info.get("I/O Tensors", [])}
    found = [it.name for it in NUMBER_TYPES.values() if any(name.startswith(it.inspector_name) for name in names)]
    # A value that is quantized and dequantized within one kernel shows only as two casts in that kernel's name.
    may_hide_a_type = not layers or any("CastCast" in layer["Name"] for layer in layers)
    is_for_default_gpus = (
        BACKENDS[spec.engine_target.backend].has_default_gpus and not spec.engine_target.compute_capability
    )
    is_kept = manifest.engine is not None and manifest.keeps_engine
    if may_hide_a_type and is_for_default_gpus and is_kept and (file := open_file(engine_name(spec.key))):
        with file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as engine:
            found += [_TYPE_BY_OLDEST_GPU.get(gpu, "") for gpu in _OLDEST_GPU.findall(engine)]
    return in_table_order([spec.precision, *found])


def _read_info(manifest: EngineManifest, open_file: Callable[[str], BinaryIO | None]) -> dict[str, Any]:
    name = info_name(manifest.spec.key) if manifest.has_info else BUILD_LOG
    if manifest.engine is None or name not in manifest.files or (file := open_file(name)) is None:
        return {}
    with file:
        text = file.read() if manifest.has_info else info_in_log(file.read())
    return dict(json.loads(text or b"{}"))
