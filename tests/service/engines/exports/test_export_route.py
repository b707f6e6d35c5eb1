import io
import os
import subprocess
import tarfile

import onnx

from tests.service.engines.exports.schema import described, parse_config
from tests.service.trtexec.commands import blocks
from tests.support import models
from tests.support.machine import Machine
from tests.support.server import Server, problem

ODD = 'in "put":0\\ é'


def unpacked(response):
    assert (response.status_code, response.headers["content-type"]) == (200, "application/x-tar"), response.text
    with tarfile.open(fileobj=io.BytesIO(response.content)) as tar:
        return {it.name: tar.extractfile(it).read() for it in tar if it.isfile()}


def test_an_rtx_engine_is_exported_for_onnx_runtime_alone(server):
    options = models.batches(ODD, 1, 8, 32) | {"inspector_serialize": False, "target": {"compute_capability": "8.9"}}
    record = server.build(models.dense("batch", ODD), options)
    response = server.get(record, "export", params={"format": "ORT"})
    assert response.headers["content-disposition"] == 'attachment; filename="model-ort.tar"'
    files = unpacked(response)
    onnx.checker.check_model(model := onnx.load_from_string(files.pop("model_ctx.onnx")), full_check=True)
    attributes = {it.name: it.s.decode() for it in model.graph.node[0].attribute}
    assert files == {attributes["ep_cache_context"]: server.get(record, "blob").content}
    assert (attributes["source"], attributes["hardware_architecture"]) == ("NvTensorRTRTXExecutionProvider", "89")
    assert [*model.graph.input, *model.graph.output] == [models.tensor(name, [None, 32]) for name in (ODD, "y")]

    def refusal(code, status=422, of=record, **query):
        return problem(server.get(of, "export", params=query), status, code)

    assert "only engines of classic TensorRT" in refusal("target_unavailable", format="triton")
    assert "'triton', 'ort' or 'oci'" in refusal("invalid_options", format="zip")
    assert "format" in refusal("invalid_options")
    for name in ("../up", "a/b", "", ".hidden", 'a"b', "a\n", "n" * 129):
        assert "cannot name a file" in refusal("invalid_options", format="ort", name=name)
    refusal("not_found", 404, {"key": "0" * 64}, format="ort")


def test_the_pages_examples_on_classic_tensorrt(tmp_path):
    with Server(tmp_path, **Machine(tmp_path).environment) as server:
        profiles = [{ODD: {"min": [1, 32], "max": [size, 32]}} for size in (4, 16)]
        record = server.build(models.dense("batch", ODD), {"profiles": profiles, "builder": {"output_formats": "fp16"}})
        engine = server.get(record, "blob").content
        variables = {"TRTCACHE_SERVER": str(server.client.base_url), "key": record["key"], "no_proxy": "127.0.0.1"}
        script = "".join(blocks("guides/exports.md", "sh"))
        subprocess.run(["bash", "-eo", "pipefail", "-c", script], cwd=tmp_path, env=os.environ | variables, check=True)
        whole = unpacked(server.get(record, "export", params={"format": "triton", "batching": False}))

    assert (tmp_path / "models/detector/1/model.plan").read_bytes() == engine
    config = parse_config((tmp_path / "models/detector/config.pbtxt").read_text())
    assert (config.name, config.max_batch_size, list(config.instance_group[0].profile)) == ("detector", 16, ["0", "1"])
    assert described([*config.input, *config.output]) == [(ODD, "TYPE_FP32", [32]), ("y", "TYPE_FP16", [32])]
    assert not any(it.is_non_linear_format_io for it in [*config.input, *config.output])
    assert described(parse_config(whole["model/config.pbtxt"]).input) == [(ODD, "TYPE_FP32", [-1, 32])]

    attributes = {it.name: it.s.decode() for it in onnx.load(tmp_path / "detector_ctx.onnx").graph.node[0].attribute}
    assert (attributes["source"], (tmp_path / attributes["ep_cache_context"]).read_bytes()) == (
        "TensorrtExecutionProvider",
        engine,
    )
