"""`trtcache doctor --build`, which runs `trtcache build` on a small model in a temporary cache directory."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from trtcache.capabilities import Feature
from trtcache.errors import BuildFailedError, TrtcacheError
from trtcache.record import Failure, Record
from trtcache.store.store import Store
from trtcache.support.checksums import FileDigest
from trtcache.support.temporary import temporary_folder
from trtcache_service.build.host.survey import Survey
from trtcache_service.build.host.targets import available_targets
from trtcache_service.doctor.findings import Finding
from trtcache_service.settings import Settings

_BUILD = (sys.executable, "-P", "-c", "from trtcache_service.cli.main import main; main()", "build")
_INT8 = ("--precision=int8", "--calibration-data=samples.npy", "--min-cosine=0.9")
_MIN_COSINE = 0.9


def check_builds(settings: Settings, survey: Survey | None) -> Iterator[Finding]:
    if survey is None or survey.fault:
        yield Finding("build", "problem", "It was not tried. Mend the problems above first.")
        return
    with ExitStack() as stack:
        try:
            (store := Store(settings.cache_dir)).check_writable()
        except TrtcacheError:
            yield Finding("build", "problem", "It was not tried, as the cache directory cannot be written.")
            return
        # The folder is on the cache's filesystem, so that the build also tests its locks and renames.
        folder = stack.enter_context(store.temporary_folder())
        index = str(stack.enter_context(temporary_folder()))
        write_sample_model(folder)
        targets = available_targets(survey)
        for target in targets:
            flags = [f"--index-dir={index}", f"--backend={target.backend}"]
            flags += [f"--gpus={','.join(str(gpu.index) for gpu in target.devices)}"] if target.devices else []
            where = f" on {target.gpu}" if len(targets) > 1 else ""
            yield _check_build(f"build fp32{where}", folder, flags)
            yield _check_build(f"cache hit{where}", folder, flags, must_hit=True)
            yield _check_build(f"build int8{where}", folder, [*flags, *_INT8])
            if target.has(Feature.NATIVE_CALIBRATION):
                yield _check_build(f"build native{where}", folder, [*flags, *_INT8, "--calibration-method=native"])


def _check_build(check: str, folder: Path, flags: list[str], *, must_hit: bool = False) -> Finding:
    try:
        record = _build(folder, flags)
    except TrtcacheError as error:
        return Finding(check, "problem", f"{error.code}: {error.detail}")
    assert record.engine is not None
    if FileDigest.of_file(folder / "model.engine").sha256 != record.engine.sha256:
        return Finding(check, "problem", "The engine that came back is not the one built. Check the disk.")
    if must_hit:
        if not record.cached:
            return Finding(check, "problem", "The same request was built again. Choose another --cache-dir.")
        return Finding(check, "ok", "The same request was served from the cache")
    detail = f"{record.engine.size:,} bytes in {record.build_seconds:.1f} s"
    if record.accuracy is None or (on_gpu := record.accuracy.gpu) is None:
        return Finding(check, "ok", f"{detail}; not loaded or run, for want of a GPU")
    if on_gpu.cosine is None or on_gpu.cosine < _MIN_COSINE:
        remedy = "The engine does not follow its model; reinstall TensorRT and the driver."
        return Finding(check, "problem", " ".join([f"{on_gpu.summary()}.", remedy, *record.warnings]))
    return Finding(check, "ok", f"{detail}. {on_gpu.summary()}")


def _build(folder: Path, flags: list[str]) -> Record:
    # TRTCACHE_* variables are dropped, as they could send the build to a server or its result to a bucket.
    environment = {name: value for name, value in os.environ.items() if not name.upper().startswith("TRTCACHE_")}
    command = [*_BUILD, "model.onnx", "--json", "--output=model.engine", "--cache-dir=cache", *flags]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
    try:
        members = json.loads(result.stdout)
    except ValueError:
        raise BuildFailedError(f"`trtcache build` gave no answer: {result.stderr[-500:].strip()}") from None
    if result.returncode != 0:
        raise Failure(**members).to_error()
    return Record(**members)


def write_sample_model(folder: Path) -> None:
    import numpy as np
    import onnx
    from onnx import helper, numpy_helper

    random = np.random.default_rng(0)
    nodes = [
        helper.make_node("Conv", ["x", "first"], ["a"], name="first"),
        helper.make_node("Relu", ["a"], ["b"], name="relu"),
        helper.make_node("Conv", ["b", "second"], ["y"], name="second"),
    ]
    weights = [
        numpy_helper.from_array(random.standard_normal((32, 32, 3, 3), np.float32) / 16, name)
        for name in ("first", "second")
    ]
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 32, size, size])
        for name, size in (("x", 16), ("y", 12))
    )
    graph = helper.make_graph(nodes, "doctor", [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "model.onnx")
    np.save(folder / "samples.npy", random.standard_normal((8, 32, 16, 16), np.float32))
