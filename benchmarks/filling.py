"""Filling a cache directory with many entries and aliases, by copying one real entry under other keys."""

import hashlib
import json
import time
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import servers
from models import write_products

from trtcache.aliases import AliasedEngine
from trtcache.keys.resolve import resolve_build
from trtcache.request import BuildRequest
from trtcache.store.disk.aliases import ALIAS_FILES, StoredRevision
from trtcache.store.disk.layout import Layout
from trtcache.store.names import MANIFEST
from trtcache.store.store import Store
from trtcache.target import AvailableTarget


@dataclass(frozen=True)
class Filled:
    keys: list
    requests: list  # Each is the JSON body of the hit for the key in the same place.
    record: dict  # This is the record of the real entry.


def digest(path):
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def fill(cache, total):
    """Each copy belongs to a model with a digest and a graph hash of its own, as if that had been uploaded."""
    model = write_products(cache.with_name(f"{cache.name}-model"), layers=1, width=32)
    weights = model.with_name("weights.bin")
    with servers.trtcache(cache) as server:
        record = server.post(model, {}, weights)
        targets = [AvailableTarget(**it) for it in json.loads(server.get("/targets"))["items"]]
    real = BuildRequest(model=digest(model), external_data={weights.name: digest(weights)})
    layout, key, keys, requests = Layout(cache), record["key"], [], []
    with closing(Store(cache)) as store:
        store.open()
        manifest, (summary, selection) = store.entries.manifest(key), store.summaries.get(real)
        contents = {name: (layout.entry(key) / name).read_bytes() for name in manifest.files}
        for number in range(total):
            name = hashlib.sha256(str(number).encode()).hexdigest()
            request, other = real.model_copy(update={"model": f"sha256:{name}"}), replace(summary, graph_hash=name)
            store.summaries.put(request, other, selection)
            spec = resolve_build(request, other, targets)
            (folder := layout.entry(spec.key)).mkdir(parents=True)
            for file, content in contents.items():
                (folder / file.replace(key, spec.key)).write_bytes(content)
            files = {file.replace(key, spec.key): it for file, it in manifest.files.items()}
            (folder / MANIFEST).write_bytes(manifest.model_copy(update={"spec": spec, "files": files}).dump())
            keys.append(spec.key)
            requests.append(request.model_dump_json(exclude_defaults=True))
        time.sleep(2)  # The index reads a younger folder again at every turn.
        store.update_index()
    return Filled(keys, requests, record)


def revision_files(name, number, key, record):
    """The files of an alias's revision, by their paths below the root of a directory or a bucket."""
    engine = AliasedEngine(key=key, target=record["target"], min_compute_capability=None)
    data = StoredRevision(name=name, revision=number, engines=[engine], updated_at=datetime.now(UTC)).dump()
    return {f"aliases/{name}/{number}/{file}": data for file in ALIAS_FILES}


def write_aliases(cache, record, keys_by_name):
    """Give each alias one revision for each of its keys."""
    for name, keys in keys_by_name.items():
        for number, key in enumerate(keys, start=1):
            for path, data in revision_files(name, number, key, record).items():
                (file := Layout(cache).root / path).parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(data)
