"""`trtcache calibrate`."""

import io
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from trtcache.cli.flag_groups import with_flag_groups
from trtcache.cli.output import print_warnings, progress_display, reported_failures, say
from trtcache.client.files import check_output, write_output
from trtcache_service.cli.connection import CacheLocation
from trtcache_service.cli.flags import common
from trtcache_service.cli.flags.request import CalibrationFlags, LocalSettings, ModelFlags, submission_from


@with_flag_groups
def calibrate(
    *,
    output: Annotated[Path | None, Option("--output", "-o", help="Write the table to this file.")] = None,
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
        if output:
            check_output(output, [*submission.paths, *filter(None, [source.options])])
        with location.open(**vars(settings)) as cache, progress_display() as show:
            record = cache.calibrate(submission, progress=show)
            if output:
                write_output(io.BytesIO(cache.table(record, format, header)), output)

    print_warnings(record.warnings)
    say(f"{'Cache hit' if record.cached else 'Made'}: {record.tensors} tensors, {output or location.name}")
    print(record.model_dump_json(indent=2) if as_json else record.key)
