"""What gives a new engine key, and what does not."""

import pytest

from tests.cache.graph.models import quantized, summary_of
from tests.cache.keys.machines import ORIN, classic
from tests.cache.keys.specs import AVAILABLE, OTHER_DIGEST, PROFILES, dense, spec
from trtcache.errors import TargetUnavailableError
from trtcache.options import BuilderOptions, Options

MODEL = dense()
BUILDER_CHANGES = {"optimization_level": 4, "workspace_mib": 0, "tf32": False, "sparsity": True}
BUILDER_CHANGES |= {"weight_streaming": True, "input_formats": {"x": "fp16"}, "output_formats": {"y": "fp16"}}
CLASSIC_CHANGES = {"version_compatible": True, "refit": True, "strip_weights": True, "dla_core": 0}


def key(options=None, model=MODEL, **more):
    return spec(model, {"profiles": PROFILES} | (options or {}), **more).key


def test_each_option_changed_alone_gives_its_own_key():
    bounds = PROFILES[0]["x"]
    changes = [
        {},
        *({"builder": {name: value}} for name, value in BUILDER_CHANGES.items()),
        {"builder": {"workspace_mib": 1}},
        *({"profiles": [{"x": bounds | {name: [size, 4]}}]} for name, size in (("min", 0), ("opt", 3), ("max", 9))),
        {"profiles": [*PROFILES, {"x": [1, 4]}]},
        {"profiles": [{"x": [1, 4]}, *PROFILES]},
        *({"target": {"compute_capability": it}} for it in ("8.6", "8.9", ["8.6", "8.9"])),
    ]
    assert len(set(map(key, changes))) == len(changes)


def test_each_builder_option_gives_its_own_key_with_classic_tensorrt():
    changes = [{}, *({name: value} for name, value in (BUILDER_CHANGES | CLASSIC_CHANGES).items())]
    changes.append({"dla_core": 0, "gpu_fallback": True})
    changes += [{"version_compatible": True, "exclude_lean_runtime": True}, {"tactic_shared_memory": 1}]
    changes += [{name: 1} for name in ("max_aux_streams", "max_tactics", "tiling_optimization_level")]
    changes += [{"l2_limit_for_tiling": 1}, {"tactic_sources": "-jit_convolutions"}, {"direct_io": True}]
    changes += [
        {name: True} for name in ("distributive_independence", "aliased_plugin_io", "runtime_activation_resize")
    ]
    assert set().union(*changes) == BuilderOptions.model_fields.keys()
    orin = classic(ORIN, version="11.4.1.2")
    assert len({key({"builder": builder}, available=orin) for builder in changes}) == len(changes)


def test_a_weight_counts_and_inner_names_do_not():
    assert key() == key(model=dense("rows", inner="hidden")) != key(model=dense(gain=2))


@pytest.mark.parametrize(
    "machine",
    [{"version": "1.7.1.6"}, {"backend": "tensorrt"}, {"platform": "linux-aarch64"}, {"platform": "windows-x86_64"}],
)
def test_another_library_or_platform_gives_another_key(machine):
    assert key(available=AVAILABLE.model_copy(update=machine)) != key()


@pytest.mark.parametrize(
    "options",
    [
        Options().model_dump(exclude={"profiles"}),
        {"Precision": " FP32 ", "BUILDER": {"TF32": True}},
        {"target": {"backend": "TensorRT-RTX", "platform": "Linux-x86_64", "version": "1.7"}},
        {"target": {"version": "1.7.1.5", "compute_capability": None}},
        {"labels": {"team": "vision"}},
        {"debug": {"log_level": "verbose"}},
        {"use_static_engine": False},
        {"inspector_serialize": False},
        {"calibration": {"method": "minmax", "batch_size": 8}},
    ],
)
def test_options_with_no_effect_on_the_engine_keep_the_key(options):
    assert key(options) == key()


def test_files_that_are_not_read_keep_the_key():
    assert key(calibration_data=OTHER_DIGEST, external_data={"idle.bin": OTHER_DIGEST}) == key()


def test_the_order_of_fields_does_not_count():
    backwards = {
        "builder": dict(reversed(BUILDER_CHANGES.items())),
        "profiles": [{"x": dict(reversed(PROFILES[0]["x"].items()))}],
    }
    assert spec(MODEL, backwards).key == key({"builder": BUILDER_CHANGES})


@pytest.mark.parametrize(
    "spellings",
    [["8.9", 8.9, "89", 89, "sm_89", "SM89", ["8.9", 89]], [["8.6", "12.0"], [120, "sm_86"], [12.0, 8.6]]],
)
def test_the_spelling_of_a_compute_capability_does_not_count(spellings):
    assert len({key({"target": {"compute_capability": it}}) for it in spellings}) == 1


@pytest.mark.parametrize(
    ("target", "wanted"),
    [
        ({"compute_capability": [89, 75]}, "compute capability 7.5"),
        ({"backend": "tensorrt"}, "backend tensorrt"),
        ({"platform": "linux-aarch64"}, "platform 'linux-aarch64'"),
        ({"version": "1.7.10"}, "version '1.7.10'"),
        ({"version": "1.7.1.55"}, "version '1.7.1.55'"),
        ({"gpu": "L4"}, "GPU 'L4'"),
    ],
)
def test_another_target_is_refused_naming_both(target, wanted):
    with pytest.raises(TargetUnavailableError) as caught:
        key({"target": target})
    assert f"cannot build for {wanted}" in caught.value.detail
    assert "tensorrt-rtx 1.7.1.5 on linux-x86_64, for compute capabilities 8.6, 8.9, 12.0" in caught.value.detail
    assert caught.value.extra == {"available": [AVAILABLE.model_dump()]}


def test_a_table_read_from_the_model_is_shared_by_its_engines():
    summary = summary_of(quantized())
    one, other = spec(summary), spec(summary, {"builder": {"tf32": False}, "target": {"compute_capability": 89}})
    assert (one.precision, one.calibration.method) == ("int8", "qdq")
    assert one.calibration.key == other.calibration.key
    assert one.key != other.key
