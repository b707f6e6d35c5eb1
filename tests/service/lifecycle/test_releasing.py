"""Sources, promotion, members and teams, through the real commands and routes."""

import hashlib
import json
import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.service.build.partition.helpers import floats, parsed, run
from tests.support import models
from tests.support.server import Server, problem
from tests.support.signing import key_pair, plan
from trtcache import Client
from trtcache.errors import ForbiddenError
from trtcache.store.manifests import EngineManifest
from trtcache.support.checksums import FileDigest
from trtcache_service.tokens import TOKEN_PATTERN, create_token

NODE = ("--no-detect", "--compute-capability", "8.9")
PARTITION = {"partition": True, "profiles": [{"x": {"min": [1, 32], "max": [8, 32]}}]}


def _save(name, content):
    Path(name).write_bytes(models.as_bytes(content))
    return name


def _nudged(model, noise):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    values = numpy_helper.to_array(weight := copy.graph.initializer[0])
    changed = values + noise * np.random.default_rng(1).normal(size=values.shape).astype(np.float32)
    weight.CopyFrom(numpy_helper.from_array(changed, weight.name))
    return copy


def in_parts():
    """Both ONNX parts need the constant `four`, and the output `b` is also read by a later part."""
    text = """(float[n,32] x) => (float[n,32] y, float[n,32] b) {
        a = MatMul(x, w1)  b = Tanh(a)  c = Reshape(b, cubes)  d = Det(c)
        e = Tile(d, four)  f = Add(e, b)  g = MatMul(f, w2)  h = Reshape(g, cubes)  i = Det(h)  y = Tile(i, four) }"""
    return parsed(text, w1=(32, 32), w2=(32, 32), cubes=np.int64([0, 8, 2, 2]), four=np.int64([1, 4]))


@pytest.fixture(scope="module")
def versions(server):
    """The keys of a model, of a fine-tuned one in FP16, of one with random weights, and of one with another input."""
    model = models.dense()
    built = [
        server.build(model),
        server.build(_nudged(model, 0.01), {"precision": "fp16"}),
        server.build(_nudged(model, 10)),
        server.build(models.dense(batch=2)),
    ]
    return [record["key"] for record in built]


def test_a_record_names_its_files_and_who_built_it(either, server):
    model, data = models.conv(), models.images()
    flags = "--precision", "int8", "--calibration-data", _save("calib.npy", data), "--on-miss", "warn"
    record = either("build", _save("détecteur 1.onnx", model), *flags, "--label", "a=b", "--json")
    source = record["source"]
    assert (source["name"], source["file_names"]) == ("détecteur 1.onnx", {"calibration_data": "calib.npy"})
    assert (source["model"], source["calibration_data"]) == (models.digest(model), models.digest(data))
    assert (source["kept"], source["imported"], "labels" in source["options"]) == (True, False, False)
    assert (record["built_by"]["actor"] is None) == ("TRTCACHE_SERVER" in os.environ)
    assert server.post(model, source["options"], calibration_data=data).json()["source"] == source

    either("alias", "set", name := f"m{record['key'][:9]}", record["key"])
    assert "would be built" in either("rebuild", name, "--compute-capability", "8.9", "--dry-run")
    (result,) = either("rebuild", name, "--compute-capability", "8.9", "--json")["items"]
    new = either("rebuild", record["key"][:12], "--compute-capability", "8.9", "--json")
    assert (result["status"], result["engines"][0]["new_key"], new["cached"]) == ("moved", new["key"], True)
    assert (new["source"]["name"], "Reused the calibration table" in server.get(new, "log").text) == (
        source["name"],
        True,
    )

    either("alias", "set", name, record["key"])
    (blob,) = server.cache.glob(f"v1/blobs/*/{source['model'][7:]}")
    blob.unlink()
    problem(server.client.post(f"/engines/{record['key']}/rebuild"), 410, "source_not_kept")
    assert "source_not_kept" in either("rebuild", name, "--compute-capability", "12.0", status=1)
    assert "cannot be rebuilt" in either("alias", "set", name, record["key"])
    assert either("build", "détecteur 1.onnx", *flags, "--json")["source"] == source


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_re_exported_model_stands_in_for_a_lost_source(either, server, precision):
    model, data = models.conv(), _save("data.npy", models.images())

    def build(content, node, *more):
        lowering = "--calibration-data", data, "--on-miss", "warn", "--keep-float", node
        flags = "--precision", precision, *(lowering if precision == "int8" else ()), *more
        return either("build", _save(f"{node}.onnx", content), *flags, "--json")

    record, tuned = build(model, "conv2"), build(_nudged(model, 1e-4), "conv2")
    diff = "diff", record["key"], tuned["key"], "--validation-data"
    expected = either(*diff, data, "--json")
    either("alias", "set", name := f"m{record['key'][:9]}", record["key"])
    next(server.cache.glob(f"v1/blobs/*/{models.digest(model)[7:]}")).unlink()

    again = models.renamed(model)
    assert build(again, "other_conv2")["source"] == record["source"]
    rebuilt = either("rebuild", record["key"], "--compute-capability", "8.9", "--json")
    assert rebuilt["source"]["model"] == models.digest(again)
    fresh = build(again, "other_conv2", "--compute-capability", "8.9")
    assert (fresh["key"], fresh["cached"]) == (rebuilt["key"], True)
    found = either(*diff, reordered := _save("reordered.npy", np.load(data)[::-1].copy()), "--json")
    assert (found["cached"], found["warnings"]) == (False, [])
    assert found["cosine"] == pytest.approx(expected["cosine"], abs=1e-6)
    either("alias", "promote", name, tuned["key"], "--validation-data", reordered)


def test_a_promotion_moves_only_for_close_outputs(either, versions, request):
    present, tuned, broken, reshaped = versions
    name, data = f"promoted:{request.node.callspec.id}", ("--validation-data", _save("data.npy", floats(16, 32)))
    assert "nothing to compare with" in either("alias", "promote", name, present, *data, status=1)
    either("alias", "set", name, present)
    refusal = either("alias", "promote", name, broken, *data, "--json", status=1)
    assert (refusal["code"], refusal["cosine"] < 0.5) == ("accuracy_not_met", True)
    assert f"{refusal['cosine']:.6g}, below min_cosine 0.99" in refusal["detail"]
    assert "was float32 1x32, and is float32 2x32" in either("alias", "promote", name, reshaped, *data, status=1)
    assert "below min_cosine" in either("alias", "promote", name, tuned, *data, "--min-cosine", "0.9999999", status=1)
    assert "at revision 1" in either("alias", "promote", name, tuned, *data, "--if-match", "5", status=1)
    promoted = either("alias", "promote", name, tuned, *data, "-m", "Fine-tuned", "--json")
    (comparison,), alias = promoted["comparisons"], promoted["alias"]
    assert (comparison["samples"], 0.999 < comparison["cosine"] < 1) == (16, True)
    assert (alias["revision"], alias["message"], alias["engines"][0]["key"]) == (2, "Fine-tuned", tuned)
    assert either("diff", present, tuned, *data, "--json")["outputs"] == comparison["outputs"]
    assert comparison["key"] not in [it["key"] for it in either("ls", "--json")["items"]]
    assert "warning: The inputs or outputs of the engine change" in either("alias", "set", name, reshaped)
    assert "Fine-tuned" in either("alias", "history", name)


def test_data_that_gives_constant_outputs_promotes_nothing(remote, versions):
    present, tuned, broken, _ = versions
    remote("alias", "set", "constant", present)
    data = "--validation-data", _save("zeros.npy", zeros := np.zeros((4, 32), np.float32))
    refusal = remote("alias", "promote", "constant", broken, *data, "--json", status=1)
    assert (refusal["code"], "data shows nothing" in refusal["detail"]) == ("invalid_calibration", True)
    assert "warning: The data shows nothing" in remote("diff", present, broken, *data)
    data = "--validation-data", _save("mostly.npy", np.concatenate([zeros, floats(1, 32), zeros]))
    assert remote("alias", "promote", "constant", tuned, *data, "--json")["alias"]["revision"] == 2


def test_an_empty_verify_key_is_refused(either, versions, monkeypatch):
    pull = "pull", versions[0], "-o", "out.engine"
    assert "--verify-key or verify_key is empty" in either(*pull, "--verify-key", "", status=1)
    monkeypatch.setenv("TRTCACHE_VERIFY_KEY", "")
    assert "TRTCACHE_VERIFY_KEY is empty" in either(*pull, status=1)
    assert "signature_invalid" in either(*pull, "--verify-key", key_pair().public, status=1)
    assert not Path("out.engine").exists()


def test_a_deleted_alias_shows_its_history(either, versions, request):
    either("alias", "set", name := f"retired:{request.node.callspec.id}", versions[0])
    either("alias", "delete", name, "-m", "No longer sold")
    assert re.search(rf"2 .* deleted .*No longer sold\n.* 1 .*{versions[0][:12]}", either("alias", "history", name))
    assert (name in either("alias", "list"), name in either("alias", "list", "--deleted")) == (False, True)
    assert "no alias" in either("alias", "show", name, status=1)
    assert "no alias" in either("alias", "history", "never-set", status=1)


def test_an_output_with_a_final_slash_is_a_folder(either):
    model, data = _save("m.onnx", models.dense()), _save("data.npy", floats(4, 32))
    either("alias", "set", name := f"m{os.urandom(4).hex()}", key := either("build", model, "--json")["key"])
    for command in (
        ("pull", name, *NODE, "-o"),
        ("pull", key, "-o"),
        ("build", model, "-o"),
        ("build", model, "--save-model"),
        ("calibrate", model, "--calibration-data", data, "-o"),
        ("export", key, "--format", "oci", "-o"),
        ("plugin", "build", "plugin.cpp", "-o"),
    ):
        assert "'new/' is a folder" in either(*command, "new/", status=1)
        assert not Path("new").exists()
    either("build", model, "--partition", "-o", "whole/")
    either("export", key, "--format", "ort", "-o", "unpacked.tar/")
    assert (Path("whole/model.engine").is_file(), Path("unpacked.tar/model_ctx.onnx").is_file()) == (True, True)


def test_the_lowered_graph_is_compared_and_not_the_upload(server):
    model, data = models.fragile()
    options = {"precision": "int8", "quantization": {"smoothing": False}, "accuracy": {"on_miss": "warn"}}
    original, ruined = server.build(model), server.build(model, options, calibration_data=data)
    body = {"key": original["key"], "other": ruined["key"], "validation_data": models.digest(data)}
    response = server.client.post("/comparisons", json=body, params={"wait": 100})
    assert response.status_code == 201, response.text
    assert response.json()["cosine"] == pytest.approx(ruined["accuracy"]["cosine"], abs=1e-4)
    assert response.json()["cosine"] < 0.99
    assert server.client.get(response.headers["location"]).json() == response.json()
    assert server.client.post("/comparisons", json=body).json()["cached"]
    problem(
        server.client.post("/comparisons", json=body | {"validation_data": models.digest(b"unsent")}),
        422,
        "blob_missing",
    )
    problem(server.client.get(f"/engines/{response.json()['key']}"), 404, "not_found")

    server.client.put("/aliases/fragile", json={"keys": [original["key"]]})
    body = {"keys": [ruined["key"]], "validation_data": models.digest(data)}
    problem(server.client.post("/aliases/fragile/promote", json=body), 422, "accuracy_not_met")
    assert server.client.post("/aliases/fragile/promote", json=body | {"min_cosine": -1}).json()["status"] == "promoted"


def test_members_move_and_are_pulled_together(either, server, versions, request):
    present, tuned, broken, other = versions
    name = f"speech:{request.node.callspec.id}"
    either("alias", "set", name, f"Encoder={present}", f"decoder={other}")
    answer = server.client.get(f"/aliases/{name}")
    assert "decoder, encoder" in problem(answer, 422, "target_unavailable")
    assert server.client.get(f"/aliases/{name}/history").json()["engines"] == []  # An older client sees no member.
    assert server.client.get(f"/aliases/{name}", params={"member": "encoder"}).json()["key"] == present
    problem(server.client.delete(f"/engines/{other}"), 409, "in_use")

    data = "--validation-data", f"encoder={_save('data.npy', floats(16, 32))}"
    assert "below" in either("alias", "promote", name, f"encoder={broken}", f"decoder={other}", *data, status=1)
    assert "members were" in either("alias", "promote", name, f"encoder={tuned}", *data, status=1)
    either("alias", "promote", name, f"encoder={tuned}", f"decoder={other}", *data)
    either("pull", name, "-o", "out", *NODE)
    listing = json.loads(Path("out/members.json").read_text())
    assert (listing["revision"], sorted(it.name for it in Path("out").iterdir())) == (
        2,
        ["decoder.engine", "encoder.engine", "members.json"],
    )
    for member, key in (("encoder", tuned), ("decoder", other)):
        content = Path(f"out/{member}.engine").read_bytes()
        assert content == server.get({"key": key}, "blob").content
        assert listing["members"][member]["sha256"] == hashlib.sha256(content).hexdigest()
    either("alias", "rollback", name)
    assert either("pull", name, "--member", "encoder", "-o", "one.engine", *NODE, "--json")["key"] == present
    assert "Give a folder" in either("pull", name, "-o", "one.engine", *NODE, status=1)
    assert "cannot name a member" in either("alias", "set", name, f"../x={present}", status=1)


def test_a_pull_removes_only_what_the_earlier_pull_listed(remote, server, versions):
    def pull(*members):
        remote("alias", "set", "shrinking", *members)
        remote("pull", "shrinking", "-o", "out", *NODE)
        return {str(it.relative_to("out")) for it in Path("out").rglob("*")}

    whole = server.build(in_parts(), PARTITION)["key"]
    pull(f"a={versions[0]}", f"b={versions[1]}", f"c={whole}", f"d={whole}", f"e={whole}")
    for own in ("out/own.engine", "out/d/notes.txt", "outside.engine"):
        Path(own).touch()
    Path("out/e").rename("linked")
    Path("out/e").symlink_to("../linked")
    listing = json.loads(Path("out/members.json").read_text())
    listing["members"]["edited"] = {"file": "../outside.engine"}
    Path("out/members.json").write_text(json.dumps(listing))
    staying = {"a.engine", "members.json", "own.engine", "d", "d/notes.txt", "e"}
    assert pull(f"a={versions[1]}") == staying
    assert (Path("outside.engine").exists(), len(list(Path("linked").iterdir()))) == (True, 5)
    Path("out/members.json").write_text("[")
    assert pull(f"f={versions[0]}") == staying | {"f.engine"}

    Path("parts/part-9").mkdir(parents=True)
    for name in ("part-8.engine", "part-9/model.onnx", "part-9/model.onnx.data"):
        Path("parts", name).touch()
    Path("parts/parts.json").write_text(
        json.dumps({"parts": [{"file": "part-8.engine"}, {"file": "part-9/model.onnx"}]})
    )
    remote("pull", whole, "-o", "parts")
    assert {it.name for it in Path("parts").iterdir()} == {it.name for it in Path("linked").iterdir()}


def test_a_pull_of_members_is_of_one_revision_and_works_while_the_server_is_down(server, versions, tmp_path):
    first, second = ({"a": [versions[at]], "b": [versions[at + 1]]} for at in (0, 2))
    with Client(str(server.client.base_url), cache_dir=tmp_path, retry_for=0) as client:
        client.set_alias("moving", first)
        resolve = client.resolve

        def move_after_the_first_member(*arguments, **named):
            record = resolve(*arguments, **named)
            client.set_alias("moving", second)
            return record

        client.resolve = move_after_the_first_member
        assert {member: [it.key] for member, it in client.pull("moving", tmp_path / "up").items()} == second
        client.resolve = resolve

        def down(*_, **__):
            raise client._transport.down("It is down.")

        client._transport.call = down
        assert {member: [it.key] for member, it in client.pull("moving", tmp_path / "down").items()} == second
    assert (tmp_path / "down/b.engine").read_bytes() == (tmp_path / "up/b.engine").read_bytes()


def test_a_partitioned_model_is_aliased_pulled_exported_and_compared_whole(remote, server):
    model = in_parts()
    record, tuned = (server.build(it, PARTITION) for it in (model, _nudged(model, 1e-4)))
    engines = [part for part in record["parts"] if part["key"]]
    assert [part["kind"] for part in record["parts"]] == ["engine", "onnx", "engine", "onnx"]
    remote("alias", "set", "parts", record["key"])
    problem(server.client.delete(f"/engines/{engines[1]['key']}"), 409, "in_use")
    remote("pull", "parts", *NODE)
    assert [it["file"] for it in json.loads(Path("parts/parts.json").read_text())["parts"]] == [
        f"part-{part['index']}.{part['kind']}" for part in record["parts"]
    ]
    assert Path("parts/part-2.engine").read_bytes() == server.get(engines[1], "blob").content
    assert "4 parts" in remote("pull", record["key"], "-o", "by-key")

    remote("export", record["key"], "--format", "ort", "-o", "ort")
    joined = onnx.load("ort/model_ctx.onnx")
    onnx.checker.check_model(joined)
    assert [[it.name for it in end] for end in (joined.graph.input, joined.graph.output)] == [["x"], ["y", "b"]]
    # Without a GPU, each EPContext node is replaced by a function that holds the ONNX of its engine.
    contexts = [node for node in joined.graph.node if node.op_type == "EPContext"]
    for node, part in zip(contexts, engines, strict=True):
        (file,) = [it.s.decode() for it in node.attribute if it.name == "ep_cache_context"]
        assert Path("ort", file).read_bytes() == server.get(part, "blob").content
        own = onnx.ModelProto.FromString(server.client.get(part["links"]["model"]).content)
        constants = [helper.make_node("Constant", [], [it.name], value=it) for it in own.graph.initializer]
        node.domain, node.op_type = "test", f"Part{part['index']}"
        node.ClearField("attribute")
        body = [*constants, *own.graph.node]
        joined.functions.append(
            helper.make_function("test", node.op_type, node.input, node.output, body, own.opset_import)
        )
    joined.opset_import.append(helper.make_opsetid("test", 1))
    feed = {"x": floats(5, 32)}
    np.testing.assert_allclose(run(joined, feed)["y"], run(model, feed)["y"], rtol=1e-5)
    assert "format ort" in remote("export", record["key"], "--format", "triton", status=1)

    data = "--validation-data", _save("data.npy", floats(8, 32))
    (comparison,) = remote("alias", "promote", "parts", tuned["key"], *data, "--json")["comparisons"]
    assert [(it["name"], it["max_error"] > 0) for it in comparison["outputs"]] == [("y", True), ("b", True)]


def test_a_token_changes_only_its_own_aliases(trtcache, tmp_path, versions, server):
    tokens = tmp_path / "tokens"
    flags = "--scope", "build", "--aliases", "Speech-*,asr", "--tokens-file", tokens
    limited = re.search(TOKEN_PATTERN, trtcache("token", "create", "speech", *flags))[0]
    assert "not an alias pattern" in trtcache(
        "token", "create", "x", "--aliases", "", "--tokens-file", tokens, status=1
    )
    assert "changes no alias" in trtcache("token", "create", "reader", "--aliases", "a", "--tokens-file", tokens)
    assert "speech-*,asr" in trtcache("token", "list", "--tokens-file", tokens)
    unlimited, data = create_token(tokens, "ci", "build"), _save("data.npy", floats(4, 32))
    with (
        Server(tmp_path, "--tokens-file", str(tokens), "--cache-dir", str(server.cache)) as guarded,
        Client(str(guarded.client.base_url), limited) as team,
        Client(str(guarded.client.base_url), unlimited) as ci,
    ):
        ci.set_alias("vision", versions[0])
        assert ci.set_alias("vision", versions[1]).actor == "ci"
        for change in (
            lambda: team.set_alias("vision", versions[0]),
            lambda: team.set_alias("asr:prod", versions[0]),
            lambda: team.roll_back_alias("Vision"),
            lambda: team.delete_alias("vision"),
            lambda: team.promote_alias("vision", versions[0], data),
        ):
            with pytest.raises(ForbiddenError, match=r"only the aliases speech-\*, asr"):
                change()
        assert team.rebuild_aliases(["vision"])[0].error.code == "forbidden"
        assert (team.alias("vision").revision, team.set_alias("speech-en:prod", versions[0]).actor) == (2, "speech")
        archive = server.client.get("/aliases/speech-en:prod/export", params={"format": "oci"}).content

        def post_import(token, **files):
            return guarded.client.post("/imports", files=files, headers={"Authorization": f"Bearer {token}"})

        for token in (limited, unlimited):
            assert "needs admin" in problem(post_import(token, archive=archive), 403, "forbidden")
        for change in (lambda: ci.delete_alias("vision"), lambda: team.delete(versions[3])):
            with pytest.raises(ForbiddenError, match="needs admin"):
                change()
        team.delete_alias("speech-en:prod")
        assert team.build(_save("new.onnx", models.dense())).built_by.actor == "speech"


def test_a_team_imports_its_signed_archives_into_a_verifying_server(trtcache, tmp_path, monkeypatch):
    monkeypatch.setenv("TRTCACHE_SIGNING_KEY", str(key_pair().private))
    key = trtcache("build", _save("dense.onnx", models.dense()), "--json")["key"]
    for name in ("speech", "vision"):
        trtcache("alias", "set", name, key)
        trtcache("export", name, "--format", "oci", "-o", f"{name}.tar")
    tokens = tmp_path / "tokens"
    created = trtcache("token", "create", "speech", "--scope", "build", "--aliases", "speech", "--tokens-file", tokens)
    headers = {"Authorization": f"Bearer {re.search(TOKEN_PATTERN, created)[0]}"}
    with Server(tmp_path, "--tokens-file", str(tokens), "--verify-key", str(key_pair().public)) as site:

        def post_import(**files):
            return site.client.post("/imports", files=files, headers=headers)

        assert post_import(archive=Path("speech.tar").read_bytes()).status_code == 201
        assert "only the aliases" in problem(post_import(archive=Path("vision.tar").read_bytes()), 403, "forbidden")
        assert "importing a plan" in problem(post_import(engine=plan()), 403, "forbidden")


def test_a_verifying_node_refuses_a_changed_onnx_part(trtcache, monkeypatch):
    monkeypatch.setenv("TRTCACHE_SIGNING_KEY", str(key_pair().private))
    flags = "--partition", "--shape", "x=1x32,8x32", "--json"
    key = trtcache("build", _save("parts.onnx", in_parts()), *flags)["key"]
    assert "warning" not in trtcache("alias", "set", "signed", f"only={key}")
    verifying = "--verify-key", key_pair().public, *NODE
    trtcache("pull", "signed", "-o", "good", *verifying)
    assert Path("good/only/part-1.onnx").exists()

    folder = next(Path("own/v1/engines").glob(f"*/{key}"))
    (folder / "part-1.onnx").write_bytes(other := (folder / "part-3.onnx").read_bytes())
    manifest = EngineManifest.load((folder / "manifest.json").read_bytes())
    (folder / "manifest.json").write_bytes(manifest.with_file("part-1.onnx", FileDigest.of_bytes(other)).dump())
    assert "signature_invalid" in trtcache("pull", "signed", "-o", "bad", *verifying, status=1)
    assert not Path("bad").exists()
