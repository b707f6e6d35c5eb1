"""`trtcache hash`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from trtcache.cli.output import AsJson, reported_failures
from trtcache_service.cli.flags.common import ModelArgument

_IGNORED_HELP = "Ignored, as the hash is computed locally and is the same for every cache."


def hash_model(
    model: ModelArgument,
    as_json: AsJson = False,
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
