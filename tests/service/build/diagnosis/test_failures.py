"""A failed build names what is at fault, and each remedy that it names is followed here and builds."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.service.build.partition.helpers import floats, parsed, run
from tests.support import plugins
from tests.support.server import Server, problem
from trtcache.graph.model import Model
from trtcache.graph.summarise import summarise
from trtcache.keys import resolve as keys
from trtcache.keys.specs import PluginDigests
from trtcache.parts import Analysis
from trtcache.request import BuildRequest
from trtcache.store.store import Store
from trtcache.target import AvailableTarget

CONVOLUTIONS = "(float[%s] x) => (float[?,?,?,?] y) {c = Conv(x, w)  r = Relu(c)  y = Conv(r, v)}"
PARTITION = {"partition": True}
TYPES = {"float": np.float32, "float16": np.float16}
# Of the fork server's children, only those that make trials do not lead their process group.
HANG_IN_TRIALS = b"""
import os, sys, time
if os.getpgrp() != os.getpid() and "trtcache_service.jobs.local.fork_server_main" in sys.orig_argv:
    time.sleep(600)
"""


def _failure(server, model, options, code, **parts):
    response = server.post(model, options, **parts)
    detail = problem(response, 422, code)
    assert not [noise for noise in ("CUDA driver", "Error Code", ".cpp", "/_src/") if noise in detail], detail
    assert "Traceback" not in server.get(response.json(), "log").text
    return detail


def _shapes(*profiles):
    return {"profiles": list(profiles)}


def _convolutions(shape):
    return parsed(CONVOLUTIONS % shape, w=(8, 4, 3, 3), v=(4, 8, 5, 5))


def _dense():
    return parsed("(float[32,64] x) => (float[32,64] y) {a = Relu(x)  m = MatMul(a, w)  y = Tanh(m)}", w=(64, 64))


def _layout(record):
    return [(part["kind"], " ".join(part["nodes"])) for part in record["parts"]]


@pytest.mark.parametrize("given", [[1, 4, 16, 32], {"min": [1, 4, 8, 8], "opt": [1, 4, 16, 32], "max": [1, 4, 32, 32]}])
def test_axes_that_share_a_name(server, given):
    model = _convolutions("1,4,side,side")
    detail = problem(server.post(model, _shapes({"x": given})), 422, "invalid_options")
    assert "axis 2 of 'x' and axis 3 of 'x' both 'side'" in detail
    server.build(model, _shapes({"x": [1, 4, 16, 16]}))
    server.build(_convolutions("1,4,height,width"), _shapes({"x": given}))
    for axis in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.dim_param = "?"  # Paddle2ONNX writes this placeholder, which must tie nothing.
    server.build(model, _shapes({"x": given}))


@pytest.mark.parametrize(
    ("inputs", "nodes", "wrong", "right", "words"),
    [
        ("float[1,4,h,w] x", "r = Relu(x)  y = Conv(r, w)", [1, 4, 1, 1], [1, 4, 3, 3], "Conv node 'Y' gets 'r'"),
        ("float[n,k] x", "r = Reshape(x, s)  y = Mul(r, k)", [5, 5], [3, 8], "'s' with the values [4, 6]"),
        ("float[n] x", "a = Mul(x, k)  y, i = TopK(a, ten)", [5], [50], "TopK node 'Y' gets 'a' of shape [5]"),
        ("float[n,4,3,3] x", "y = Add(x, w)", [3, 4, 3, 3], [8, 4, 3, 3], "Add node 'Y' gets 'x'"),
        ("int64[4] x", "y = Reshape(w, x)", [5, 5, 1, 1], [8, 4, 9, 1], "'x' with the values [5, 5, 1, 1]"),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_node_that_cannot_take_the_profiles_shapes(server, inputs, nodes, wrong, right, words, precision):
    weights = {"w": (8, 4, 3, 3), "k": (1,), "s": np.int64([4, 6]), "ten": np.int64([10])}
    model = parsed(f"({inputs}) => (float[?] y) {{ {nodes} }}", **weights)
    detail = _failure(server, model, _shapes({"x": wrong}) | {"precision": precision}, "invalid_options")
    assert detail.startswith(f"profiles[0] does not fit the model. With input 'x' at {wrong}")
    assert words in detail
    if precision == "fp32":
        server.build(model, _shapes({"x": right}))


def _bound_warning(server, model, options):
    (warning,) = server.build(model, options)["warnings"]
    ours, _, quoted = warning.partition(" TensorRT says: ")
    assert "not self-consistent" in quoted
    return ours


def test_a_min_that_cannot_run_is_explained_by_dimension(server):
    model, dims = _convolutions("n,4,h,w"), {"n": [1, 2, 4], "h": [1, 32, 64], "w": [16, 32, 64]}
    assert _bound_warning(server, model, {"dims": dims}) == (
        "The min of profiles[0] does not fit the model. The engine was built, but with the dimension 'h' (axis 2 of "
        "'x') at 1, the Conv node 'C' cannot run. Raise the min of 'h' to 7."
    )
    assert server.build(model, {"dims": dims | {"h": [7, 32, 64]}})["warnings"] == []


def test_a_bound_of_unnamed_axes_names_the_input_and_the_profile(server):
    profiles = _shapes({"x": [1, 4, 16, 16]}, {"x": {"min": [1, 4, 2, 2], "max": [1, 4, 32, 32]}})
    warning = _bound_warning(server, _convolutions("1,4,?,?"), profiles)
    assert warning.startswith("The min of profiles[1] does not fit")
    assert warning.endswith("Raise the min of axis 2 of 'x' and axis 3 of 'x' to 7.")


def test_a_max_that_cannot_run_blames_a_dimension_and_not_its_formula(server):
    text = """(float[past] p, float[seq] x, float[total] mask) => (float[?] y) {
        c = Concat<axis=0>(p, x)  m = Mul(c, mask)  n = Shape(x)  q = Slice(table, zero, n)  a = Add(x, q)
        y = Concat<axis=0>(m, a) }"""
    model = parsed(text, table=(64,), zero=np.int64([0]))
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "past + seq"
    dims = {"past": [2, 8, 256], "seq": [2, 32, 128]}
    warning = _bound_warning(server, model, {"dims": dims})
    assert warning.endswith("(axis 0 of 'x') at 128, the Add node 'A' cannot run. Lower the max of 'seq' to 64.")
    assert server.build(model, {"dims": dims | {"seq": [2, 32, 64]}})["warnings"] == []


def test_dimensions_that_depend_on_each_other_are_blamed_only_together(server):
    text = """(float[n] x, float[k] z, float[1,4,h,8] image) => (float[?] y, float[?,?,?,?] v) {
        c = Concat<axis=0>(x, x)  y = Add(c, z)  v = Conv(image, w) }"""
    model, dims = parsed(text, w=(4, 4, 3, 3)), {"n": [2, 4, 8], "k": [4, 8, 16], "h": [3, 8, 8]}
    warning = _bound_warning(server, model, {"dims": dims | {"k": [4, 8, 20]}})
    assert "at 8 and the dimension 'k' (axis 0 of 'z') at 20, the Add node 'Y' cannot run. Give the" in warning
    warning = _bound_warning(server, model, {"dims": dims | {"h": [1, 8, 8]}})
    assert ("'k'" in warning, warning.endswith("Raise the min of 'h' to 3.")) == (False, True)


def test_a_bound_that_shape_inference_cannot_explain_is_still_named(server):
    text = "(float[n] x, float[k] pad) => (float[?,?] y) {c = Concat<axis=0>(x, pad)  y = Reshape(c, s)}"
    model = parsed(text, s=np.int64([-1, 8]))
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "8 - Mod(n, 8)"
    warning = _bound_warning(server, model, {"dims": {"n": [8, 16, 32]}})
    assert warning.startswith("The model cannot run with every input at a profile's min, so the engine accepts fewer")


def test_an_axis_that_tensorrt_needs_fixed(server):
    model = parsed("(float[2,n] x) => (float[2,n] y) {a = Mul(x, k)  h = Hardmax(a)  y = Neg(h)}", k=(1,))
    detail = _failure(server, model, _shapes({"x": {"min": [2, 4], "max": [2, 8]}}), "invalid_options")
    assert detail.startswith("TensorRT cannot build the Hardmax node 'H' for the whole range of the profiles.")
    server.build(model, _shapes({"x": [2, 8]}))


def test_a_workspace_that_is_too_small(server):
    text = """(float[64,512,64] x) => (float[?,?,?] y) {
        t = Transpose<perm=[0,2,1]>(x)  a = MatMul(x, t)  s = Softmax(a)  m = MatMul(s, x)  y = MatMul(m, w) }"""
    model = parsed(text, w=(64, 64))
    detail = _failure(server, model, {"builder": {"workspace_mib": 1, "tf32": False}}, "build_failed")
    assert detail.startswith("builder.workspace_mib is 1, which is too little for the MatMul node")
    server.build(model, {"builder": {"tf32": False}})


def test_a_layout_that_the_tensor_cannot_have(server):
    detail = _failure(server, _dense(), {"builder": {"input_formats": {"x": "chw32"}}}, "invalid_options")
    assert "builder.input_formats gives 'x' the format chw32" in detail


def test_a_gpu_that_is_too_old(server):
    model, old = _dense(), {"target": {"compute_capability": ["7.5", "8.9"]}}
    detail = _failure(server, model, old, "build_failed")
    assert detail.startswith("TensorRT cannot build the MatMul node 'M' for compute capability 7.5. It builds for 8.0")
    assert "precision fp16" in detail
    server.build(model, old | {"precision": "fp16"})
    server.build(model, {"target": {"compute_capability": ["8.0", "8.9"]}})


def _detector(batch="1"):
    text = f"""(float[{batch},400,32] x) => (int64[?,3] y) {{
        b = MatMul(x, wb)  box = Abs(b)  c = MatMul(x, wc)  p = Sigmoid(c)  s = Transpose<perm=[0,2,1]>(p)
        y = NonMaxSuppression(box, s, most) }}"""
    return parsed(text, wb=(32, 4), wc=(32, 8), most=np.int64([100]))


@pytest.mark.parametrize(
    ("batch", "options"),
    [("1", {}), ("n", {"precision": "fp16", **_shapes({"x": {"min": [1, 400, 32], "max": [4, 400, 32]}})})],
)
def test_what_parses_but_cannot_be_built(server, batch, options):
    model = _detector(batch)
    analysis = server.post(model, route="/analyses").json()
    assert (analysis["supported"], [it["node"] for it in analysis["unsupported"]]) == (False, ["Y"])
    detail = _failure(server, model, options, "unsupported_operator")
    assert detail.startswith("TensorRT cannot build the NonMaxSuppression node 'Y'")
    assert ("Set `partition` to" in detail, "precision" in detail) == (True, False)
    record = server.build(model, options | PARTITION)
    assert _layout(record) == [("engine", "B BOX C P S"), ("onnx", "Y")]
    assert not list(server.entry(record).glob("*.engine"))
    tensors = {"x": floats(1, 400, 32)}
    for part in record["parts"]:
        tensors |= run(server.client.get(part["links"]["model"]).content, tensors)
    np.testing.assert_array_equal(tensors["y"], run(model, tensors)["y"])


def test_a_model_that_builds_costs_no_trial_build(server):
    for options in ({}, PARTITION):
        assert "trial build" not in server.get(server.build(_dense(), options), "log").text
    assert "trial build" in server.get(server.build(_detector(), PARTITION), "log").text


def _attention(width=64, last="Neg"):
    text = f"""(float[1,2,{width},{width}] x) => (float[?] y) {{
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)  a = Attention(q, k, v)  y = {last}(a) }}"""
    return parsed(text, opset=23, **dict.fromkeys(("wq", "wk", "wv"), (width, width)))


def test_attention_in_fp32(server):
    model = _attention()
    detail = _failure(server, model, {}, "unsupported_operator")
    assert detail.startswith("TensorRT cannot build the Attention node 'A'")
    assert "The model builds with precision fp16." in detail
    server.build(model, {"precision": "fp16"})
    kept = _failure(server, model, {"precision": "fp16", "keep_float": ["A"]}, "unsupported_operator")
    assert "The model builds with no keep_float." in kept


def _self_attention(before, last="Neg"):
    text = f"""(float[1,2,8,32] x) => (float[?] y) {{
        m = MatMul(x, w)  {before}  a = Attention<is_causal=1>(n, n, n)  y = {last}(a) }}"""
    return parsed(text, opset=23, w=(32, 32), g=(32,), s=np.int64([1, 2, 8, 32]))


@pytest.mark.parametrize(
    "before", ["n = MatMul(m, w)", "n = RMSNormalization(m, g)", "r = Reshape(m, s)  n = Identity(r)"]
)
def test_attention_that_crashes_tensorrt_when_it_is_tried_alone(server, before):
    model = _self_attention(before)
    server.build(model, {"precision": "fp16"})
    assert "The model builds with precision fp16." in server.post(model).json()["detail"]
    kept = server.post(model, {"precision": "fp16", "keep_float": ["A"]}).json()["detail"]
    assert "The model builds with no keep_float." in kept


def test_such_attention_is_not_blamed_in_fp16_beside_another_node(server):
    model = _self_attention("n = MatMul(m, w)", last="NonZero")
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    assert [it["node"] for it in server.post(model, {"precision": "fp16"}).json()["nodes"]] == ["Y"]
    assert _layout(server.build(model, PARTITION | {"precision": "fp16"})) == [("engine", "M N A"), ("onnx", "Y")]


@pytest.mark.parametrize("model", [{"width": 5}, {"last": "Det"}])
def test_fp16_is_not_recommended_where_it_fails_too(server, model):
    model = _attention(**model)
    detail = _failure(server, model, {}, "unsupported_operator")
    assert ("Attention node 'A'" in detail, "fp16" in detail) == (True, False)
    _failure(server, model, {"precision": "fp16"}, "unsupported_operator")


def test_a_node_stays_in_its_engine_if_it_builds_in_the_requested_precision(server):
    model = _attention(last="Det")
    assert _layout(server.build(model, PARTITION)) == [("engine", "Q K V"), ("onnx", "A Y")]
    assert _layout(server.build(model, PARTITION | {"precision": "fp16"})) == [("engine", "Q K V A"), ("onnx", "Y")]


def _four_bits(element, before):
    text = f"""({element}[8,64] x) => ({element}[8,64] y) {{
        {before}  y = com.microsoft.MatMulNBits<K=64, N=64, bits=4, block_size=32>(r, b, s) }}"""
    scales = np.random.default_rng(list(text.encode())).random((64, 2)).astype(TYPES[element])
    return parsed(text, opset=21, b=np.ones((64, 2, 16), np.uint8), s=scales)


@pytest.mark.parametrize(
    ("element", "precision", "before", "remedy"),
    [
        ("float", "fp32", "a = Tanh(x)  c = Abs(a)  r = Relu(c)", {}),
        ("float", "fp16", "r = Tanh(x)", {"partition_min_nodes": 1}),
        ("float", "fp16", "r = Sin(x)", {"partition_min_nodes": 1, "precision": "fp32"}),
        ("float16", "fp32", "r = Tanh(x)", {"partition_min_nodes": 1}),
        ("float16", "fp16", "a = Tanh(x)  c = Abs(a)  r = Relu(c)", {}),
    ],
)
def test_matmulnbits(server, element, precision, before, remedy):
    model = _four_bits(element, before)
    run(model, {"x": floats(8, 64).astype(TYPES[element])})
    detail = _failure(server, model, {"precision": precision}, "unsupported_operator")
    assert detail.startswith("TensorRT cannot build the MatMulNBits node 'Y' (it needs a plugin")
    changes = " and ".join(f"{name} {value}" for name, value in remedy.items())
    assert (f"Set `partition`, with {changes}, to" if remedy else "Set `partition` to") in detail
    server.build(model, {"precision": precision} | PARTITION | remedy)


def test_the_quantizer_settings_that_replace_matmulnbits(server):
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    def quantized(**settings):
        model = parsed("(float[8,256] x) => (float[8,64] y) {y = MatMul(x, w)}", opset=21, w=(256, 64))
        (quantizer := MatMulNBitsQuantizer(model, **settings)).process()
        return quantizer.model.model

    detail = _failure(server, quantized(), {"precision": "fp16"}, "unsupported_operator")
    assert ("quant_format=QuantFormat.QDQ and is_symmetric=True" in detail, "partition" in detail) == (True, False)
    server.build(quantized(quant_format=QuantFormat.QDQ, is_symmetric=True))


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("(uint8[4] x) => (uint8[4] y) {y = Add(x, x)}", "unsupported_operator", "Add node 'Y'"),
        (
            "(float[4] x) => (float[4] y) {c = Cast<to=1>(short)  y = Add(x, c)}",
            "unsupported_operator",
            "Cast node 'C'",
        ),
        ('(float[1,4,4,4] x) => (float[?] y) {y = Conv(x, w, "")}', "unsupported_operator", "ends with an empty name"),
        ("(float[1,4,2,2] x) => (float[?] y) {y = Conv(x, w)}", "build_failed", "Conv node 'Y' gets 'x'"),
    ],
)
def test_a_model_that_onnx_runtime_loads_is_not_invalid(server, text, code, words):
    model = parsed(text, w=(4, 4, 3, 3), short=np.int16([1]))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    onnxruntime.InferenceSession(model.SerializeToString())
    assert words in _failure(server, model, {}, code)


def test_a_model_that_onnx_runtime_refuses_too_is_invalid(server):
    model = parsed("(float[2,3] x) => (float[?,?] y) {y = Add(x, w)}", w=(4, 4))
    detail = _failure(server, model, {}, "invalid_model")
    assert detail.startswith("TensorRT cannot parse the Add node 'Y'")
    assert "ONNX Runtime refuses the model too" in detail


def _crashing(clip):
    text = f"(float[4,4] x) => (float[4,4] y) {{m = MatMul(x, w)  a = Relu(m)  t = Tanh(a)  c = {clip}  y = Neg(c)}}"
    return parsed(text, w=(4, 4), low=np.float32(0), empty=np.float32([]))


def test_a_crash_of_the_parser_names_the_node(server):
    model = _crashing("Clip(t, low, empty)")
    detail = _failure(server, model, {}, "builder_crashed")
    assert detail.startswith("TensorRT cannot build the Clip node 'C' (TensorRT crashes on it). Set `partition`")
    assert [word in detail for word in ("SIGSEGV", "damaged", "invalid", "refuses")] == [True, False, False, False]
    assert [it["node"] for it in server.post(model, route="/analyses").json()["unsupported"]] == ["C"]
    assert _layout(server.build(model, PARTITION)) == [("engine", "M A T"), ("onnx", "C Y")]


def test_a_crash_on_a_broken_model_says_what_onnx_runtime_finds(server):
    detail = _failure(server, _crashing('Clip(t, low, low, "")'), {}, "builder_crashed")
    assert ("Clip node 'C'" in detail, "has input size 4" in detail) == (True, True)


def test_a_crash_of_the_builder_names_the_node(tmp_path):
    source = plugins.python_plugin().decode()
    hook = "def configure_plugin(self, inputs, outputs):"
    files = {
        "sound.py": source.encode(),
        "crash.py": source.replace(hook, f"{hook}\n        __import__('os').abort()").encode(),
    }
    with Server(tmp_path, "--plugin-dir", plugins.install(tmp_path / "plugins", files)) as server:
        model, crash = plugins.model(), {"plugins": ["crash.py"]}
        response = server.post(model, crash)
        assert "SIGABRT" in problem(response, 422, "builder_crashed")
        assert [it["operator"] for it in response.json()["nodes"]] == ["ScaleBy"]
        assert server.post(model, {"plugins": ["sound.py"]}, route="/analyses").json()["supported"]
        record = server.build(model, crash | PARTITION | {"partition_min_nodes": 1})
        assert "onnx" in [part["kind"] for part in record["parts"]]


def test_the_failure_outlasts_a_search_that_runs_out_of_time(tmp_path):
    folder = plugins.install(tmp_path / "plugins", {"slow.py": plugins.python_plugin() + HANG_IN_TRIALS})
    with Server(tmp_path, "--plugin-dir", folder, "--build-timeout", "6") as server:
        detail = problem(server.post(_detector(), {"plugins": ["slow.py"]}), 422, "build_failed")
        assert detail.startswith("TensorRT could not build the engine. TensorRT says:")


def test_an_analysis_that_the_parser_alone_made_is_not_served(server, tmp_path):

    onnx.save(model := _detector(), path := tmp_path / "model.onnx")
    targets = [AvailableTarget(**it) for it in server.client.get("/targets").json()["items"]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keys, "ANALYSIS_VERSION", 1, raising=False)
        request = BuildRequest(model=f"sha256:{'0' * 64}")
        released = keys.resolve_analysis(request, summarise(Model(path), {}), targets, PluginDigests())
    wrong = Analysis(supported=True, node_count=6, unsupported=[], stranded=[], groups=[])
    Store(server.cache).statistics.put(released.key, wrong.model_dump_json().encode())
    assert server.post(model, route="/analyses").json()["supported"] is False


# With this, the worker casts an operator to BF16 that TensorRT builds only in other types.
CAST_TOO_MUCH = """
import sys
if "trtcache_service.jobs.local.fork_server_main" in sys.orig_argv:
    import os
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from trtcache_calibration.graph import operators as cast_operators
    cast_operators.NO_BF16_IN_TENSORRT = frozenset()
"""


def test_a_node_that_fails_only_in_the_requested_precision(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CAST_TOO_MUCH)
    text = "(float[1,4,8,8] x) => (float[?,?,?,?] y) {c = Conv(x, w)  t = ConvTranspose(c, w)  y = Relu(t)}"
    model = parsed(text, w=(4, 4, 3, 3))
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with Server(tmp_path, PYTHONPATH=path) as server:
        detail = _failure(server, model, {"precision": "bf16"}, "unsupported_operator")
        assert detail.startswith("In BF16, TensorRT cannot build the ConvTranspose node 'T'")
        assert "The model builds with 'T' in keep_float." in detail
        server.build(model, {"precision": "bf16", "keep_float": ["T"]})
