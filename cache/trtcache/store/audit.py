"""Reading every stored byte again, to find damage that leaves a file's size and times as they were."""

import errno
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trtcache.store import durable
from trtcache.store.layout import Kind, is_key, keys_in
from trtcache.store.store import Store
from trtcache.support.checksums import FileDigest


@dataclass(frozen=True)
class Finding:
    kind: str
    key: str
    fault: str | None  # None for an item that is whole


def audit(store: Store, *, dry_run: bool = False) -> Iterator[Finding]:
    """Damaged entries are set aside and other damaged items removed, unless `dry_run`."""
    layout = store.layout

    def check(kind: str, key: str, path: Path, find_fault: Callable[[str], str | None]) -> Finding:
        if (fault := _fault(find_fault, key)) is not None:
            with store.locks.changing(key):  # it may have been in the middle of a change
                fault = _fault(find_fault, key) if path.exists() else None
                if fault and not dry_run and kind == "engines":
                    store.set_aside(key, fault)
                elif fault and not dry_run:
                    durable.remove(layout, path)
        return Finding(kind, key, fault)

    yield from (Finding(*checked) for checked in store.check_bucket(dry_run))
    checks: dict[Kind, Callable[[str], str | None]] = {
        "calibration": lambda key: None if store.tables.get(key) else "the table or its manifest is damaged",
        "engines": lambda key: store.entry_fault(key, reread=True),
        "statistics": lambda key: None if store.statistics.get(key) else "it does not match its digest",
        "models": lambda key: None if store.models.is_whole(key, reread=True) else "it does not match its manifest",
        "blobs": lambda key: _blob_fault(layout.blob(key)),
    }
    for kind, find_fault in checks.items():
        for key in layout.keys(kind):
            finding = check(kind, key, layout.item(kind, key), find_fault)
            if kind == "engines" and finding.fault is None:
                finding = Finding(kind, key, _check_side_files(store, key, dry_run))
            yield finding
    for key in keys_in(layout.jobs):
        yield check("jobs", key, layout.job(key), lambda key: None if store.jobs.get(key) else "job.json is damaged")
    for path in sorted(layout.root.glob("labels/*/*.json")):
        if is_key(path.stem):
            yield check("labels", path.stem, path, lambda key: None if store.labels.get(key) else "it is damaged")
    for name in store.aliases.names():
        yield Finding("aliases", name, store.aliases.check(name, dry_run=dry_run))
    if not dry_run:
        store.index.check(thoroughly=True)
        store.inventory.reconcile(everything=True)


def _check_side_files(store: Store, key: str, dry_run: bool) -> str | None:
    with store.locks.changing(key):
        if (manifest := store.entries.manifest(key)) is None:
            return None
        faults = [store.entries.check_manifest_files(manifest, dry_run=dry_run)]
        faults += store.entries.side_faults(manifest).values()
        if faults[1:] and not dry_run:
            store.drop_damaged_files(key)
    return "; ".join(filter(None, faults)) or None


def _fault(find_fault: Callable[[str], str | None], key: str) -> str | None:
    try:
        return find_fault(key)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return "the disk cannot read it"


def _blob_fault(path: Path) -> str | None:
    with suppress(FileNotFoundError):
        if FileDigest.of_file(path).sha256 != path.name:
            return "it does not match its digest"
    return None
