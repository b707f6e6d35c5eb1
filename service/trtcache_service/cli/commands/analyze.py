"""`trtcache analyze`."""

from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from trtcache.cli.flag_groups import with_flag_groups
from trtcache.cli.output import ExitStatus, print_table, print_warnings, progress_display, reported_failures
from trtcache.errors import listed
from trtcache_service.cli.connection import CacheLocation
from trtcache_service.cli.flags import common
from trtcache_service.cli.flags.request import LocalSettings, ModelFlags, TargetFlags, submission_from

if TYPE_CHECKING:
    from trtcache.parts import Analysis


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
