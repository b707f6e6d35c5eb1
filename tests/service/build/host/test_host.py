"""What a host reports of its machine, and what `trtcache doctor` makes of it."""

import subprocess

import pytest

from tests.support.machine import L4, TEN, V100, doctor
from tests.support.server import eventually
from trtcache.errors import UnavailableError
from trtcache.node.library import cuda_major, library_version
from trtcache_service.build.host import targets as host
from trtcache_service.build.host.targets import Host


@pytest.fixture(autouse=True)
def _on_the_machine(machine, monkeypatch):
    for name, value in machine.environment.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("state", "gpus", "message"),
    [
        ({"fault": "no driver"}, (), "The NVIDIA driver is missing"),
        ({"fault": "driver crash"}, (), "the GPU's driver failed: Aborted"),
        ({"driver": 11080}, (), "up to 11.8, but classic TensorRT 10.16.1.11 is made for CUDA 12. Upgrade the driver"),
        ({"gpus": [V100]}, (), r"needs compute capability 7.5 or higher: there is Tesla V100-SXM2-16GB \(7.0\)"),
        ({"version": "9.3.0.1"}, (), "trtcache needs 10.0 or later"),
        ({}, (0, 3), "TRTCACHE_GPUS names GPU 3, but CUDA finds 1"),
    ],
)
def test_a_machine_that_cannot_build_says_why(machine, state, gpus, message):
    machine.become(**state)
    with pytest.raises(UnavailableError, match=message):
        Host(None, gpus).targets()


def test_like_gpus_share_a_target_and_one_that_is_too_old_has_none(machine):
    machine.become(TEN, [L4, V100, L4])
    (target,) = Host(None, ()).targets()
    assert [gpu.index for gpu in target.devices] == [0, 2]


def test_a_gpu_that_stops_answering_is_noticed_with_no_build(machine, monkeypatch):
    machine.become()
    watched = Host(None, ())
    watched.targets()
    machine.become(gpus=[], noticed=False)
    monkeypatch.setattr(host, "_GPU_SECONDS", 0)

    def fault():
        try:
            watched.targets()
        except UnavailableError as error:
            return error.detail

    assert "does not answer" in eventually(fault)


def test_rtx_can_be_chosen_beside_classic_and_sees_the_gpus(machine):
    machine.become(driver=13040)
    (target,) = Host("tensorrt-rtx", ()).targets()
    assert (target.backend, target.gpu, [gpu.name for gpu in target.devices]) == ("tensorrt-rtx", None, ["NVIDIA L4"])


def test_the_cuda_of_a_library_comes_from_its_wheel_or_else_its_compiler(tmp_path):
    (library := tmp_path / "tensorrt_libs" / "libnvinfer.so.10").parent.mkdir()
    library.write_bytes(b"\0nothing\0")
    assert cuda_major(library) is None
    library.write_bytes(b"\0Cuda compilation tools, release 12.9, V12.9.86\0")
    assert cuda_major(library) == 12
    (tmp_path / "tensorrt_cu13_libs-10.16.1.11.dist-info").mkdir()
    assert cuda_major(library) == 13


@pytest.mark.parametrize(("whole", "version"), [(8601, "8.6.1"), (100001, "10.0.1")])
def test_a_library_with_one_number_for_its_version(tmp_path, whole, version):
    source = f"int getInferLibVersion(void) {{ return {whole}; }}".encode()
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", tmp_path / "old.so"], input=source, check=True)
    assert library_version(tmp_path / "old.so") == version


def test_doctor_gives_a_remedy_for_each_problem(machine, tmp_path):
    machine.become(fault="no driver")
    (tmp_path / "file").touch()
    status, findings = doctor("--build", "--cache-dir", tmp_path / "file" / "cache")
    problems = {check: it["detail"] for check, it in findings.items() if it["status"] == "problem"}
    assert (status, list(problems)) == (1, ["GPU", "cache directory", "build"])
    assert "driver is missing" in problems["GPU"]
    assert "--cache-dir" in problems["cache directory"]
    assert "classic TensorRT 10.16.1.11" in findings["TensorRT"]["detail"]


def test_doctor_finds_no_problem_in_rtx_with_no_gpu(machine, tmp_path):
    machine.become(gpus=[])
    status, findings = doctor("--backend", "tensorrt-rtx", "--cache-dir", tmp_path)
    assert (status, findings["GPU"]["status"], findings["TensorRT"]["status"]) == (0, "note", "ok")
    assert "builder.refit" in findings["options"]["detail"]
