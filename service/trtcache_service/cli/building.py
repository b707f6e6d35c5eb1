"""The long way of `trtcache build`: asking the cache, waiting, and writing what comes back."""

import io
import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

from trtcache.client.files import OnProgress
from trtcache.errors import InvalidOptionsError, TrtcacheError
from trtcache.record import Record
from trtcache_service.cli import common
from trtcache_service.cli.connection import CacheLocation, Connection
from trtcache_service.cli.flags.request import EngineFlags, LocalSettings, submission_from
from trtcache_service.cli.output import check_output, write_output
from trtcache_service.cli.progress import progress_display
from trtcache_service.cli.report import BuildReport

if TYPE_CHECKING:
    from trtcache_service.cli.local_cache import LocalCache

_MODEL_DATA = "model.onnx.data"  # the location that a saved model of over 2 GB names


def find_or_build(
    flags: EngineFlags, output: Path | None, location: CacheLocation, settings: LocalSettings
) -> BuildReport:
    saved_model = flags.entry.save_model
    with submission_from(*flags.groups) as submission:
        inputs = [*submission.paths, *filter(None, [flags.source.options])]
        if output:
            check_output(output, inputs, may_be_folder=submission.request.options.partition)
        if saved_model:
            check_output(saved_model, inputs, "--save-model")
            if output and output.resolve() == saved_model.resolve():
                raise InvalidOptionsError("-o and --save-model name one file. Give each a name of its own.")

        with location.open(**vars(settings)) as cache, progress_display() as show:
            try:
                record = cache.build(submission, progress=show)
            except TrtcacheError as error:
                if saved_model and "key" in error.extra:
                    with suppress(TrtcacheError):  # the build's error is the one to report
                        _save_model(cache, cache.record(error.extra["key"]), saved_model, inputs, show)
                raise
            if output and record.parts:
                _write_parts(cache, record, output, inputs, show)
            elif output and output.is_dir():  # it was to be partitioned, but is wholly supported
                (output / "parts.json").unlink(missing_ok=True)
                record = cache.fetch(record, output / "model.engine", progress=show)
            elif output:
                record = cache.fetch(record, output, progress=show)
            if saved_model:
                _save_model(cache, record, saved_model, inputs, show)
            if location.address:
                return _report(record, f"{location.name}/engines/{record.key}")
            service = cast("LocalCache", cache).service
            if output is None:  # then the folder is the result
                service.store.fetch_entry(record.key)
            folder = str(service.store.layout.entry(record.key))
            return _report(record, folder)


def _report(record: Record, location: str) -> BuildReport:
    notes = [f"warning: {warning}" for warning in record.warnings]
    if record.miss and not record.cached:
        notes.append(f"Cache miss. {record.miss.summary}")
    if (accuracy := record.accuracy) and accuracy.cosine is not None:
        agreement = "" if accuracy.top1_agreement is None else f", top-1 agreement {accuracy.top1_agreement:.0%}"
        notes.append(
            f"Simulated on the CPU with {accuracy.data}: cosine {accuracy.cosine:.4f}{agreement}; "
            f"{accuracy.layers_lowered} of {accuracy.layers} layers lowered"
        )
    if accuracy and accuracy.gpu:
        notes.append(accuracy.gpu.summary())
    how = "Cache hit" if record.cached else f"Built in {record.build_seconds or 0:.1f} s"
    kinds = [part.kind for part in record.parts or []]
    what = f"{record.engine.size:,} bytes" if record.engine else f"{len(kinds)} parts, {kinds.count('onnx')} as ONNX"
    return BuildReport(record.key, record.model_dump_json(indent=2), notes, f"{how}: {what}", location)


def _save_model(cache: Connection, record: Record, path: Path, inputs: list[Path], show: OnProgress) -> None:
    if "model" not in record.links:
        where = "each part has its own" if record.parts else "the build ended before TensorRT was given one"
        common.print_warnings([f"No model was saved: {where}."])
        return
    if "model_data" in record.links:
        check_output(path.with_name(_MODEL_DATA), inputs, "The saved model's data")
        cache.fetch_model(record.key, path.with_name(_MODEL_DATA), data=True, progress=show)
    cache.fetch_model(record.key, path, progress=show)


def _write_parts(cache: Connection, record: Record, folder: Path, inputs: list[Path], show: OnProgress) -> None:
    """parts.json goes first and comes last, so that it never lists parts of two models."""
    if folder.exists() and not folder.is_dir():
        raise InvalidOptionsError(f"The model is built in parts, and -o {str(folder)!r} is a file. Give a folder.")
    (folder / "parts.json").unlink(missing_ok=True)
    listing = []
    for part in record.parts or []:
        name = f"part-{part.index}.{part.kind}"
        if part.key is None and "model_data" in part.links:  # every such part calls its data the same
            name = f"part-{part.index}/model.onnx"
            data = (folder / name).with_name(_MODEL_DATA)
            cache.fetch_model(record.key, data, part=part.index, data=True, progress=show)
        check_output(folder / name, inputs)
        if part.key is None:
            cache.fetch_model(record.key, folder / name, part=part.index, progress=show)
        else:
            cache.fetch(part.key, folder / name, progress=show)
        listing.append({"file": name} | part.model_dump(mode="json", exclude={"links"}))
    write_output(
        io.BytesIO(json.dumps({"key": record.key, "parts": listing}, indent=2).encode()), folder / "parts.json"
    )
