import hashlib
import io
import os
import random
import re
from pathlib import Path

import pytest

from tests.support import plugins
from trtcache.errors import BuildFailedError, PluginError, UnsupportedOperatorError
from trtcache.keys.specs import PluginDigests
from trtcache.target import Target
from trtcache_service.build.plugins import catalogue, files, probe
from trtcache_service.build.plugins.catalogue import Catalogue
from trtcache_service.build.plugins.installed import Release
from trtcache_service.build.plugins.linking import check_links

RTX = Target(backend="tensorrt-rtx", version="1.7", compute_capability=[], platform="linux-x86_64")


def calls_of(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


def test_a_file_is_hashed_again_only_when_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SETTLE_SECONDS", 0)
    reads = calls_of(monkeypatch, files, "describe")
    content = plugins.library()
    known = Catalogue(plugins.install(tmp_path, {"libscale.so": content}))
    expected = PluginDigests({"libscale.so": hashlib.sha256(content).hexdigest()})
    assert known.resolve(["libscale.so"]) == known.resolve(["libscale.so"] * 2) == expected
    assert len(reads) == 1

    path = tmp_path / "libscale.so"
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(plugins.with_a_changed_byte(content))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert known.resolve(["libscale.so"]) != expected


def test_a_file_that_has_just_changed_is_not_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SETTLE_SECONDS", 3600)
    reads = calls_of(monkeypatch, files, "describe")
    known = Catalogue(plugins.install(tmp_path, {"a.py": b""}))
    assert known.resolve(["a.py"]) == known.resolve(["a.py"])
    assert len(reads) == 2


def test_no_directory_matters_only_if_a_plugin_is_named(tmp_path):
    assert (Catalogue(None).resolve([]), Catalogue(None).items(RTX)) == (PluginDigests(), [])
    with pytest.raises(PluginError, match="TRTCACHE_PLUGIN_DIR"):
        Catalogue(None).resolve(["a.so"])
    with pytest.raises(PluginError, match="absent' cannot be read: No such file"):
        Catalogue(tmp_path / "absent").resolve(["a.so"])


@pytest.mark.parametrize("name", ["scale", "Scale.PY", "../scale.py", "./scale.py", "sub/scale.py", "scale.py\0"])
def test_a_name_is_never_a_path_and_a_wrong_one_gets_the_nearest(tmp_path, name):
    for folder in (tmp_path, tmp_path / "plugins", tmp_path / "plugins" / "sub"):
        plugins.install(folder, {"scale.py": b"", ".hidden.py": b"", "notes.txt": b""})
    os.mkfifo(tmp_path / "plugins" / "pipe.so")
    with pytest.raises(PluginError, match=r"Did you mean 'scale.py'\? It has scale.py\. "):
        Catalogue(tmp_path / "plugins").resolve([name])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda _: b"", "it is empty"),
        (lambda _: b"int main() {}", "not an ELF file"),
        (lambda _: b"MZ\x90", "a Windows library"),
        (lambda whole: whole[:30], "truncated"),
        (lambda whole: whole[: len(whole) // 2], "truncated"),
        (lambda whole: whole[:-1], "truncated"),
        (lambda whole: whole[:18] + (243).to_bytes(2, "little") + whole[20:], "architecture 64-bit RISC-V"),
        (lambda _: plugins.compiled("int x;", "-c"), "an object file"),
        (lambda _: Path("/bin/sh").read_bytes(), "a program"),
        (lambda _: plugins.compiled("int far;"), "gives no plugin creators.*getCreators"),
    ],
)
def test_what_is_no_plugin_is_refused_unloaded(tmp_path, spoil, cause):
    plugins.install(tmp_path, {"libbad.so": spoil(plugins.library())})
    with pytest.raises(PluginError, match=f"'libbad.so'.*{cause}"):
        Catalogue(tmp_path).resolve(["libbad.so"])


def test_damage_is_a_fault_and_never_an_exception():
    whole, chance, faults = plugins.library(), random.Random(1), 0
    for _ in range(60):
        damaged = bytearray(whole)
        for _ in range(8):
            damaged[chance.choice([chance.randrange(700), -chance.randrange(2000)])] = chance.randrange(256)
        faults += files.describe(io.BytesIO(damaged), "a.so").fault is not None
    assert 0 < faults < 60


def linked_to(folder, soname, *flags):
    """A library that needs `soname`, which is left in folder/deps."""
    plugins.install(folder / "deps", {soname: plugins.compiled("int far;", f"-Wl,-soname,{soname}")})
    plugins.install(folder, {"libuser.so": plugins.compiled("int near;", folder / "deps" / soname, *flags)})
    return folder / "libuser.so"


def test_a_dependency_is_sought_where_the_loader_seeks_it(tmp_path, monkeypatch):
    release, path = Release("tensorrt-rtx", 1), linked_to(tmp_path, "libhelper.so.3")
    with pytest.raises(PluginError, match=r"'libuser.so' needs libhelper.so.3, which the loader cannot find"):
        check_links(path, release)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"/absent:{tmp_path / 'deps'}")
    assert check_links(path, release)["libhelper.so.3"] == str(tmp_path / "deps" / "libhelper.so.3")


@pytest.mark.parametrize(("tags", "inherited"), [("--disable-new-dtags", True), ("--enable-new-dtags", False)])
def test_rpath_serves_the_dependencies_of_dependencies_and_runpath_does_not(tmp_path, tags, inherited):
    linked_to(tmp_path, "libhelper.so.3")
    top = plugins.compiled("int top;", f"-L{tmp_path}", "-luser", f"-Wl,{tags},-rpath,$ORIGIN:${{ORIGIN}}/deps")
    path, release = plugins.install(tmp_path, {"libtop.so": top}) / "libtop.so", Release("tensorrt-rtx", 1)
    if inherited:
        assert "libhelper.so.3" in check_links(path, release)
    else:
        with pytest.raises(PluginError, match=r"'libuser.so', which 'libtop.so' needs, needs libhelper.so.3"):
            check_links(path, release)


def test_a_library_for_another_tensorrt_is_refused(tmp_path):
    path = linked_to(tmp_path, "libnvinfer.so.10", "-Wl,-rpath,$ORIGIN/deps")
    assert "libnvinfer.so.10" in check_links(path, Release("tensorrt", 10))
    for builder, title in ((Release("tensorrt", 11), "TensorRT 11"), (Release("tensorrt-rtx", 1), "TensorRT-RTX 1")):
        with pytest.raises(PluginError, match=rf"linked to TensorRT 10 \(libnvinfer.so.10\).*builder is {title}\."):
            check_links(path, builder)


@pytest.mark.parametrize(
    ("family", "old", "new"), [("GLIBC", "2.", "9."), ("GLIBCXX", "3.", "9."), ("CXXABI", "1.", "9.")]
)
def test_a_library_from_a_newer_system_is_refused(tmp_path, family, old, new):
    content = plugins.library().replace(f"{family}_{old}".encode(), f"{family}_{new}".encode())
    with pytest.raises(PluginError, match=f"needs {family}_{new}.* goes up to {family}_{old}"):
        check_links(plugins.install(tmp_path, {"libnew.so": content}) / "libnew.so", Release("tensorrt-rtx", 1))


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("a.so", lambda: plugins.on_loading("_exit(0)"), "ended the process with status 0"),
        ("a.so", lambda: plugins.on_loading(""), "not setLoggerFinder"),
        ("a.so", lambda: plugins.compiled(plugins.source(kernel=False)), "undefined symbol: .*launchScale"),
        ("a.so", lambda: plugins.library()[:9000], "truncated"),
        ("a.py", lambda: b"\nimport absent_module", "ModuleNotFoundError at line 2.*absent_module"),
        ("a.so", lambda: plugins.library("ROIAlign_TRT", version="2", style="static"), "TensorRT has already"),
        ("a.py", lambda: b"x = 1", "gives no plugin creators.*register_creator"),
    ],
)
def test_the_listing_says_why_a_plugin_fails(tmp_path, name, make, cause):
    (item,) = Catalogue(plugins.install(tmp_path, {name: make()})).items(RTX)
    assert re.match(f"'{name}'.*{cause}", " ".join(item.problems))


def test_a_hang_is_cut_short_and_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "PROBE_SECONDS", 1)
    probes = calls_of(monkeypatch, catalogue, "probe")
    known = Catalogue(plugins.install(tmp_path, {"slow.py": b"import signal; signal.pause()"}))
    assert known.items(RTX) == known.items(RTX)
    assert known.items(RTX)[0].problems[0].startswith("'slow.py' hung for 1 second")
    assert len(probes) == 1


def test_an_unknown_operator_gets_the_name_of_its_plugin(tmp_path, monkeypatch):
    probes = calls_of(monkeypatch, catalogue, "probe")
    known = Catalogue(plugins.install(tmp_path, {"libscale.so": plugins.library()}))
    error = UnsupportedOperatorError("No.", nodes=[{"operator": "ScaleBy"}])
    hinted = known.with_hint(error, [], RTX)
    assert hinted.detail.startswith("No. The plugin 'libscale.so' provides ScaleBy (version 1): name it")
    assert hinted.extra == {"nodes": [{"operator": "ScaleBy"}], "plugins": ["libscale.so"]}
    assert "plugin_version" in known.with_hint(error, ["libscale.so"], RTX).detail
    for other in (UnsupportedOperatorError("No.", nodes=[{"operator": "Det"}]), BuildFailedError("No.")):
        assert known.with_hint(other, [], RTX) is other
    assert Catalogue(tmp_path / "absent").with_hint(error, [], RTX) is error
    assert len(probes) == 1
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()

    plugins.install(tmp_path, {"libscale.so": plugins.library("Static", style="static")})
    assert [operator.name for operator in known.items(RTX)[0].operators] == ["Static"]
