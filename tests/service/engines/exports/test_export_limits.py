"""Engines that Triton or ONNX Runtime cannot load, or can use only in part."""

import onnx
import pytest

from tests.service.engines.exports.test_export_files import L4, RTX, as_ort, subject, tensor
from tests.service.engines.exports.test_export_route import unpacked
from tests.support import models, plugins
from tests.support.server import Server, problem, run
from trtcache.errors import InvalidOptionsError
from trtcache_service.engines.exports.triton import triton_config


def plugin(name, style, *, is_used=True):
    """As the first release wrote it."""
    operators = [{"name": "ScaleBy", "version": "1", "namespace": ""}] if is_used else []
    return {"name": name, "sha256": "0" * 64, "style": style, "operators": operators, "embedded": False}


@pytest.mark.parametrize(
    ("needed", "message"),
    [
        ([plugin("a.py", "python")], "'a.py'.*written in Python"),
        ([plugin("b.so", None, is_used=False), plugin("a.so", "dynamic")], "needs 'a.so', which.*embed_plugins"),
        ([plugin("b.so", "static"), plugin("a.so", "dynamic")], "needs 'a.so', which.*Add REGISTER_TENSORRT_PLUGIN"),
    ],
)
def test_triton_gets_no_engine_whose_plugins_it_cannot_register(needed, message):
    with pytest.raises(InvalidOptionsError, match=message):
        triton_config(subject(plugins=needed), "net")


def test_a_library_that_is_only_linked_to_needs_no_registering():
    needed = [plugin("b.so", "dynamic", is_used=False), plugin("a.so", "static")]
    assert 'plugins="b.so;a.so"' in triton_config(subject(plugins=needed), "net")


@pytest.mark.parametrize("target", [L4, RTX])
def test_onnx_runtime_gets_no_engine_with_host_code(target):
    with pytest.raises(InvalidOptionsError, match=r"lean runtime.*without builder\.version_compatible"):
        as_ort(subject(target=target, version_compatible=True), "net")
    with pytest.raises(InvalidOptionsError, match="without embed_plugins"):
        as_ort(subject(target=target, plugins=[plugin("a.so", "dynamic") | {"embedded": True}]), "net")


def test_an_engine_without_its_lean_runtime_is_exported():
    excluded = subject(target=L4, version_compatible=True, exclude_lean_runtime=True)
    assert onnx.load_from_string(as_ort(excluded, "net")).graph.node[0].op_type == "EPContext"


def test_a_version_compatible_engine_for_windows_holds_no_lean_runtime():
    for_windows = subject(target=L4.model_copy(update={"platform": "windows-x86_64"}), version_compatible=True)
    assert onnx.load_from_string(as_ort(for_windows, "net")).graph.node[0].op_type == "EPContext"


@pytest.mark.parametrize("target", [L4, RTX])
def test_the_context_model_says_which_shapes_run_and_how_plugins_load(target):
    needed = [plugin("a.so", "static"), plugin("b.so", "dynamic"), plugin("c.py", "python")]
    it = subject([tensor("x", [-1, 4], [(1, 2), (3, 8)])], target=target, plugins=needed)
    text = onnx.load_from_string(as_ort(it, "net")).doc_string
    assert "first of this engine's 2 profiles, so it takes only 'x' from [1, 4] to [2, 4]." in text
    assert "CDLL('a.so'); TensorRT's get_plugin_registry().load_library('b.so'); import the module 'c.py'" in text


@pytest.mark.parametrize("output", ["out", "out.tar"])
def test_the_command_warns_that_later_profiles_are_lost(server, tmp_path, output):
    profiles = [{"x": {"min": [low, 32], "max": [high, 32]}} for low, high in ((1, 4), (5, 16))]
    record = server.build(models.dense("batch"), {"profiles": profiles})
    result = run("export", record["key"], "--format=ort", "-o", tmp_path / output, "--cache-dir", server.cache)
    assert (result.returncode, "takes only 'x' from [1, 32] to [4, 32]" in result.stderr) == (0, True)


def test_real_plugins_of_each_kind_and_the_remedies(tmp_path):
    files = {"libdynamic.so": plugins.library(), "libboth.so": plugins.library(style="both")}
    folder = plugins.install(tmp_path / "plugins", files)
    with Server(tmp_path, "--plugin-dir", folder) as server:
        unused = server.build(models.dense(), {"plugins": ["libdynamic.so"], "embed_plugins": True})
        refused = server.get(unused, "export", params={"format": "ort"})
        assert "without embed_plugins" in problem(refused, 422, "invalid_options")

        infos = {}
        for name, embed in (("libdynamic.so", False), ("libdynamic.so", True), ("libboth.so", False)):
            record = server.build(plugins.model(), {"plugins": [name], "embed_plugins": embed})
            infos[name, embed] = server.get(record, "info").json()["trtcache"]["plugins"]
        notes = unpacked(server.get(record, "export", params={"format": "ort"}))["model_ctx.txt"]
        assert b"ctypes.CDLL('libboth.so')" in notes

    # Only TensorRT-RTX loads plugins here, so its findings are put into a classic engine's description.
    with pytest.raises(InvalidOptionsError, match="embed_plugins"):
        triton_config(subject(plugins=infos["libdynamic.so", False]), "net")
    assert "version-compatible=true" in triton_config(subject(plugins=infos["libdynamic.so", True]), "net")
    assert 'plugins="libboth.so"' in triton_config(subject(plugins=infos["libboth.so", False]), "net")
