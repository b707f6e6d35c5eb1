"""`trtcache calibrate`, `analyze` and `hash`, which examine a model without building an engine."""

import io
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Exit, Option

from trtcache.cli.flag_groups import with_flag_groups
from trtcache.cli.output import ExitStatus, print_table, print_warnings, progress_display, reported_failures, say
from trtcache.client.files import check_output, write_output
from trtcache.errors import listed
from trtcache_service.cli.connection import CacheLocation
from trtcache_service.cli.flags import common
from trtcache_service.cli.flags.request import CalibrationFlags, LocalSettings, ModelFlags, TargetFlags, submission_from

if TYPE_CHECKING:
    from trtcache.parts import Analysis

_IGNORED_HELP = "Ignored, as the hash is computed locally and is the same for every cache."


@with_flag_groups
def calibrate(
    *,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="PATH", help="Write the table to this file.")
    ] = None,
    format: Annotated[
        Literal["tensorrt", "json", "ort"], Option(case_sensitive=False, help="Format of the file that -o writes.")
    ] = "tensorrt",
    header: Annotated[
        str | None, Option(help="Replace the table's first line, for example with TRT-8601-EntropyCalibration2.")
    ] = None,
    source: ModelFlags,
    calibration: CalibrationFlags,
    as_json: common.AsJson = False,
    location: CacheLocation,
    settings: LocalSettings,
) -> None:
    """Find or make an INT8 calibration table without building an engine, and print its key."""
    with reported_failures(as_json=as_json), submission_from(source, calibration) as submission:
        if output is not None:
            check_output(output, [*submission.paths, *filter(None, [source.options])])
        with location.open(**vars(settings)) as cache, progress_display() as show:
            record = cache.calibrate(submission, progress=show)
            if output:
                write_output(io.BytesIO(cache.table(record, format, header)), output)

    print_warnings(record.warnings)
    say(f"{'Cache hit' if record.cached else 'Made'}: {record.tensors} tensors, {output or location.name}")
    print(record.model_dump_json(indent=2) if as_json else record.key)


@with_flag_groups
def analyze(
    *,
    source: ModelFlags,
    target: TargetFlags,
    exit_code: Annotated[bool, Option("--exit-code", help="Exit with status 3 if any node is unsupported.")] = False,
    as_json: common.AsJson = False,
    location: CacheLocation,
    settings: LocalSettings,
) -> None:
    """List the nodes that TensorRT does not support, and the groups of nodes that it does. Nothing is built."""
    with (
        reported_failures(as_json=as_json),
        submission_from(source, target) as submission,
        location.open(**vars(settings)) as cache,
        progress_display() as show,
    ):
        analysis = cache.analyze(submission, progress=show)
    print_warnings(analysis.warnings)
    if as_json:
        print(analysis.model_dump_json(indent=2))
    elif analysis.supported:
        print(f"TensorRT supports all {analysis.node_count:,} nodes.")
    else:
        _print_unsupported(analysis)
    raise Exit(ExitStatus.DIFFERS if exit_code and not analysis.supported else 0)


def _print_unsupported(analysis: "Analysis") -> None:
    print(f"TensorRT does not support {len(analysis.unsupported):,} of {analysis.node_count:,} nodes.")
    for heading, faults in (("UNSUPPORTED", analysis.unsupported), ("STRANDED", analysis.stranded)):
        if faults:
            print()
            rows = [[it.node + (f" (in {it.within})" if it.within else ""), it.operator, it.reason] for it in faults]
            print_table([heading, "OPERATOR", "REASON"], rows)
    if analysis.groups:
        print()
        rows = [
            [
                str(number),
                f"{it.node_count:,}",
                *(listed(tensor.name for tensor in end) for end in (it.inputs, it.outputs)),
            ]
            for number, it in enumerate(analysis.groups)
        ]
        print_table(["GROUP", "NODES", "INPUTS", "OUTPUTS"], rows)
        print("\n`trtcache build --partition` makes an engine of each group that is large enough.")


def hash_model(
    model: common.ModelArgument,
    as_json: common.AsJson = False,
    server: Annotated[str | None, Option(help=_IGNORED_HELP)] = None,
    cache_dir: Annotated[Path | None, Option(help=_IGNORED_HELP)] = None,
) -> None:
    """Print a model's graph hash. It covers the weights, but not the names or the order of the nodes."""
    from trtcache.graph.digest import digest_model
    from trtcache_service.sources import open_source

    with reported_failures(as_json=as_json):
        source = open_source(model)
        graph_hash = digest_model(source.model, source.model.weights(source.external_data)).graph_hash
    print(json.dumps({"graph_hash": graph_hash}) if as_json else graph_hash)
