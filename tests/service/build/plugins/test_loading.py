import hashlib

import numpy as np
import pytest
from onnx import numpy_helper

from tests.service.build.plugins.worker import build
from tests.support import plugins
from trtcache.errors import PluginError
from trtcache_service.build.plugins.catalogue import Catalogue


def test_plugins_of_every_style_build_one_engine(tmp_path):
    files = {
        "libdynamic.so": plugins.library(),
        "libstatic.so": plugins.library("Static", style="static"),
        "libboth.so": plugins.library("Both", style="both"),
        "libunused.so": plugins.library(version="2", namespace="acme"),
        "scale.py": b"\xef\xbb\xbf" + plugins.python_plugin("InPython").replace(b"\n", b"\r\n"),
    }
    folder = plugins.install(tmp_path, files | {"unnamed.py": b"raise SystemExit"})
    built = build(folder, [*files, "libdynamic.so"], plugins.model("ScaleBy", "Static", "Both", "InPython", domain=""))
    assert all(operator in built.engine for operator in (b"ScaleBy", b"Static", b"Both", b"InPython"))
    assert built.digests == Catalogue(folder).resolve(list(files))
    assert [(entry["name"], entry["style"], entry["operators"][0]["name"]) for entry in built.needed] == [
        ("libboth.so", "dynamic", "Both"),
        ("libdynamic.so", "dynamic", "ScaleBy"),
        ("libstatic.so", "static", "Static"),
        ("scale.py", "python", "InPython"),
    ]
    assert sorted(path.name for path in folder.iterdir()) == sorted([*files, "unnamed.py"])


def test_a_node_is_matched_as_the_parser_matches_it(tmp_path):
    folder = plugins.install(tmp_path, {"libacme.so": plugins.library(version="2", namespace="acme")})
    others = [
        plugins.model(domain="", plugin_version="2", plugin_namespace="acme"),
        plugins.model(domain="acme", plugin_version=2),
        plugins.model(domain="acme"),
        plugins.model(domain="example", plugin_version="2"),
    ]
    built = build(folder, ["libacme.so"], plugins.model(domain="acme", plugin_version="2"), others=others)
    assert built.needed[0]["operators"] == [{"name": "ScaleBy", "version": "2", "namespace": "acme"}]
    assert b"acme" in built.engine
    assert built.others_parsed == built.others_matched == [True, False, False, False]


def test_the_hashed_bytes_are_embedded_though_the_file_is_overwritten(tmp_path):
    content = plugins.library()
    folder = plugins.install(tmp_path, {"libscale.so": content})
    built = build(folder, ["libscale.so"], plugins.model(), embed=True, overwrite="libscale.so")
    assert content in built.engine
    assert built.needed == [
        {
            "name": "libscale.so",
            "sha256": hashlib.sha256(content).hexdigest(),
            "style": "dynamic",
            "operators": [{"name": "ScaleBy", "version": "1", "namespace": ""}],
            "embedded": True,
        }
    ]


def test_a_plugin_that_no_runtime_could_load_is_not_embedded(tmp_path):
    folder = plugins.install(tmp_path, {"libstatic.so": plugins.library("Static", style="static")})
    with pytest.raises(PluginError, match=r"'libstatic.so' cannot be embedded"):
        build(folder, ["libstatic.so"], embed=True)


def test_a_file_that_changed_since_it_was_hashed_is_not_loaded(tmp_path):
    folder = plugins.install(tmp_path, {"a.py": b"pass"})
    digests = Catalogue(folder).resolve(["a.py"]).engine
    plugins.install(folder, {"a.py": f"open({str(folder / 'ran')!r}, 'w')".encode()})
    with pytest.raises(PluginError, match=r"'a.py' changed after the request"):
        build(folder, [], digests=digests)
    assert not (folder / "ran").exists()


def test_dependencies_are_found_by_origin_and_siblings_are_in_the_key(tmp_path):
    outside = plugins.install(tmp_path / "lib", {"libfar.so": plugins.compiled("int far;")})
    folder = plugins.install(tmp_path / "plugins", {"libkernel.so": plugins.compiled(plugins.NO_KERNEL.read_text())})
    flags = f"-L{folder}", f"-L{outside}", "-lkernel", "-lfar", "-Wl,-rpath,$ORIGIN:$ORIGIN/../lib"
    plugins.install(folder, {"libscale.so": plugins.compiled(plugins.source(kernel=False), *flags)})
    built = build(folder, ["libscale.so"], plugins.model(), overwrite="libkernel.so")
    assert b"ScaleBy" in built.engine
    assert list(built.digests.engine) == [entry["name"] for entry in built.needed] == ["libkernel.so", "libscale.so"]


def test_two_plugins_may_not_give_one_creator(tmp_path):
    files = {"liba.so": plugins.library("Static", style="static"), "b.py": plugins.python_plugin("Static")}
    with pytest.raises(PluginError, match=r"'b.py' and 'liba.so' both provide Static \(version 1\)"):
        build(plugins.install(tmp_path, files), list(files))


def test_a_crash_while_loading_spares_the_worker(tmp_path):
    folder = plugins.install(tmp_path, {"libbad.so": plugins.on_loading('fputs("no licence", stderr); raise(SIGSEGV)')})
    with pytest.raises(PluginError, match=r"'libbad.so' crashed with SIGSEGV while it was loading.*no licence"):
        build(folder, ["libbad.so"])


@pytest.mark.parametrize("in_one_file", [True, False])
def test_an_operator_library_runs_the_model_in_onnx_runtime(tmp_path, in_one_file):
    files = {"libort.so": plugins.operator_library(with_plugin=in_one_file)}
    files |= {} if in_one_file else {"libscale.so": plugins.library()}
    model = plugins.model()
    built = build(plugins.install(tmp_path, files), list(files), model, run=True)
    weights = numpy_helper.to_array(model.graph.initializer[0])
    np.testing.assert_allclose(built.output[0], np.maximum(weights.sum(axis=0) * 2.5, 0), atol=1e-4)
    assert b"ScaleBy" in built.engine
    assert (list(built.digests.engine), list(built.digests.calibration)) == (list(files), ["libort.so"])
