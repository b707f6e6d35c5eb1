"""`trtcache hash`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from trtcache_service.cli.common import AsJson, ModelArgument, reported_failures

_SAME_EVERYWHERE = "Has no effect: the hash is computed here, and is the same in every cache."


def hash_model(
    model: ModelArgument,
    as_json: AsJson = False,
    server: Annotated[str | None, Option(help=_SAME_EVERYWHERE)] = None,
    cache_dir: Annotated[Path | None, Option(help=_SAME_EVERYWHERE)] = None,
) -> None:
    """Print a model's graph hash. Weights count; names of nodes and the order in the file do not."""
    from trtcache.graph.digest import digest_model
    from trtcache_service.cli.sources import open_source

    with reported_failures(as_json=as_json):
        source = open_source(model)
        graph_hash = digest_model(source.model, source.model.weights(source.external_data)).graph_hash
    print(json.dumps({"graph_hash": graph_hash}) if as_json else graph_hash)
