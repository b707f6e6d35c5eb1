"""A node that trusts a key, against a real server whose own files the tests change."""

import itertools
import json
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from tests.service.lifecycle.test_releasing import in_parts
from tests.support import models, signing
from tests.support.server import Server, eventually, problem, run
from tests.support.signing import RTX_TARGET, key_pair, trusting
from trtcache import Client
from trtcache.client.folders import write_resolved
from trtcache.client.transport import ServiceDownError, Transport
from trtcache.errors import ForbiddenError, NotFoundError, SignatureInvalidError, UnavailableError
from trtcache.signatures.statements import EngineClaims, PartClaims
from trtcache.support.checksums import FileDigest
from trtcache_service.local_cache import LocalCache
from trtcache_service.settings import Settings
from trtcache_service.sync.lock import LockedEngine, lock_text
from trtcache_service.tokens import create_token


@pytest.fixture(scope="module")
def signer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signer")
    token = create_token(folder / "tokens", "admin", "admin")
    with Server(folder, f"--signing-key={key_pair().private}", f"--tokens-file={folder / 'tokens'}") as running:
        running.client.headers["Authorization"] = f"Bearer {token}"
        running.url, running.token = str(running.client.base_url), token
        yield running


class Site:
    """A new alias with one signed engine, and a node."""

    def __init__(self, server, folder):
        self.server, self.folder, self.cache = server, folder, server.cache
        self.name, self.output = f"m{secrets.token_hex(4)}", folder / "out.engine"
        self.admin = Client(server.url, server.token, cache_dir=folder / "admin")
        self.key = self.new_engine()
        self.admin.set_alias(self.name, [self.key])

    def new_engine(self, **target):
        (path := self.folder / "plan").write_bytes(signing.plan())
        self.admin.sign(key := self.admin.import_engine(path, RTX_TARGET | target).key)
        return key

    def revision(self, number, name=None):
        return self.cache / "v1" / "aliases" / (name or self.name) / str(number)

    def node(self, **settings):
        settings = {"verify_key": key_pair().public, "retry_for": 0, "token": self.server.token} | settings
        return Client(self.server.url, cache_dir=self.folder / "node", **settings)

    def pull(self, name=None, **settings):
        self.output.unlink(missing_ok=True)
        with self.node(**settings) as node:
            return node.fetch(name or node.resolve(self.name), self.output)

    def assert_refused(self, said, name=None, **settings):
        with pytest.raises(SignatureInvalidError, match=said):
            self.pull(name, **settings)
        assert not self.output.exists()

    def command(self, *arguments):
        where = {"TRTCACHE_SERVER": self.server.url, "TRTCACHE_CACHE_DIR": str(self.folder / "node")}
        return run(
            *arguments, "--verify-key", key_pair().public, cwd=self.folder, TRTCACHE_TOKEN=self.server.token, **where
        )


@pytest.fixture
def site(signer, tmp_path):
    with (made := Site(signer, tmp_path)).admin:
        yield made


def go_offline(monkeypatch):
    def down(*_, **__):
        raise ServiceDownError("The service is down.")

    monkeypatch.setattr(Transport, "stream", down)


def test_a_swapped_engine_is_refused(site):
    assert site.pull().key == site.key
    signing.swap_engine(site.cache, site.key)
    site.assert_refused("was signed for the SHA-256")
    site.assert_refused("was signed", site.key)
    assert site.pull(verify_key=None).key == site.key


def test_another_engines_valid_signature_is_refused(site):
    other = signing.read_manifest(site.cache, site.new_engine())
    ours, theirs = (next(signing.entry_folder(site.cache, key).glob("*.engine")) for key in (site.key, other.key))
    shutil.copyfile(theirs, ours)
    files = signing.read_manifest(site.cache, site.key).files | {ours.name: other.engine}
    signing.change_manifest(site.cache, site.key, engine=other.engine, files=files, attestation=other.attestation)
    site.assert_refused("is about another one", site.key)


def test_a_changed_target_or_option_is_refused(site):
    spec = signing.read_manifest(site.cache, site.key).spec
    host_code = spec.key_parts | {"options": {"embed_plugins": True}}
    for name, value in (("target", spec.target.model_copy(update={"version": "9.9"})), ("key_parts", host_code)):
        signing.change_manifest(site.cache, site.key, spec=spec.model_copy(update={name: value}))
        site.assert_refused(f"differs in `{name}`", site.key)


def test_a_moved_alias_is_refused(site):
    other = site.admin.set_alias(f"{site.name}-other", [site.new_engine()])
    signing.change_revision(site.revision(1), engines=other.engines)
    site.assert_refused("was not signed for the engine")
    shutil.copy(site.revision(1, other.name) / "attestation.json", site.revision(1))
    site.assert_refused("is about revision 1 of")
    (site.revision(1) / "attestation.json").write_text(json.dumps(site.admin.attestation(other.keys[0])))
    site.assert_refused("another kind of thing")


def test_a_missing_or_foreign_signature_is_refused(site):
    site.assert_refused("trusted keys are", verify_key=key_pair("old").public)
    assert site.pull(verify_key=trusting(site.folder / "both", "old", "main")).key == site.key
    signing.change_manifest(site.cache, site.key, attestation=None)
    site.assert_refused("no signature for the engine")
    (site.revision(1) / "attestation.json").unlink()
    site.assert_refused("no signature for the alias")
    site.admin.sign(site.name)
    assert site.pull().key == site.key


def test_members_cannot_be_exchanged_or_dropped(site):
    members = site.admin.set_alias(site.name, {"decoder": [site.key], "encoder": [site.new_engine()]}).members
    with site.node() as node:
        assert node.resolve(site.name, member="decoder").key == site.key
        for changed in (
            {"decoder": members["encoder"], "encoder": members["decoder"]},
            {"decoder": members["decoder"]},
        ):
            signing.change_revision(site.revision(2), members=changed)
            with pytest.raises(SignatureInvalidError):
                node.resolve(site.name, member="decoder")


def test_a_replay_is_refused_even_after_a_404_and_with_no_copies(site):
    site.admin.set_alias(site.name, [site.new_engine()])
    site.pull(max_copies=0)
    site.admin.delete_alias(site.name)
    with pytest.raises(NotFoundError):
        site.pull(max_copies=0)
    for number in (3, 2):
        shutil.rmtree(site.revision(number))
    site.assert_refused("has verified revision 2", max_copies=0)
    refused = site.command("pull", site.name, "--no-detect", "-o", site.output)
    assert (refused.returncode, "signature_invalid" in refused.stderr, site.output.exists()) == (1, True, False)
    assert site.command("pull", site.name, "--no-detect", "--reset-revision").stdout.strip() == site.key


def test_an_engine_that_is_built_again_is_refused_until_the_alias_is_set_again(site):
    key = site.server.build(model := models.dense())["key"]
    site.admin.set_alias(site.name, [key])
    assert site.pull().key == key
    signing.swap_engine(site.cache, key, attestation=None)
    site.admin.sign(key)  # Two builds of so small a model could give the same bytes.
    assert site.server.post(model).json()["cached"]
    site.assert_refused("set the alias again")
    assert site.admin.set_alias(site.name, [key]).revision == 3
    assert site.pull().key == key


def test_the_offline_copy_is_verified_too(site, monkeypatch):
    site.pull()
    shutil.copytree(copies := site.folder / "node" / "copies", first := site.folder / "first")
    site.admin.set_alias(site.name, [second := site.new_engine()])
    site.pull()
    site.pull(unverified := site.new_engine(), verify_key=None)
    go_offline(monkeypatch)
    assert (site.pull().key, site.pull(second).key) == (second, second)
    site.assert_refused("trusted keys are", verify_key=key_pair("old").public)
    site.assert_refused("trusted keys are", second, verify_key=key_pair("old").public)
    site.assert_refused("has no signature", unverified)
    shutil.rmtree(copies)
    first.rename(copies)
    site.assert_refused("has verified revision 2")


@pytest.mark.parametrize("fault", ["unsigned revision", "swapped engine", "changed option"])
def test_a_refused_answer_leaves_the_verified_copy(site, monkeypatch, fault):
    site.pull()
    good = site.output.read_bytes()
    if fault == "unsigned revision":
        site.admin.set_alias(site.name, [site.new_engine()])
        (site.revision(2) / "attestation.json").unlink()
    elif fault == "swapped engine":
        signing.swap_engine(site.cache, site.key)
    else:
        spec = signing.read_manifest(site.cache, site.key).spec
        parts = spec.key_parts | {"options": {"embed_plugins": True}}
        signing.change_manifest(site.cache, site.key, spec=spec.model_copy(update={"key_parts": parts}))
    site.assert_refused("sign")
    if fault != "unsigned revision":
        site.assert_refused("sign", site.key)
    go_offline(monkeypatch)
    for name in (None, site.key):
        site.pull(name)
        assert site.output.read_bytes() == good


def test_a_refused_answer_for_a_build_leaves_the_verified_copy(site, monkeypatch):
    (model := site.folder / "model.onnx").write_bytes(models.as_bytes(models.dense()))
    with site.node() as node:
        good = node.fetch(node.build(model), site.output)
        signing.swap_engine(site.cache, good.key)
        with pytest.raises(SignatureInvalidError):
            node.fetch(node.build(model), site.output)
        go_offline(monkeypatch)
        assert node.fetch(node.build(model), site.output).engine == good.engine


def test_a_signed_revision_replaces_the_copy_even_if_its_engine_is_refused(site, monkeypatch):
    site.pull()
    site.admin.set_alias(site.name, [second := site.new_engine()])
    signing.change_manifest(site.cache, second, attestation=None)
    site.assert_refused("no signature for the engine")
    go_offline(monkeypatch)
    with pytest.raises(UnavailableError):
        site.pull()


def test_sync_verifies_files_that_it_fetches_and_files_that_are_there(site):
    key = site.server.build(models.dense())["key"]
    lock = lock_text({"m/fp32/default": LockedEngine.of(site.admin.record(key))})
    (site.folder / "engines.lock").write_text(lock)
    assert "fetched" in site.command("sync", "--locked").stdout
    signing.change_manifest(site.cache, key, attestation=None)
    for flags in ([], ["-o", "elsewhere"]):
        refused = site.command("sync", "--locked", *flags)
        assert (refused.returncode, "signature_invalid" in refused.stderr) == (1, True)
    assert not (site.folder / "elsewhere").exists()


def test_a_local_cache_verifies_as_well(site):
    pull = ["pull", site.name, "--no-detect", "--cache-dir", site.cache, "-o", site.output]
    assert site.command(*pull).returncode == 0
    signing.swap_engine(site.cache, site.key)
    assert "signature_invalid" in site.command(*pull).stderr


def test_signing_and_importing_need_admin_and_the_right_to_the_alias(site):
    site.admin.export(site.name, archive := site.folder / "a.tar", "oci")
    tokens = site.server.folder / "tokens"
    builder, limited = create_token(tokens, f"b{site.name}", "build"), create_token(tokens, site.name, "admin", ["x-*"])
    for token in (builder, limited):
        with site.node(token=token) as client:
            for call in (lambda: client.sign(site.name), lambda: client.import_archive(archive)):
                with pytest.raises(ForbiddenError):
                    call()
    for path in (f"/engines/{site.key}/sign", "/imports/"):
        problem(site.server.client.post(path, headers={"Authorization": f"Bearer {builder}"}), 403, "forbidden")
    assert not site.admin.import_archive(archive).changed


def _writable_memory(pid):
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:  # noqa: PTH123
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            (start, end), rights = (int(it, 16) for it in line.split()[0].split("-")), line.split()[1]
            if rights.startswith("rw") and end - start < 1 << 30:
                with suppress(OSError):
                    memory.seek(start)
                    yield memory.read(end - start)


def test_a_build_process_has_neither_the_key_nor_its_path(signer):
    private = key_pair().private
    secret = load_pem_private_key(private.read_bytes(), None).private_numbers().private_value
    hidden = [
        private.name.encode(),
        private.read_bytes().splitlines()[2],
        *(secret.to_bytes(32, it) for it in ("big", "little")),
    ]
    with signer.held_build() as post:
        record = post(wait=0).json()
        eventually(lambda: "Step: calibrate" in signer.get(record, "log").text)
        worker = signer.worker()
        texts = [json.dumps([worker.environ(), worker.cmdline(), psutil.Process(worker.ppid()).environ()]).encode()]
        texts += [path.read_bytes() for path in (*signer.files("jobs"), signer.folder / "server.log")]
        has_own_key = False
        for text in itertools.chain(texts, _writable_memory(worker.pid)):
            assert not any(it in text for it in hidden)
            has_own_key |= text not in texts and record["key"].encode() in text
        assert has_own_key  # This shows that the memory was read.
    assert "attestation" in signer.get(record, params={"wait": 100}).json()["links"]


@pytest.mark.parametrize(
    ("form", "honest", "extra"),
    [
        ("triton", ["m/config.pbtxt", "m/1/model.plan"], "m/2/model.plan"),
        ("triton", ["m/config.pbtxt", "m/1/model.plan"], "./m/1/model.plan"),
        ("ort", ["m_ctx.onnx", "m_ctx.txt", "a.engine"], "./a.engine"),
    ],
)
def test_an_export_cannot_bring_a_second_engine(site, monkeypatch, form, honest, extra):
    engine = (site.folder / "plan").read_bytes()
    files = dict.fromkeys(honest[:-1], b"") | {honest[-1]: engine}

    def export(sent):
        monkeypatch.setattr("trtcache.client.client.download_from_start", lambda *it: it[4].write(signing.tar_of(sent)))
        with site.node() as node:
            node.export(site.key, site.output, form, name="m")

    for changed in ({extra: b"other"} | files, files | {honest[-1]: b"other"}, files | {"decoy": engine}, {}):
        with pytest.raises(SignatureInvalidError, match="not signed"):
            export(changed)
        assert not site.output.exists()
    export(files)
    assert signing.files_in(site.output.read_bytes()) == files


def test_a_local_pull_hashes_the_bytes_that_it_writes(site, monkeypatch):
    with LocalCache(Settings.from_flags(cache_dir=site.cache, verify_key=key_pair().public)) as cache:
        open_engine = cache.files.engine

        def open_and_overwrite(*arguments):
            opened = open_engine(*arguments)
            (path := next(signing.entry_folder(site.cache, site.key).glob("*.engine"))).chmod(0o644)
            path.write_bytes(signing.plan())
            return opened

        monkeypatch.setattr(cache.files, "engine", open_and_overwrite)
        with pytest.raises(SignatureInvalidError, match="differs from what was signed"):
            cache.fetch(site.key, site.output)
    assert not site.output.exists()


def test_a_model_without_its_signed_weights_is_refused(site):
    (model := site.folder / "part").write_bytes(b"model")
    claims = EngineClaims.of(site.admin.record(site.key))
    claims.parts = [PartClaims(index=0, kind="onnx", key=None, inputs=[], outputs=[])]
    claims.files = {"part-0.onnx": FileDigest.of_file(model).sha256, "part-0.onnx.data": "0" * 64}
    with pytest.raises(SignatureInvalidError, match=r"without its signed file part-0\.onnx\.data"):
        claims.require_files({"part-0.onnx": model})


def test_onnx_parts_must_have_the_bytes_of_the_revision(site):
    (model := site.folder / "parts.onnx").write_bytes(models.as_bytes(in_parts()))
    profiles = [{"x": {"min": [1, 32], "max": [8, 32]}}]
    key = site.admin.build(model, {"partition": True, "profiles": profiles}).key
    site.admin.set_alias(site.name, [key])
    folder, manifest = signing.entry_folder(site.cache, key), signing.read_manifest(site.cache, key)
    (folder / "part-1.onnx").write_bytes(other := (folder / "part-3.onnx").read_bytes())
    files = manifest.files | {"part-1.onnx": FileDigest.of_bytes(other)}
    signing.change_manifest(site.cache, key, files=files, attestation=None)
    site.admin.sign(key)  # The model is now as if it had been built again, with other bytes.
    settings = Settings.from_flags(cache_dir=site.cache, verify_key=key_pair().public)
    with site.node() as node, LocalCache(settings) as local:
        for source in (node, local):
            with pytest.raises(SignatureInvalidError, match="set the alias again"):
                write_resolved(source, source.resolve_members(site.name), site.output, None)
            assert not site.output.exists()
        site.admin.set_alias(site.name, [key])
        assert "signed_parts" not in node.pull(site.name, site.output)[""].model_dump()
    assert (site.output / "part-1.onnx").read_bytes() == other


def test_an_archive_takes_no_flag_that_chooses_an_engine(site):
    refused = site.command("export", site.name, "--format", "oci", "--member", "encoder")
    assert (refused.returncode > 0, "holds all the engines" in refused.stderr) == (True, True)


def test_a_real_export_passes_from_a_server_and_from_a_local_cache(site):
    record = site.server.build(models.dense())
    settings = Settings.from_flags(cache_dir=site.cache, verify_key=key_pair().public)
    with site.node() as node, LocalCache(settings) as local:
        for source in (node, local):
            source.export(record["key"], site.output, "ort")
            *_, engine = signing.files_in(site.output.read_bytes()).values()
            assert FileDigest.of_bytes(engine).sha256 == record["engine"]["sha256"]


def test_a_key_may_be_in_upper_case_for_a_server_and_for_a_local_cache(site):
    record, keys = site.admin.record(site.server.build(models.dense())["key"]), key_pair()
    settings = Settings.from_flags(cache_dir=site.cache, signing_key=keys.private, verify_key=keys.public)
    typed = f" {record.key.upper()}\n"
    with site.node() as node, LocalCache(settings) as local:
        for source in (node, local):
            assert [it.key for it in source.sign(typed).items] == [record.key]
            assert source.attestation(typed) == site.admin.attestation(record.key)
            source.check_signature(typed, record.engine.sha256.upper())
            for form in ("oci", "ort"):
                source.export(typed, site.output, form)
                assert record.key.encode() in site.output.read_bytes()
