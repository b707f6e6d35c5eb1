"""`trtcache info`."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from trtcache.capabilities import title
from trtcache.cli.flag_groups import with_flag_groups
from trtcache.cli.output import print_table, print_warnings, reported_failures
from trtcache.client.files import existing_file, file_sha256
from trtcache.errors import NotFoundError, UnavailableError
from trtcache.support.text import format_layer_type, format_shape, format_size
from trtcache_service.cli.alias_flags import AliasFlags
from trtcache_service.cli.connection import CacheLocation
from trtcache_service.cli.flags import common

if TYPE_CHECKING:
    from trtcache.record import Record
    from trtcache_service.local_cache import Cache

_Rows = list[list[str]]
_LIKE_A_FILE = re.compile(r"[/\\]|^\.|\.(engine|plan|trt|onnx)$", re.IGNORECASE)


@with_flag_groups
def info(
    *,
    engine: Annotated[
        str,
        Argument(metavar="KEY|ALIAS|FILE", help="A key or its first digits, an alias, or any TensorRT engine file."),
    ],
    layers: Annotated[bool, Option("--layers", help="Also list the layers.")] = False,
    alias: AliasFlags,
    as_json: common.AsJson = False,
    location: CacheLocation,
) -> None:
    """Describe an engine: its target, precision, inputs, outputs and layers.

    For a file, read the TensorRT version from its header, and look for its record by its SHA-256.
    """
    found: dict[str, Any] = {"file": None, "record": None, "info": None}
    record = None
    with reported_failures(as_json=as_json):
        if not (_LIKE_A_FILE.search(engine) or os.path.isfile(engine)):  # noqa: PTH113
            with location.open(must_exist=True) as cache:
                record = cache.record(alias.key_of(cache, engine))
                found["info"] = _info_of(cache, record)
        else:
            found["file"] = file = _read_file(existing_file(Path(engine), "The engine"))
            try:
                with replace(location, retry_for=location.retry_for or 0).open() as cache:
                    record = next(cache.engines(sha256=file["sha256"]), None)
                    found["info"] = record and _info_of(cache, record)
            except UnavailableError as error:  # The header is useful even without the record.
                file["warnings"].append(f"Its record could not be looked for. {error.detail}")
    file = found["file"]
    print_warnings([*(file["warnings"] if file else []), *(record.warnings if record else [])])
    if as_json:
        print(json.dumps(found | {"record": record and record.model_dump(mode="json")}, indent=2))
        return
    rows = _file_rows(file) if file else []
    rows += _record_rows(record) if record else [["record", f"none found in {location.name}"]]
    first, *rest = rows + (list(_info_rows(found["info"])) if found["info"] else [])
    print_table(first, rest)
    if layers and found["info"]:
        print()
        print_table(["TYPE", "OUTPUT", "LAYER"], list(map(_layer_row, found["info"]["Layers"])))


def _read_file(path: Path) -> dict[str, Any]:
    from trtcache.plan_header import read_plan_header

    header = read_plan_header(path).model_dump()
    return {"path": str(path), "size": path.stat().st_size, "sha256": file_sha256(path)} | header


def _info_of(cache: "Cache", record: "Record") -> dict[str, Any] | None:
    with suppress(NotFoundError):
        return cache.info(record.key) if "info" in record.links else None
    return None


def _file_rows(file: dict[str, Any]) -> _Rows:
    built_by = title(file["backend"], file["version"]) if file["version"] else "TensorRT, before 10"
    size = format_size(file["size"])
    return [["file", f"{file['path']}, {size}"], ["sha256", file["sha256"]], ["header", built_by]]


def _record_rows(record: "Record") -> _Rows:
    target, engine, table, accuracy = record.target, record.engine, record.calibration, record.accuracy
    hardware = [target.gpu, target.hardware_compatibility, *target.compute_capability]
    rows = {
        "key": record.key,
        "model": record.name,
        "part of": ", ".join(f"{it.name or ''} {it.key[:12]} (part {it.index})".strip() for it in record.part_of),
        "status": record.status + ", pinned" * record.pinned + ", not kept" * bool(engine and not engine.kept),
        "error": record.error and f"{record.error.code}: {record.error.detail}",
        "target": ", ".join(filter(None, [title(target.backend, target.version), target.platform, *hardware])),
        "precision": record.precision,
        "needs": record.min_compute_capability and f"compute capability {record.min_compute_capability} or higher",
        "engine": engine and f"{format_size(engine.size)}, sha256 {engine.sha256}",
        "graph hash": record.graph_hash,
        "created": record.created_at and f"{record.created_at.astimezone():%Y-%m-%d %H:%M:%S}",
        "source": (source := record.source)
        and " ".join(filter(None, [source.name, source.model, "imported" if source.imported else None]))
        + ("" if source.imported else ", kept" if source.kept else ", not kept"),
        "built by": (by := record.built_by) and f"{by.actor or 'a caller with no token'}, with trtcache {by.trtcache}",
        "build time": record.build_seconds and f"{record.build_seconds:.1f} s",
        "calibration": table and f"{table.method}, {table.tensors} tensors, key {table.key[:12]}",
        "accuracy": accuracy
        and accuracy.cosine is not None
        and f"cosine {accuracy.cosine:.4f}, on {accuracy.measured_on}",
        "kept float": accuracy and ", ".join(accuracy.kept_float),
        "missed": record.miss and record.miss.summary,
        "labels": " ".join(f"{name}={value}" for name, value in record.labels.items()),
    }
    rows |= {f"part {it.index}": f"{it.kind}, {it.node_count} nodes {it.key or ''}" for it in record.parts or []}
    return [[name, str(value)] for name, value in rows.items() if value]


def _info_rows(info: dict[str, Any]) -> Iterator[list[str]]:
    for tensor in info["I/O Tensors"]:
        ranges = [it for it in tensor.get("ProfileInfo", []) if it.get("MinShape") != it.get("MaxShape")]
        profiles = "".join(f", {format_shape(it['MinShape'])} to {format_shape(it['MaxShape'])}" for it in ranges)
        yield [
            tensor["IOMode"].lower(),
            f"{tensor['Name']}: {tensor['DataType']} {format_shape(tensor['Dimensions'])}{profiles}",
        ]
    by_type = info["trtcache"]["layers_by_precision"]
    counts = ", ".join(f"{count} {format_layer_type(kind)}" for kind, count in by_type.items())
    yield ["layers", f"{len(info['Layers'])}: {counts}"]


def _layer_row(layer: dict[str, Any]) -> list[str]:
    formats = (it.get("Format/Datatype") or it.get("Datatype", "") for it in layer.get("Outputs", []))
    return [layer.get("LayerType", ""), ", ".join(dict.fromkeys(formats)), layer["Name"]]
