import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper

from tests.support import models
from tests.support.server import problem, run


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        ("cntk_mnist_op8_init_inputs", {}),
        ("keras2onnx_dense_op9", {"main_input_input": {"min": [1, 100], "max": [8, 100]}}),
        ("paddle2onnx_ppocr_cls", {}),
        ("pytorch_espcn_op11_init_inputs", {}),
        ("pytorch_silero_vad_if_lstm", {"input": [1, 512]}),
    ],
)
def test_exported_models_build(server, name, profile):
    record = server.build(models.sample(f"onnx/{name}.onnx").read_bytes(), {"profiles": [profile]})
    assert server.get(record, "blob").content.startswith(b"vtrt")
    assert server.get(record, "info").json()["Layers"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("plugin_efficientnms_trt", "EfficientNMS_TRT node 'trt_nms_efficient_std_11'"),
        ("unsupported_qlinearconv", "QLinearConv node with output 'tdnn.tdnn'"),
    ],
)
def test_unbuildable_models_are_refused_with_operator_and_node(server, name, words):
    assert words in problem(server.post(models.sample(f"onnx/{name}.onnx").read_bytes()), 422, "unsupported_operator")


def test_minilm_from_the_hub(server):
    try:
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"the Hugging Face Hub cannot be reached: {error}")
    names = ("input_ids", "attention_mask", "token_type_ids")
    shapes = [f"--shape={name}=1x1,1x128,8x256" for name in names]
    built = run("build", "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx", *shapes, "--cache-dir", server.cache)
    assert built.returncode == 0, built.stderr

    model = onnx.load(path)
    options = {"profiles": [{name: {"min": [1, 1], "opt": [1, 128], "max": [8, 256]} for name in names}]}
    record = server.post(models.renamed(model), options).json()
    assert (record["key"], record["cached"]) == (built.stdout.strip(), True)
    assert 80 <= len(server.get(record, "info").json()["Layers"]) <= 120 < len(model.graph.node)

    changed = model.graph.initializer[-1]
    changed.raw_data = bytes([changed.raw_data[0] ^ 1]) + changed.raw_data[1:]
    assert server.post(model, options, dry_run=True).json()["status"] == "absent"


def test_weights_beyond_2_gb_in_their_file_reach_the_engine(tmp_path):
    bias, offset = models.weight("b", 4096), 2**31 + 4096
    with (tmp_path / "weights").open("wb") as file:
        file.seek(offset)
        file.write(bias.raw_data)
    far = TensorProto(name="b", data_type=TensorProto.FLOAT, dims=[4096], data_location=TensorProto.EXTERNAL)
    far.external_data.add(key="location", value="weights")
    far.external_data.add(key="offset", value=str(offset))
    model = models.model(
        [helper.make_node("Add", ["x", "b"], ["y"])], [models.tensor("x", [4096])], [models.tensor("y", None)], [far]
    )
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    result = run("build", "model.onnx", "-o", "out.engine", "--cache-dir", "cache", cwd=tmp_path)
    for blob in tmp_path.glob("cache/v1/blobs/*/*"):
        blob.unlink()
    assert result.returncode == 0, result.stderr
    assert bias.raw_data in (tmp_path / "out.engine").read_bytes()
