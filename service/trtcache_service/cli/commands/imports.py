"""`trtcache import`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from trtcache.capabilities import title
from trtcache.cli.flag_groups import with_flag_groups
from trtcache.cli.output import print_warnings, progress_display, reported_failures, say
from trtcache.client.files import existing_file
from trtcache.errors import InvalidOptionsError, NotFoundError
from trtcache_service.cli.connection import CacheLocation
from trtcache_service.cli.flags import common

if TYPE_CHECKING:
    from trtcache.imports import ImportedArchive
    from trtcache.record import Record

_PLAN_SUFFIXES = (".engine", ".plan", ".trt")
_FILES_HELP = "TensorRT plans, folders of plans such as ONNX Runtime's engine cache, or OCI archives."


@dataclass(frozen=True)
class TargetFlags:
    """The fields of `ImportTarget`."""

    platform: Annotated[str | None, Option(help="Where the plan was built to load, such as linux-aarch64.")] = None
    compute_capability: Annotated[
        list[str] | None,
        Option(help="Its GPU's compute capability, such as 8.7. TensorRT-RTX may have several, or `default`."),
    ] = None
    gpu: Annotated[str | None, Option(help="Classic TensorRT: its GPU's model, such as Orin.")] = None
    sm_count: Annotated[int | None, Option(help="Classic TensorRT: its GPU's streaming multiprocessors.")] = None
    cuda: Annotated[int | None, Option(help="Classic TensorRT: the major version of CUDA.")] = None
    hardware_compatibility: Annotated[
        str | None, Option(help="Classic TensorRT: same_compute_capability or ampere_plus, if it was built so.")
    ] = None
    version_compatible: Annotated[
        bool, Option("--version-compatible", help="It was built to load in later versions of TensorRT.")
    ] = False
    backend: Annotated[
        str | None, Option("--target-backend", "--backend", help="Refuse a plan of another backend.")
    ] = None
    version: Annotated[
        str | None, Option("--target-version", help="Refuse a plan of another version. Required before TensorRT 10.")
    ] = None


@with_flag_groups
def import_files(
    *,
    files: Annotated[list[Path], Argument(metavar="FILE...", help=_FILES_HELP)],
    target: TargetFlags,
    precision: Annotated[str | None, Option(help="The plan's precision, for its record. Default: unknown.")] = None,
    info: Annotated[Path | None, Option(help="The plan's layers, from trtexec --exportLayerInfo.")] = None,
    calibration_table: Annotated[Path | None, Option(help="The calibration table that it was built with.")] = None,
    label: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="A label. Repeat it for several.")] = None,
    as_json: common.AsJson = False,
    location: CacheLocation,
) -> None:
    """Store engines that were built elsewhere, and print their keys.

    A plan's header gives its backend and version, and you state the rest of its target. An archive from
    `trtcache export --format oci` needs no flags.
    """
    from trtcache.imports import ImportedArchive, ImportTarget, check_plan, is_archive
    from trtcache.request import validate

    results: list[Record | ImportedArchive] = []
    with reported_failures(as_json=as_json):
        paths = [path for file in files for path in _files_in(file)]
        plans = [path for path in paths if not is_archive(path)]
        stated = {name: value for name, value in vars(target).items() if value is not None and value is not False}
        extras: dict[str, Any] = {"precision": precision, "info": info, "calibration_table": calibration_table}
        if not plans and (stated or label or any(extras.values())):
            raise InvalidOptionsError("An archive describes its own engines. Leave out the flags that describe a plan.")
        if len(plans) > 1 and (info or calibration_table):
            raise InvalidOptionsError("--info and --calibration-table belong to one plan. Import each plan by itself.")
        if location.address is not None:
            location.refuse_local_settings({"verify_key": location.verify_key})
        for path in plans:  # One bad file stops the command before anything is stored.
            check_plan(path, path.name, validate(ImportTarget, stated))
        with location.open() as cache, progress_display() as show:
            for path in paths:
                if path in plans:
                    results.append(cache.import_engine(path, stated, labels=_labels(label), progress=show, **extras))
                else:
                    results.append(cache.import_archive(path, progress=show))
                _print(path, results[-1], as_json=as_json)
    if as_json:
        items = [it.model_dump(mode="json") for it in results]
        print(json.dumps(items[0] if paths == files[:1] else {"items": items}, indent=2))


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [existing_file(path, "The file")]
    if plans := sorted(it for it in path.iterdir() if it.suffix.lower() in _PLAN_SUFFIXES and it.is_file()):
        return plans
    raise NotFoundError(
        f"The folder {str(path)!r} has no file that ends in {', '.join(_PLAN_SUFFIXES)}. Name the plans, or an archive."
    )


def _labels(texts: list[str] | None) -> dict[str, str]:
    if odd := next((text for text in texts or [] if "=" not in text), None):
        raise InvalidOptionsError(f"--label {odd!r:.200} has no value. Write it as NAME=VALUE.")
    return {name: value for name, _, value in (text.partition("=") for text in texts or [])}


def _print(path: Path, result: "Record | ImportedArchive", *, as_json: bool) -> None:
    from trtcache.record import Record

    print_warnings(result.warnings)
    for record in [result] if isinstance(result, Record) else result.engines:
        built_by = title(record.target.backend, record.target.version)
        say(f"{'Had already' if record.cached else 'Imported'}: {record.key[:12]}, for {built_by}, from {path}")
        if not as_json:
            print(record.key, flush=True)
    if not isinstance(result, Record) and result.alias:
        say(f"The alias {result.alias.name} is at revision {result.alias.revision}.")
