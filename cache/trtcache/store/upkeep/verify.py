"""Hashing every stored file again, to find damage that has left a file's size and times unchanged."""

import errno
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trtcache.store.directory import Directory
from trtcache.store.disk.items import is_file_intact
from trtcache.store.disk.layout import keys_in
from trtcache.store.kinds import KINDS, Kind


@dataclass(frozen=True)
class Finding:
    kind: str
    key: str
    fault: str | None  # It is None for an intact item.


def verify_directory(
    directory: Directory, drop_damaged_files: Callable[[str], object], *, dry_run: bool
) -> Iterator[Finding]:
    """Check all items, jobs and labels. Unless `dry_run`, damaged entries are set aside and other items removed."""
    layout = directory.layout

    def check(kind: str, key: str, path: Path, find_fault: Callable[[str], str | None]) -> str | None:
        if _fault(find_fault, key) is None:
            return None
        with directory.locks.changing(key):  # The item may have been in the middle of a change.
            fault = _fault(find_fault, key) if path.exists() else None
            if fault and not dry_run and kind == "engines":
                directory.set_aside(key, fault)
            elif fault and not dry_run:
                layout.scratch.remove(path)
        return fault

    for kind, rules in KINDS.items():
        for key in layout.keys(kind) if rules.manifest or rules.checksum else ():
            fault = check(kind, key, layout.item(kind, key), partial(_item_fault, directory, kind))
            if kind == "engines" and fault is None:
                fault = _check_side_files(directory, key, None if dry_run else drop_damaged_files)
            yield Finding(kind, key, fault)
    for key in keys_in(layout.jobs):
        fault = check(
            "jobs", key, layout.job(key), lambda key: None if directory.jobs.get(key) else "job.json is damaged"
        )
        yield Finding("jobs", key, fault)
    for key in layout.labelled_keys():
        fault = check(
            "labels", key, layout.labels(key), lambda key: None if directory.labels.get(key) else "it is damaged"
        )
        yield Finding("labels", key, fault)


def _item_fault(directory: Directory, kind: Kind, key: str) -> str | None:
    if kind in directory.folders:
        return directory.folders[kind].fault(key, reread=True)
    with suppress(FileNotFoundError):
        if not is_file_intact(kind, directory.layout.item(kind, key)):
            return "it does not match its digest"
    return None


def _check_side_files(directory: Directory, key: str, drop: Callable[[str], object] | None) -> str | None:
    """Check the files of an entry that the engine does not depend on: the manifest's backup, the log and the info."""
    with directory.locks.changing(key):
        if (manifest := directory.entries.manifest(key)) is None:
            return None
        manifest_fault = directory.entries.restore_manifest(key, dry_run=drop is None)
        if (faults := directory.log_and_info_faults(manifest)) and drop:
            drop(key)
    return "; ".join(filter(None, [manifest_fault, *faults.values()])) or None


def _fault(find_fault: Callable[[str], str | None], key: str) -> str | None:
    try:
        return find_fault(key)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return "the disk cannot read it"
