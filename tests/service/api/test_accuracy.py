import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.support import models
from tests.support.server import problem

_INT8 = {"precision": "int8", "quantization": {"smoothing": False}}


def _input_type(server, record, node):
    """The type that TensorRT's own layer for an ONNX node reads."""
    layers = server.get(record, "info").json()["Layers"]
    weighted = (layer for layer in layers if layer["LayerType"] != "kgen")
    return next(layer for layer in weighted if f"[ONNX Layer: {node}]" in layer["Metadata"])["Inputs"][0]["Datatype"]


def test_without_smoothing_the_layer_that_ruins_the_outputs_is_left_in_float(server):
    model, data = models.fragile()
    record = server.build(model, _INT8, calibration_data=data)
    accuracy = record["accuracy"]
    assert accuracy["kept_float_reasons"] == {"second": "repair"}
    assert accuracy["cosine_before_repair"] < 0.9 < 0.99 <= accuracy["cosine"]
    assert (accuracy["met"], accuracy["data"], accuracy["measured_on"]) == (True, "calibration_data", "onnxruntime-cpu")
    assert [output["name"] for output in accuracy["outputs"]] == ["y"]
    assert [_input_type(server, record, name) for name in ("first", "second", "third")] == ["Int8", "Float", "Int8"]


def test_fail_names_the_worst_layer_and_warn_goes_on(server):
    model, data = models.fragile()
    failed = server.post(model, _INT8 | {"accuracy": {"on_miss": "fail"}}, calibration_data=data)
    assert "worst first: 'second'" in problem(failed, 422, "accuracy_not_met")
    assert server.client.get(failed.headers["location"] + "/calibration").status_code == 200

    record = server.build(model, _INT8 | {"accuracy": {"on_miss": "warn"}}, calibration_data=data)
    assert (record["accuracy"]["met"], record["accuracy"]["kept_float"]) == (False, [])
    assert "simulated on the CPU" in record["warnings"][0]


def test_a_repair_that_leaves_nothing_lowered_is_a_failure(server):
    response = server.post(models.conv(), _INT8 | {"accuracy": {"min_cosine": 1}}, calibration_data=models.images())
    assert "No repair" in problem(response, 422, "accuracy_not_met")


def test_validation_data_is_what_is_compared_and_is_in_the_key(server):
    model, data = models.conv(), models.images()
    record = server.build(model, _INT8, calibration_data=data, validation_data=models.images(5))
    assert (record["accuracy"]["data"], record["accuracy"]["samples"]) == ("validation_data", 5)
    other = server.post(model, _INT8, calibration_data=data, validation_data=models.images(5), dry_run=True).json()
    assert other["status"] == "absent"
    wrong = server.post(model, _INT8, calibration_data=data, validation_data=np.ones((2, 7), "f"))
    assert "validation_data" in problem(wrong, 422, "invalid_calibration")


def test_keep_float_is_obeyed_and_the_key_covers_the_nodes_not_their_names(server):
    model, data = models.conv(), models.images()
    record = server.build(model, _INT8 | {"keep_float": ["conv2"]}, calibration_data=data)
    assert record["accuracy"]["kept_float_reasons"] == {"conv2": "keep_float"}
    assert [_input_type(server, record, name) for name in ("conv1", "conv2")] == ["Int8", "Float"]

    def key(graph, *patterns):
        return server.post(graph, _INT8 | {"keep_float": patterns}, calibration_data=data, dry_run=True).json()["key"]

    assert key(model, "*v2") == key(models.renamed(model), "other_conv2") == record["key"]
    model.graph.node[0].name, model.graph.node[2].name = "conv2", "conv1"
    assert key(model, "conv2") != record["key"]
    mistyped = server.post(model, _INT8 | {"keep_float": ["cnov2"]}, calibration_data=data)
    assert "'conv2'" in problem(mistyped, 422, "invalid_options")


@pytest.mark.parametrize(("precision", "built_as"), [("fp16", "Half"), ("bf16", "BFloat16")])
def test_casts_keep_the_types_of_inputs_and_outputs(server, precision, built_as):
    model = models.conv()
    record = server.build(model, {"precision": precision})
    assert (record["precision"], record["accuracy"]["checked"]) == (precision, False)
    assert "unchecked" in record["warnings"][0]
    info = server.get(record, "info").json()
    assert [tensor["DataType"] for tensor in info["I/O Tensors"]] == ["Float", "Float"]
    assert _input_type(server, record, "conv1") == built_as
    assert info["trtcache"]["layers_by_precision"][built_as] >= 2

    checked = server.build(model, {"precision": precision}, validation_data=models.images())
    assert 0.999 < checked["accuracy"]["cosine"] < 1


def test_a_constant_beyond_fp16_stays_in_fp32_and_is_reported(server):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["h"], name="fc"),
        helper.make_node("Add", ["h", "mask"], ["masked"], name="add_mask"),
        helper.make_node("Softmax", ["masked"], ["y"]),
    ]
    mask = numpy_helper.from_array(np.array([0, -1e12] * 16, np.float32), "mask")
    model = models.model(
        nodes, [models.tensor("x", [4, 32])], [models.tensor("y", None)], [models.weight("w", 32, 32), mask]
    )
    accuracy = server.build(model, {"precision": "fp16"})["accuracy"]
    assert "add_mask" in accuracy["kept_float"]
    assert "fc" not in accuracy["kept_float"]


def test_a_range_seen_in_the_data_keeps_a_layer_out_of_fp16(server):
    model, data = models.fragile()
    accuracy = server.build(model, {"precision": "fp16"}, calibration_data=data * 4)["accuracy"]
    assert "first" in accuracy["kept_float"]
    assert (accuracy["met"], accuracy["cosine_before_repair"]) == (True, None)


def test_what_is_not_int8_can_be_fp16(server):
    options = _INT8 | {"remainder": "fp16"}
    model = models.conv(last="Softmax")
    record = server.build(model, options | {"accuracy": {"on_miss": "warn"}}, calibration_data=models.images())
    assert _input_type(server, record, "conv2") == "Int8"
    tensors = [tensor for layer in server.get(record, "info").json()["Layers"] for tensor in layer["Outputs"]]
    assert "Half" in {tensor["Datatype"] for tensor in tensors}


def test_keep_float_reaches_into_functions_and_branches(server):
    body = [helper.make_node("MatMul", ["a", "k"], ["b"], name="inner")]
    function = helper.make_function("local", "Project", ["a", "k"], ["b"], body, [helper.make_opsetid("", 17)])
    branches = {
        name: helper.make_graph(
            [helper.make_node("MatMul", ["q", "w"], [name], name="twin")], name, [], [models.tensor(name, [4, 32])]
        )
        for name in ("then_branch", "else_branch")
    }
    nodes = [
        helper.make_node("Project", ["x", "w"], ["p"], name="call1", domain="local"),
        helper.make_node("Project", ["p", "w"], ["q"], name="call2", domain="local"),
        helper.make_node("If", ["flag"], ["y"], name="choice", **branches),
    ]
    inputs = [models.tensor("x", [4, 32]), models.tensor("flag", [], TensorProto.BOOL)]
    model = models.model(
        nodes,
        inputs,
        [models.tensor("y", [4, 32])],
        [models.weight("w", 32, 32)],
        domains=["local"],
        functions=[function],
    )

    def lowered(name):
        return server.build(model, {"precision": "fp16", "keep_float": [name]})["accuracy"]["layers_lowered"]

    assert [lowered(name) for name in ("inner", "call2", "choice", "twin")] == [2, 3, 2, 2]


def test_a_model_in_another_type_is_not_passed_off_as_the_one_asked_for(server):
    half = numpy_helper.from_array(numpy_helper.to_array(models.weight("w", 32, 32)).astype(np.float16), "w")
    x, y = (models.tensor(name, [4, 32], TensorProto.FLOAT16) for name in "xy")
    model = models.model([helper.make_node("MatMul", ["x", "w"], ["y"])], [x], [y], [half])
    assert "Use fp32" in problem(server.post(model, {"precision": "bf16"}), 422, "invalid_options")
    assert server.get(server.build(model, {"precision": "fp16"}), "info").json()["trtcache"]["layers_by_precision"] == {
        "Half": 1
    }


def _dense_then(*nodes):
    model = models.dense(4)
    del model.graph.node[1]
    model.graph.node.extend(nodes)
    return model


def test_a_nan_that_never_reaches_an_output_is_no_obstacle_to_fp16(server):
    model = _dense_then(
        helper.make_node("Log", ["h"], ["log"]),
        helper.make_node("IsNaN", ["log"], ["undefined"]),
        helper.make_node("Where", ["undefined", "h", "log"], ["y"]),
    )
    assert server.build(model, {"precision": "fp16"}, validation_data=models.images(1).reshape(64, 32))["accuracy"][
        "met"
    ]


def test_a_model_that_makes_random_numbers_is_not_compared(server):
    model = _dense_then(
        helper.make_node("RandomNormalLike", ["h"], ["noise"], name="dice"),
        helper.make_node("Mul", ["h", "noise"], ["y"]),
    )
    record = server.build(model, {"precision": "fp16"}, validation_data=models.images(1).reshape(64, 32))
    assert (record["accuracy"]["checked"], "'dice' makes random numbers" in record["warnings"][0]) == (False, True)
