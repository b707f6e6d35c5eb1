import io
import os
import tarfile
import tracemalloc

import onnx
import onnxruntime
import pytest

from tests.service.engines.exports.schema import described, parse_config
from trtcache.errors import InvalidOptionsError, TargetUnavailableError, UnavailableError
from trtcache.options import BuilderOptions
from trtcache.target import Target
from trtcache_service.engines.exports.archive import Export
from trtcache_service.engines.exports.engine_description import EngineDescription
from trtcache_service.engines.exports.ort import context_model
from trtcache_service.engines.exports.triton import triton_config
from trtcache_service.engines.files import OpenFile

L4 = Target(backend="tensorrt", version="10.16.1.11", compute_capability=["8.9"], platform="linux-x86_64", gpu="L4")
AMPERE = L4.model_copy(update={"gpu": None, "compute_capability": [], "hardware_compatibility": "ampere_plus"})
RTX = Target(backend="tensorrt-rtx", version="1.7.1.116", compute_capability=[], platform="linux-x86_64")
ODD_NAMES = ['a"} platform: "x', "line\nbreak # \\n\\", "größe:0 图", "\x1f7'"]


def tensor(name, dims, batches=((1, 8),), *, dtype="Float", layout="Row major linear FP32", is_shape=False):
    ranges = [[[size if it < 0 else it for it in dims] for size in pair] for pair in batches]
    profiles = [{"MinShape": low, "MaxShape": high, "Format": layout} for low, high in ranges]
    return {
        "Name": name,
        "DataType": dtype,
        "Dimensions": dims,
        "IsShapeInferenceIO": is_shape,
        "ProfileInfo": profiles,
    }


def subject(inputs=None, outputs=None, target=L4, plugins=(), **builder):
    tensors = [it | {"IOMode": "Input"} for it in inputs or [tensor("x", [-1, 4])]]
    tensors += [it | {"IOMode": "Output"} for it in outputs or [tensor("y", [-1, 2])]]
    info = {"I/O Tensors": tensors, "trtcache": {"plugins": plugins}}
    return EngineDescription.of("ab" * 32, target, BuilderOptions(**builder), info)


def config_of(*tensors, batching=True, **members):
    return parse_config(triton_config(subject(*tensors, **members), "net", batching=batching))


@pytest.mark.parametrize(
    ("inputs", "output_dims", "largest"),
    [
        ([tensor("x", [-1, 4])], [-1, 2], 8),
        ([tensor("x", [-1, 4], [(9, 32), (1, 8)])], [-1, 2], 32),
        ([tensor("x", [-1, 4], [(1, 1), (8, 8)])], [-1, 2], 0),
        ([tensor("x", [-1, 4], [(4, 8)])], [-1, 2], 0),
        ([tensor("x", [1, 4])], [1, 2], 0),
        ([tensor("x", [-1, 4])], [5, 2], 0),
        ([tensor("x", [-1, 4]), tensor("table", [7, 4])], [-1, 2], 0),
        ([tensor("x", [-1, 4]), tensor("edges", [-1, 2], [(1, 500)])], [-1, 2], 0),
    ],
)
def test_triton_batches_only_where_every_size_of_batch_can_run(inputs, output_dims, largest):
    config = config_of(inputs, [tensor("y", output_dims)])
    assert (config.name, config.platform, config.max_batch_size) == ("net", "tensorrt_plan", largest)
    full = [it["Dimensions"] for it in inputs] + [output_dims]
    assert [list(it.dims) for it in [*config.input, *config.output]] == [dims[bool(largest) :] for dims in full]


def test_triton_batches_can_be_turned_off():
    config = config_of(batching=False)
    assert (config.max_batch_size, described(config.input)) == (0, [("x", "TYPE_FP32", [-1, 4])])


def test_a_tensor_that_is_only_its_batch_is_reshaped():
    (output,) = config_of(None, [tensor("label", [-1], dtype="Int64")]).output
    assert described([output]) == [("label", "TYPE_INT64", [1])]
    assert (output.HasField("reshape"), list(output.reshape.shape)) == (True, [])


def test_shape_tensors_layouts_profiles_and_the_dla_are_declared():
    batches = [(1, 4), (5, 8)]
    x = tensor("x", [-1, 8, 2, 2], batches, dtype="Half", layout="Eight channel FP16 format (kHWC8)")
    config = config_of([x, tensor("size", [2], batches, dtype="Int64", is_shape=True)], dla_core=1)
    assert [(it.is_shape_tensor, it.is_non_linear_format_io) for it in config.input] == [(False, True), (True, False)]
    (group,) = config.instance_group
    assert (config.max_batch_size, list(group.profile), group.secondary_devices[0].device_id) == (0, ["0", "1"], 1)
    assert not config_of().instance_group


def test_the_config_says_what_triton_must_be_started_with():
    assert "--backend-config" not in triton_config(subject(), "net")
    plugins = [{"name": "lib\na.so", "style": "static", "embedded": False}, {"name": "libb.so", "embedded": True}]
    text = triton_config(subject(plugins=plugins), "net")
    assert ("version-compatible=true" in text, 'plugins="lib\\na.so"' in text) == (True, True)
    assert parse_config(text) == config_of()


def test_names_stay_text():
    odd = subject([tensor(name, [-1, 4]) for name in ODD_NAMES])
    config = parse_config(triton_config(odd, "net"))
    assert ([it.name for it in config.input], config.platform) == (ODD_NAMES, "tensorrt_plan")
    assert list(onnx.load_from_string(context_model(odd, "net", "a.engine")).graph.node[0].input) == ODD_NAMES


def as_ort(it, name):
    return context_model(it, name, "a.engine")


@pytest.mark.parametrize(
    ("export", "members", "message"),
    [
        (triton_config, {"inputs": [tensor("k", [])]}, "'k' is a scalar"),
        (triton_config, {"outputs": [tensor("none", [-1, 0])]}, "'none' is empty"),
        (triton_config, {"inputs": [tensor("x", [4], dtype="FP8")]}, "type FP8"),
        (triton_config, {"strip_weights": True}, "no weights"),
        (as_ort, {"strip_weights": True}, "no weights"),
        (as_ort, {"inputs": [tensor("x", [4], dtype="Int4")]}, "type Int4"),
        (as_ort, {"inputs": [tensor("x", [1, 8, 2, 2], layout="kCHW2")]}, "linear layout"),
        (as_ort, {"inputs": [tensor("x", [1, 8, 2, 2], layout="kDLA_LINEAR")]}, "linear layout"),
    ],
)
def test_what_the_runtime_cannot_load_is_refused(export, members, message):
    with pytest.raises(InvalidOptionsError, match=message):
        export(subject(**members), "net")


def test_triton_gets_no_rtx_engine():
    with pytest.raises(TargetUnavailableError, match=r"TensorRT-RTX 1\.7\.1\.116.*only engines of classic"):
        triton_config(subject(target=RTX), "net")


@pytest.mark.parametrize(
    ("target", "provider", "architecture"),
    [
        (L4, "TensorrtExecutionProvider", b"89"),
        (AMPERE, "TensorrtExecutionProvider", b"80+"),
        (RTX, "NvTensorRTRTXExecutionProvider", None),
        (RTX.model_copy(update={"compute_capability": ["12.0"]}), "NvTensorRTRTXExecutionProvider", b"120"),
    ],
)
def test_the_context_model_names_the_provider_that_fits(target, provider, architecture):
    types = ("Float", "Half", "BFloat16", "Int8", "UInt8", "Int32", "Int64", "Bool")
    inputs = [tensor(dtype, [-1, 4], dtype=dtype) for dtype in types]
    data = as_ort(subject(inputs, [tensor("y", [])], target), "net")
    model = onnx.load_from_string(data)
    onnx.checker.check_model(model, full_check=True)
    attributes = {it.name: onnx.helper.get_attribute_value(it) for it in model.graph.node[0].attribute}
    assert (attributes["source"].decode(), attributes.get("hardware_architecture")) == (provider, architecture)
    assert (attributes["embed_mode"], attributes["ep_cache_context"]) == (0, b"a.engine")
    # ONNX Runtime holds the node against its own schema before it looks for a kernel, which the CPU lacks.
    with pytest.raises(Exception, match=r"NOT_IMPLEMENTED.*kernel for com.microsoft.EPContext"):
        onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])


def export_of(path):
    return Export(
        "a.tar",
        {f"{'n' * 128}/config.pbtxt": b"text"},
        {f"{'n' * 128}/1/model.plan": OpenFile(path.open("rb"), "e")},
        7,
    )


@pytest.mark.parametrize("size", [512, (1 << 20) + 1])
def test_the_tar_is_whole_and_of_the_stated_size(tmp_path, size):
    (tmp_path / "e").write_bytes(engine := os.urandom(size))
    with export_of(tmp_path / "e") as export:
        data = b"".join(export.chunks())
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        files = {it.name[128:]: it.isdir() or tar.extractfile(it).read() for it in tar}
    assert files == {"": True, "/1": True, "/config.pbtxt": b"text", "/1/model.plan": engine}
    assert len(data) == export.size


def test_memory_does_not_grow_with_the_engine(tmp_path):
    with (tmp_path / "e").open("wb") as file:
        file.truncate(64 << 20)
    tracemalloc.start()
    with export_of(tmp_path / "e") as export:
        size = sum(map(len, export.chunks()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (size > 64 << 20, peak < 4 << 20) == (True, True)


def test_an_engine_that_changes_breaks_the_tar_off(tmp_path):
    (tmp_path / "e").write_bytes(bytes(3 << 20))
    with export_of(tmp_path / "e") as export:
        chunks = export.chunks()
        next(chunks), next(chunks)
        os.truncate(tmp_path / "e", 1 << 20)
        with pytest.raises(UnavailableError, match="changed on the disk"):
            next(chunks)
