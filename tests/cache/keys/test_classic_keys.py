"""Keys and refusals with classic TensorRT, whose engines belong to a GPU."""

import json
import re

import pytest

from tests.cache.keys.machines import H100, L4, L40S, ORIN, RTX_4070_TI, T4, classic
from tests.cache.keys.specs import AVAILABLE, DIGEST, OTHER_DIGEST, dense, request, spec
from tests.support.paths import CHECKOUT
from trtcache.capabilities import Feature, supports
from trtcache.errors import InvalidOptionsError, TargetUnavailableError
from trtcache.keys.resolve import resolve_calibration
from trtcache.options import BuilderOptions

MODEL = dense(1)
ON_L4 = classic()
NATIVE = {"precision": "int8", "calibration": {"method": "native"}}


def key(available=ON_L4, model=MODEL, data=None, **options):
    return spec(model, options, available, **data or {}).key


def test_the_released_key():
    assert spec(MODEL, available=ON_L4).key_parts["target"] == {
        "backend": "tensorrt",
        "version": "10.16.1.11",
        "compute_capability": ["8.9"],
        "platform": "linux-x86_64",
        "gpu": "NVIDIA L4",
        "sm_count": 58,
        "cuda": 12,
    }
    assert key() == "bde2ef11986725e673fcc6b71477b7c99aabfa91ef23f6c58081df0490405cfc"


def test_another_gpu_cuda_os_or_architecture_is_another_key():
    machines = [ON_L4, classic(L40S), classic(H100), classic(sm_count=29), classic(cuda=13), AVAILABLE]
    machines += [classic(platform="linux-aarch64"), classic(version="10.16.1.12")]
    keys = [*map(key, machines), key(target={"platform": "windows"})]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    ("machine", "target", "lacking"),
    [
        (ON_L4, {"gpu": "L40S"}, "GPU 'L40S'"),
        (classic(L40S), {"gpu": "L4"}, "GPU 'L4'"),
        (classic(RTX_4070_TI), {"gpu": "RTX 4070"}, "GPU 'RTX 4070'"),
        (ON_L4, {"compute_capability": [89, 90]}, "compute capability 9.0"),
        (ON_L4, {"platform": "linux-arm64"}, "platform 'linux-aarch64'"),
        (ON_L4, {"backend": "tensorrt-rtx"}, "backend tensorrt-rtx"),
        (ON_L4, {"hardware_compatibility": "ampere_plus", "compute_capability": 75}, "compute capability 7.5"),
        (classic(T4), {"hardware_compatibility": "ampere_plus"}, "compute capability 8.0 or higher"),
        (classic(version="10.8.0.43"), {"hardware_compatibility": "same_compute_capability"}, "10.9 or later"),
        (classic(version="10.1.0.27"), {"platform": "windows-x86_64"}, "10.2 or later on linux-x86_64"),
        (classic(platform="linux-aarch64"), {"platform": "windows-x86_64"}, "10.2 or later on linux-x86_64"),
        (AVAILABLE, {"platform": "windows-aarch64"}, "platform 'windows-aarch64'"),
        (AVAILABLE, {"hardware_compatibility": "ampere_plus"}, "needs classic TensorRT"),
    ],
)
def test_a_target_that_is_not_here_is_refused_naming_both(machine, target, lacking):
    with pytest.raises(TargetUnavailableError) as caught:
        key(machine, target=target)
    asked, _, offered = caught.value.detail.partition(". It has ")
    assert (lacking in asked, offered.startswith(machine.describe())) == (True, True)
    assert caught.value.extra == {"available": [machine.model_dump()]}


def test_one_rtx_engine_serves_linux_and_windows():
    assert key(AVAILABLE, target={"platform": "windows"}) == key(AVAILABLE)


def test_naming_the_gpu_in_any_spelling_keeps_the_key():
    both = [classic(H100), classic(RTX_4070_TI)]
    spellings = ("NVIDIA GeForce RTX 4070 Ti", "rtx-4070-ti", " RTX4070Ti")
    keys = {key(both, target={"gpu": name}) for name in spellings} | {key(both, target={"compute_capability": 89})}
    assert keys == {key(both[1])}
    with pytest.raises(TargetUnavailableError, match=r"fits several targets: .*H100.*4070"):
        key(both)


def test_a_compatibility_level_stands_in_for_the_gpu():
    same, ampere = ({"hardware_compatibility": level} for level in ("sameComputeCapability", "ampere+"))
    assert key(target=same) == key(classic(L40S), target=same) != key(classic(H100), target=same)
    assert key(target=ampere) == key([classic(T4), classic(H100), ON_L4], target=ampere | {"compute_capability": 86})
    assert len({key(), key(target=same), key(target=ampere)}) == 3


@pytest.mark.parametrize(
    ("machine", "options", "needed"),
    [
        (classic(T4), {"precision": "bf16"}, "compute capability 8.0 or higher"),
        (classic(T4), {"builder": {"sparsity": True}}, "compute capability 8.0 or higher"),
        (classic(version="10.0.1.6"), {"builder": {"weight_streaming": True}}, "classic TensorRT 10.1 or later"),
        (classic(ORIN, version="10.7.0.23"), {"builder": {"dla_core": 0}}, "only for weakly typed networks"),
        (classic(ORIN, version="11.4.0.106"), {"builder": {"dla_core": 0}}, "classic TensorRT 11.4.1 or later"),
        (classic(ORIN, version="11.4.1.2"), {"builder": {"dla_core": 2}}, "Orin has 2 DLA cores"),
        (classic(version="11.4.1.2"), {"builder": {"dla_core": 0}}, "L4 has 0 DLA cores"),
        (classic(version="11.0.0.114"), NATIVE, "classic TensorRT 10.0 or later but before 11.0"),
        (AVAILABLE, NATIVE, "This service has TensorRT-RTX 1.7.1.5 and no GPU"),
        (AVAILABLE, {"builder": {"version_compatible": True}}, "builder.version_compatible needs classic TensorRT."),
        (AVAILABLE, {"builder": {"refit": True}}, "or TensorRT-RTX with a GPU"),
        (AVAILABLE.model_copy(update={"devices": [H100]}), {"builder": {"strip_weights": True}}, "the engine runs on"),
        (ON_L4, {"builder": {"input_formats": {"y": "hwc"}}}, "names 'y', which is no input of the model"),
        (ON_L4, {"builder": {"input_formats": "int8:chw4"}}, "asks for 'x' in int8"),
        (ON_L4, {"builder": {"input_formats": "nhwc"}}, "write a format as TYPE, LAYOUT or TYPE:LAYOUT"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_with_what_it_needs(machine, options, needed):
    with pytest.raises(InvalidOptionsError, match=re.escape(needed)):
        key(machine, data={"calibration_data": DIGEST}, **options)


@pytest.mark.parametrize(
    ("feature", "owner", "name"),
    [
        (Feature.STREAM_WRITER, "Builder", "build_serialized_network_to_stream"),
        (Feature.NATIVE_CALIBRATION, "IBuilderConfig", "int8_calibrator"),
        (Feature.SAME_COMPUTE_CAPABILITY, "HardwareCompatibilityLevel", "SAME_COMPUTE_CAPABILITY"),
        (Feature.AMPERE_PLUS, "HardwareCompatibilityLevel", "AMPERE_PLUS"),
        (Feature.WINDOWS, "RuntimePlatform", "WINDOWS_AMD64"),
        (BuilderOptions.requirements()["weight_streaming"], "ICudaEngine", "weight_streaming_budget_v2"),
        (BuilderOptions.requirements()["strip_weights"], "OnnxParserRefitter", "refit_from_bytes"),
        (Feature.TIMING_CACHE, "ITimingCache", "combine"),
    ],
)
def test_the_table_agrees_with_nvidias_bindings(feature, owner, name):
    api = json.loads((CHECKOUT / "tests/support/test_doubles/tensorrt/api.json").read_text())
    (span,) = (span for span, names in api[owner].items() if name in names.split())
    releases = [f"10.{minor}" for minor in range(17)] + [f"11.{minor}" for minor in range(5)]
    having = [release for release in releases if supports(feature, "tensorrt", f"{release}.0.1", L4)]
    assert f"{having[0]}-{having[-1]}" == span


@pytest.mark.parametrize("option", ["refit", "strip_weights"])
def test_inner_names_count_where_weights_are_given_by_name(option):
    renamed = dense(1, inner="hidden")
    assert key() == key(model=renamed)
    assert key(builder={option: True}) != key(model=renamed, builder={option: True})


def test_formats_and_a_fallback_with_no_effect_keep_the_key():
    idle = {"input_formats": "FP32:chw", "output_formats": {"*": "chw", "y": "linear"}, "gpu_fallback": True}
    assert key(builder=idle, target={"hardware_compatibility": None}) == key()
    assert key(builder={"input_formats": "fp16:chw"}) == key(builder={"input_formats": {"x": "fp16"}})
    assert key(builder={"output_formats": "hwc"}) != key(builder={"output_formats": {"*": "hwc", "y": "chw"}})


def test_data_that_the_gpu_is_checked_on_counts_with_its_limits():
    one, other = ({"validation_data": digest} for digest in (DIGEST, OTHER_DIGEST))
    strict = {"min_cosine": 0.999}
    assert len({key(), key(data=one), key(data=other), key(data=one, accuracy=strict)}) == 4
    assert key(accuracy=strict) == key()
    assert key(data=one, target={"platform": "windows"}) == key(target={"platform": "windows"})


def test_a_gpu_does_not_change_what_an_rtx_engine_is_called():
    with_gpu = AVAILABLE.model_copy(update={"devices": [L4]})
    assert key(with_gpu, data={"validation_data": DIGEST}) == key(AVAILABLE)
    assert spec(MODEL, available=with_gpu).key_parts["target"].keys() == AVAILABLE.model_dump().keys()
    assert list(AVAILABLE.model_dump()) == ["backend", "version", "compute_capability", "platform"]


def test_only_a_native_table_belongs_to_its_tensorrt_and_gpu():
    def table(machine, options):
        alone = resolve_calibration(request(options, calibration_data=DIGEST), MODEL, targets=lambda: [machine])
        assert alone.key == spec(MODEL, options, machine, calibration_data=DIGEST).calibration.key
        return alone.key

    machines = [ON_L4, classic(L40S), classic(version="10.15.1.29")]
    assert len({table(machine, NATIVE) for machine in machines}) == 3
    assert len({table(machine, {"precision": "int8"}) for machine in machines}) == 1
    portable = {"target": {"hardware_compatibility": "ampere_plus", "platform": "windows"}}
    assert table(ON_L4, NATIVE | portable) == table(ON_L4, NATIVE)
    with pytest.raises(TargetUnavailableError, match=r"Name one in target\.gpu"):
        spec(MODEL, NATIVE | portable, machines[:2], calibration_data=DIGEST)
