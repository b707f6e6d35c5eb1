"""`trtcache build`, and `log` and `wait`, which follow a build that is under way."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from trtcache.cli.flag_groups import with_flag_groups
from trtcache.cli.output import print_warnings, printable, progress_display, reported_failures, say
from trtcache.client.files import OnProgress, check_output, is_folder
from trtcache.client.folders import write_parts
from trtcache.errors import InvalidOptionsError, NotFoundError, NotReadyError, TrtcacheError
from trtcache.record import Record
from trtcache_service.cli.alias_flags import AliasFlags, KeyOrAlias
from trtcache_service.cli.connection import CacheLocation, expand_key
from trtcache_service.cli.flags import common
from trtcache_service.cli.flags.request import EngineFlags, LocalSettings, submission_from

if TYPE_CHECKING:
    from trtcache_service.local_cache import Cache

_OUTPUT_HELP = "Write the engine to this file, or a partitioned model's parts to this folder."
_WAIT_HELP = "With --no-wait, print the key as soon as the job is accepted. The build goes on in the background."
_MODEL_DATA = "model.onnx.data"  # A saved model of over 2 GB looks for its weights under this name.
_POLL_SECONDS = 0.5


@with_flag_groups
def build(
    *,
    output: Annotated[str | None, Option("--output", "-o", metavar="PATH", help=_OUTPUT_HELP)] = None,
    wait: Annotated[bool, Option(help=_WAIT_HELP)] = True,
    flags: EngineFlags,
    as_json: common.AsJson = False,
    location: CacheLocation,
    settings: LocalSettings,
) -> None:
    """Find a model's engine in the cache or build it, and print its key."""
    saved_model = flags.entry.save_model
    with reported_failures(as_json=as_json), submission_from(*flags.groups) as submission:
        if not wait and (output is not None or saved_model is not None):
            raise InvalidOptionsError(
                "--no-wait writes no file. Leave -o and --save-model out, and repeat the command with them later."
            )
        inputs = [*submission.paths, *filter(None, [flags.source.options])]
        _check_outputs(output, saved_model, inputs, may_be_folder=submission.request.options.partition)
        with location.open(**vars(settings)) as cache, progress_display() as show:
            try:
                record = cache.build(submission, wait=wait, progress=show)
            except TrtcacheError as error:
                if saved_model and "key" in error.extra:
                    with suppress(TrtcacheError):  # The build's own error matters more.
                        _save_model(cache, cache.record(error.extra["key"]), Path(saved_model), inputs, show)
                raise
            if output is not None:
                record = _write_result(cache, record, output, inputs, show)
            if saved_model:
                _save_model(cache, record, Path(saved_model), inputs, show)
            where = "" if record.is_active else output or cache.locate(record.key)
        if record.is_active and location.address is None:
            _finish_in_background(record.key, location, settings)
    if record.is_active:
        print_warnings(record.warnings)
        say(f"The job is {record.status}. Follow it with `trtcache log {record.key[:12]} --follow`, or with `wait`.")
    else:
        _print_summary(record, where)
    print(record.model_dump_json(indent=2) if as_json else record.key)


def _finish_in_background(key: str, location: CacheLocation, settings: LocalSettings) -> None:
    """The local cache has no server, so a process that outlives this command must run the job."""
    given = vars(location) | vars(settings) | {"cache_dir": location.directory, "token": None}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value is not None]
    program = "from trtcache_service.cli.main import main; main()"
    no_streams: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    # -P keeps a module in the user's folder from being imported in place of an installed one.
    subprocess.Popen([sys.executable, "-P", "-c", program, "wait", key, *flags], start_new_session=True, **no_streams)


def _check_outputs(output: str | None, saved_model: str | None, inputs: list[Path], *, may_be_folder: bool) -> None:
    if output is not None:
        check_output(output, inputs, may_be_folder=may_be_folder)
    if saved_model is not None:
        check_output(saved_model, inputs, "--save-model")
        if output and Path(output).resolve() == Path(saved_model).resolve():
            raise InvalidOptionsError("-o and --save-model name one file. Give each a name of its own.")


def _write_result(cache: "Cache", record: Record, output: str, inputs: list[Path], show: OnProgress) -> Record:
    if record.parts:
        write_parts(cache, record, Path(output), show, inputs)
        return record
    if is_folder(output):  # Partitioning was asked for, but TensorRT supports the whole model.
        Path(output, "parts.json").unlink(missing_ok=True)
        return cache.fetch(record, Path(output, "model.engine"), progress=show)
    return cache.fetch(record, output, progress=show)


def _save_model(cache: "Cache", record: Record, path: Path, inputs: list[Path], show: OnProgress) -> None:
    if "model" not in record.links:
        where = "each part has its own" if record.parts else "the build ended before TensorRT was given one"
        print_warnings([f"No model was saved: {where}."])
        return
    if "model_data" in record.links:
        check_output(path.with_name(_MODEL_DATA), inputs, "The saved model's data")
        cache.fetch_model(record.key, path.with_name(_MODEL_DATA), data=True, progress=show)
    cache.fetch_model(record.key, path, progress=show)


def _print_summary(record: Record, where: Path | str) -> None:
    print_warnings(record.warnings)
    if record.miss and not record.cached:
        say(f"Cache miss. {record.miss.summary}")
    if (accuracy := record.accuracy) and accuracy.cosine is not None:
        agreement = "" if accuracy.top1_agreement is None else f", top-1 agreement {accuracy.top1_agreement:.0%}"
        say(
            f"Simulated on the CPU with {accuracy.data}: cosine {accuracy.cosine:.4f}{agreement}; "
            f"{accuracy.layers_lowered} of {accuracy.layers} layers converted"
        )
    if accuracy and accuracy.gpu:
        say(accuracy.gpu.summary())
    how = "Cache hit" if record.cached else f"Built in {record.build_seconds or 0:.1f} s"
    kinds = [part.kind for part in record.parts or []]
    what = f"{record.engine.size:,} bytes" if record.engine else f"{len(kinds)} parts, {kinds.count('onnx')} as ONNX"
    if total := sum(part.weight_bytes or 0 for part in record.parts or []):
        in_engines = sum(part.weight_bytes or 0 for part in record.parts or [] if part.kind == "engine")
        what += f", {in_engines / total:.1%} of the weights in engines"
    say(f"{how}: {what}, {where}")


@with_flag_groups
def log(
    *,
    engine: KeyOrAlias,
    follow: Annotated[
        bool, Option("--follow", "-f", help="Print new lines until the build ends. Exit with status 1 if it fails.")
    ] = False,
    alias: AliasFlags,
    as_json: common.AsJson = False,
    location: CacheLocation,
) -> None:
    """Print the log of a build, also while it runs and after it has failed."""
    with reported_failures(as_json=as_json), location.open(must_exist=True) as cache:
        key = alias.key_of(cache, engine)
        pieces = _followed(cache, key) if follow else [cache.log(key)]
        if as_json:
            print(json.dumps({"key": key, "log": "".join(pieces)}))
            return
        for text in filter(None, pieces):
            lines = text.removesuffix("\n").split("\n")
            print("\n".join(printable(line.expandtabs()) for line in lines), flush=True)


@with_flag_groups
def wait(*, key: common.Key, as_json: common.AsJson = False, location: CacheLocation, settings: LocalSettings) -> None:
    """Wait until a build has ended, and print its key or its error."""
    with (
        reported_failures(as_json=as_json),
        location.open(must_exist=True, **vars(settings)) as cache,
        progress_display() as show,
    ):
        record = cache.wait(expand_key(cache, key), progress=show)
    print_warnings(record.warnings)
    print(record.model_dump_json(indent=2) if as_json else record.key)


def _followed(cache: "Cache", key: str) -> Iterator[str]:
    """Yield the new lines of a log until its build ends, and then raise the build's error, if any."""
    shown = ""
    while True:
        record, text = cache.record(key), shown  # The record is read first, so that no last lines are missed.
        with suppress(NotReadyError, NotFoundError):  # A job that has not started has no log.
            text = cache.log(key)
        if record.is_active:
            text = text[: text.rfind("\n") + 1]
        # A job that runs again starts a new log, which is then printed from its beginning.
        yield text.removeprefix(shown)
        shown = text
        if not record.is_active:
            record.raise_if_failed()
            return
        time.sleep(_POLL_SECONDS)
