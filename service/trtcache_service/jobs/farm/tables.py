"""A build's calibration as a job of its own, so that every target that needs the table waits for one run."""

from trtcache.keys.specs import BuildSpec
from trtcache.options import BuilderOptions


def table_spec(spec: BuildSpec) -> BuildSpec | None:
    """The spec of a build's calibration job. None if the build runs no data, or if its parts have their own tables."""
    table = spec.calibration
    if spec.target is None or spec.min_part_nodes or table is None or not (table.statistics or table.native):
        return None
    unused: dict[str, object] = {
        "target": None,
        "lowering": None,
        "check": None,
        "builder": BuilderOptions(),
        "warnings": [],
    }
    return spec.model_copy(update={"key": table.key, "key_parts": table.key_parts, **unused})
