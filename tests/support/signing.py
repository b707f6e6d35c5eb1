"""Keys, plans and archives for the tests of signatures and imports, and ways to tamper with a test's own cache."""

import atexit
import functools
import gzip
import hashlib
import io
import json
import os
import secrets
import shutil
import struct
import tarfile
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trtcache.imports import PlanDescription
from trtcache.store.disk.aliases import StoredRevision
from trtcache.store.manifests import EngineManifest
from trtcache.support.checksums import FileDigest
from trtcache_service.engines.imports.plans import PlanFiles
from trtcache_service.engines.signing.key import create_signing_key

RTX_TARGET = {"platform": "linux-x86_64", "compute_capability": "8.9"}


@dataclass(frozen=True)
class KeyPair:
    private: Path
    public: Path


def key_pair(name="main"):
    return _key_pair(name)


@functools.cache
def _key_pair(name):
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
    return KeyPair(private := Path(folder, f"{name}-private.pem"), create_signing_key(private)[0])


def trusting(path, *names):
    path.write_text("".join(f"# {name}\n{key_pair(name).public.read_text()}" for name in names))
    return path


def plan(magic=b"vtrt", version=(1, 7, 1, 116), size=2000):
    """A plan's header, and noise that no TensorRT would load."""
    return (header := struct.pack("<4s12xQ4B", magic, size, *version)) + secrets.token_bytes(size - len(header))


def entry_folder(cache, key):
    return cache / "v1" / "engines" / key[:2] / key


def read_manifest(cache, key):
    return EngineManifest.load((entry_folder(cache, key) / "manifest.json").read_bytes())


def change_manifest(cache, key, **changes):
    """The new manifest has the right checksum."""
    data = read_manifest(cache, key).model_copy(update=changes).dump()
    for path in entry_folder(cache, key).glob("manifest.json*"):
        _replace(path, data)


def swap_engine(cache, key, **changes):
    """Replace an engine together with its checksum."""
    (path,), data = entry_folder(cache, key).glob("*.engine"), plan()
    _replace(path, data)
    files = read_manifest(cache, key).files | {path.name: FileDigest.of_bytes(data)}
    change_manifest(cache, key, engine=FileDigest.of_bytes(data), files=files, **changes)


def change_revision(folder, **changes):
    data = StoredRevision.load((folder / "alias.json").read_bytes()).model_copy(update=changes).dump()
    for path in folder.glob("alias.json*"):
        _replace(path, data)


def _replace(path, data):
    (new := path.with_name("new")).write_bytes(data)
    new.replace(path)


def tar_of(files):
    """A value is a file's bytes, or a TarInfo for a member of another kind."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            if isinstance(content, tarfile.TarInfo):
                tar.addfile(content)
            else:
                (member := tarfile.TarInfo(name)).size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def files_in(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return {it.name: tar.extractfile(it).read() for it in tar if it.isfile()}


def repacked(archive, *, layer=lambda files: None, labels=lambda labels: None, compress=False):
    """An archive in which the functions have changed each layer and the labels. All its OCI digests are right."""
    old, new = files_in(archive), {}

    def read(descriptor):
        return old[f"blobs/sha256/{descriptor['digest'][7:]}"]

    def write(descriptor, data):
        new[f"blobs/sha256/{hashlib.sha256(data).hexdigest()}"] = data
        descriptor.update(digest=f"sha256:{hashlib.sha256(data).hexdigest()}", size=len(data))

    index = json.loads(old["index.json"])
    image = json.loads(read(index["manifests"][0]))
    for descriptor in image["layers"]:
        layer(files := files_in(read(descriptor)))
        write(descriptor, gzip.compress(tar_of(files)) if compress else tar_of(files))
    config = json.loads(read(image["config"]))
    labels(config["config"]["Labels"])
    write(image["config"], json.dumps(config).encode())
    write(index["manifests"][0], json.dumps(image).encode())
    return tar_of(new | {"oci-layout": old["oci-layout"], "index.json": json.dumps(index).encode()})


def archive_of(desk, alias):
    with desk.service.archives.of_alias(alias) as archive:
        return b"".join(archive.chunks())


@contextmanager
def _as_file(data):
    """The file is in memory, so that the tests which break every write of the store do not break this one."""
    descriptor = os.memfd_create("import")
    try:
        os.pwrite(descriptor, data, 0)
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def import_archive(desk, data):
    with _as_file(data) as path:
        return desk.service.archive_importer.add(path)


def import_plan(desk, data, **description):
    with _as_file(data) as path:
        described = PlanDescription.model_validate({"target": RTX_TARGET, **description})
        return desk.service.plan_importer.add(PlanFiles(path, "model.engine"), described)
