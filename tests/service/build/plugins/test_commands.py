import json
import shutil
import subprocess
import sys

import onnx
import pytest
from typer.testing import CliRunner

from tests.service.build.plugins.worker import build
from tests.support import plugins
from trtcache_service.cli.commands.plugin import app


def run(*arguments, **environment):
    return CliRunner().invoke(app, list(map(str, arguments)), env=environment, catch_exceptions=False)


def failure(result):
    assert result.exit_code == 1, result.output
    return result.stderr.splitlines()[-1]


@pytest.fixture(autouse=True)
def _in_a_folder_with_an_awkward_name(tmp_path, monkeypatch):
    plugins.require_compiler()
    (tmp_path / "my plugins").mkdir()
    monkeypatch.chdir(tmp_path / "my plugins")


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="nvcc is not installed")
def test_the_example_compiles_with_its_kernel_and_builds_an_engine(tmp_path):
    sources = plugins.EXAMPLE / "scale.cpp", plugins.EXAMPLE / "scale_kernel.cu"
    result = run("build", *sources, "--compute-capability", "8.9")
    assert (result.exit_code, result.stdout) == (0, "libscale.so\n"), result.output
    subprocess.run([sys.executable, plugins.EXAMPLE / "make_model.py", "scale.onnx"], check=True)
    built = build(tmp_path / "my plugins", ["libscale.so"], onnx.load("scale.onnx"), embed=True)
    assert b"ScaleBy" in built.engine
    assert b".nv_fatbin" in built.engine


def test_check_explains_what_build_made(tmp_path):
    plugins.install(tmp_path, {"op.cpp": b"#ifdef WANTED\n" + plugins.source(style="static").encode() + b"#endif"})
    result = run("build", tmp_path / "op.cpp", "-DWANTED", "-o", "out/a.so", TRTCACHE_INCLUDE_DIRS=str(plugins.EXAMPLE))
    assert result.exit_code == 0, result.output
    report = json.loads(run("check", "out/a.so", "--json").stdout)
    assert (report["style"], report["linked_to"], report["problems"]) == ("static", ["TensorRT-RTX 1"], [])
    assert report["operators"] == [{"name": "ScaleBy", "version": "1", "namespace": ""}]
    assert "tensorrt_rtx_libs" in report["libraries"]["libtensorrt_rtx.so.1"]


def test_check_explains_a_bad_library_and_fails(tmp_path):
    plugins.install(tmp_path, {"a.so": plugins.on_loading('fputs("no licence", stderr); raise(SIGSEGV)')})
    result = run("check", tmp_path / "a.so")
    assert failure(result).startswith("error (plugin_error): 'a.so' crashed with SIGSEGV")
    assert "exports getCreators" in result.stdout
    assert "GLIBC_2" in result.stdout
    assert "There is no file" in json.loads(run("check", "absent.so", "--json").stdout)["detail"]


@pytest.mark.parametrize(
    ("name", "text", "flags", "cause"),
    [
        ("a.cpp", "#include <NvInferAbsent.h>", [], "NvInferAbsent.h is missing. TensorRT's wheels hold no headers"),
        ("a.cpp", "void g(); void f() { g(); }", [], "Linking failed."),
        ("a.cpp", "", ["--cxx", "absent++"], "There is no C++ compiler 'absent++'"),
        ("a.cu", "", ["--nvcc", "absent"], "There is no CUDA compiler 'absent'"),
        ("a.cpp", "", ["-I", "."], "are of TensorRT 10, and TensorRT-RTX 1 is installed"),
        ("a.h", "", [], "is not a source"),
        ("a.cpp", "", ["--compute-capability", "ada"], "Give one such as 8.9"),
        ("a.cpp", "", ["-o", "a.cpp"], "is one of the inputs"),
        ("a.cpp", "", ["--backend", "other"], "Give one of tensorrt-rtx, tensorrt"),
    ],
)
def test_a_failed_build_says_why_and_leaves_the_old_library(tmp_path, name, text, flags, cause):
    files = {name: text.encode(), "liba.so": b"old", "NvInferVersion.h": b"#define TRT_MAJOR_ENTERPRISE 10\n"}
    folder = plugins.install(tmp_path / "my plugins", files)
    assert cause in failure(run("build", name, *flags))
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == files
