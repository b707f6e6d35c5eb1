"""`trtcache key`, `why` and `diff`. None of them builds."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from trtcache.cli.flag_groups import with_flag_groups
from trtcache.cli.output import (
    ExitStatus,
    print_table,
    print_warnings,
    printable,
    progress_display,
    reported_failures,
    say,
)
from trtcache.support.text import format_layer_type, format_size
from trtcache_service.cli.alias_flags import AliasFlags, KeyOrAlias
from trtcache_service.cli.connection import CacheLocation
from trtcache_service.cli.flags import common
from trtcache_service.cli.flags.options import parse_recipe
from trtcache_service.cli.flags.request import EngineFlags, LocalSettings, submission_from
from trtcache_service.sources import data_file

if TYPE_CHECKING:
    from trtcache.explain import Difference
    from trtcache.record import Record

_ExitCode = Annotated[bool, Option("--exit-code", help="Exit with status 3 on a cache miss, or if the engines differ.")]
_MAX_VALUE_LENGTH = 60
_MAX_LAYERS = 40


@with_flag_groups
def key(
    *, flags: EngineFlags, as_json: common.AsJson = False, location: CacheLocation, settings: LocalSettings
) -> None:
    """Print the key that `build` would give with the same flags."""
    record = _dry_run(flags, location, settings, as_json=as_json)
    print(record.model_dump_json(indent=2) if as_json else record.key)


@with_flag_groups
def why(
    *,
    flags: EngineFlags,
    exit_code: _ExitCode = False,
    as_json: common.AsJson = False,
    location: CacheLocation,
    settings: LocalSettings,
) -> None:
    """Say whether `build` with the same flags would be a cache hit.

    On a miss, show how the request differs from the most similar cached engine.
    """
    record = _dry_run(flags, location, settings, as_json=as_json)
    if as_json:
        print(record.model_dump_json(indent=2))
    elif record.status == "ready":
        print(f"Hit: {record.key}")
    else:
        print(f"Miss{', and being built' * record.is_active}: {record.key}")
        if miss := record.miss:
            print(printable(miss.summary))
            _print_differences(miss.differences, f"NEAREST, {miss.nearest or '':.12}", "THIS REQUEST")
    raise Exit(ExitStatus.DIFFERS if exit_code and record.status != "ready" else 0)


@with_flag_groups
def diff(
    *,
    key: KeyOrAlias,
    other: KeyOrAlias,
    alias: AliasFlags,
    validation_data: Annotated[
        Path | None, Option(help="Compare the outputs of the engines' graphs on these samples instead.")
    ] = None,
    preprocess: common.Recipe = None,
    exit_code: _ExitCode = False,
    as_json: common.AsJson = False,
    location: CacheLocation,
) -> None:
    """Compare two engines: their requests, their sizes and the precisions of their layers."""
    if validation_data:
        _diff_outputs((key, other), alias, validation_data, preprocess, location, as_json=as_json, exit_code=exit_code)
        return
    with reported_failures(as_json=as_json), location.open(must_exist=True) as cache:
        found = cache.diff(alias.key_of(cache, key), alias.key_of(cache, other))
    if as_json:
        print(found.model_dump_json(indent=2))
    else:
        names, counts = [it[:12] for it in found.keys], found.layers_by_precision
        rows = [[it.what, _abbreviated(it.was), _abbreviated(it.now)] for it in found.differences]
        rows += [["size", *map(format_size, found.sizes)], ["layers", *map(str, found.layer_counts)]]
        rows += [
            [f"  {format_layer_type(kind)}", *(str(it.get(kind, 0)) for it in counts)] for kind in counts[0] | counts[1]
        ]
        print_table(["", *names], rows)
        if layers := found.layers:
            print()
            print_table(["LAYER", *names], [[it.name, it.was or "-", it.now or "-"] for it in layers[:_MAX_LAYERS]])
        if len(layers) > _MAX_LAYERS:
            print(f"and {len(layers) - _MAX_LAYERS:,} more; --json has them all")
    raise Exit(ExitStatus.DIFFERS if exit_code and found.keys[0] != found.keys[1] else 0)


def _diff_outputs(
    names: tuple[str, str],
    alias: AliasFlags,
    data: Path,
    recipe: str | None,
    location: CacheLocation,
    *,
    as_json: bool,
    exit_code: bool,
) -> None:
    with (
        reported_failures(as_json=as_json),
        location.open(must_exist=True) as cache,
        data_file(data) as file,
        progress_display() as show,
    ):
        keys = alias.key_of(cache, names[0]), alias.key_of(cache, names[1])
        found = cache.compare(*keys, file, preprocess=parse_recipe(recipe), progress=show)
    print_warnings(found.warnings)
    if as_json:
        print(found.model_dump_json(indent=2))
    else:
        figures = [(it.name, (it.cosine, it.top1_agreement, it.max_error)) for it in found.outputs]
        rows = [[name, *("-" if it is None else f"{it:.6g}" for it in own)] for name, own in figures]
        print_table(["OUTPUT", "COSINE", "TOP-1 AGREEMENT", "LARGEST ERROR"], rows)
        say(f"Simulated on the CPU. {found.summary()}")
    raise Exit(ExitStatus.DIFFERS if exit_code and any(it.max_error != 0 for it in found.outputs) else 0)


def _dry_run(flags: EngineFlags, location: CacheLocation, settings: LocalSettings, *, as_json: bool) -> "Record":
    with (
        reported_failures(as_json=as_json),
        submission_from(*flags.groups) as submission,
        location.open(**vars(settings)) as cache,
        progress_display() as show,
    ):
        record = cache.why(submission, progress=show)
    print_warnings(record.warnings)
    return record


def _print_differences(differences: list["Difference"], was: str, now: str) -> None:
    if differences:
        print()
        print_table(["WHAT", was, now], [[it.what, _abbreviated(it.was), _abbreviated(it.now)] for it in differences])


def _abbreviated(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    is_digest = isinstance(value, str) and len(text.removeprefix("sha256:")) == 64
    return (
        text[:-52] if is_digest else text if len(text) <= _MAX_VALUE_LENGTH else f"{text[: _MAX_VALUE_LENGTH - 3]}..."
    )
