"""Every option is in the key, unless its field says why not."""

from dataclasses import replace

import pytest

from tests.cache.keys.machines import H100, L4, ORIN, classic
from tests.cache.keys.specs import AVAILABLE, DIGEST, PROFILES, dense
from trtcache.graph.summary import Selection
from trtcache.keys.misses import differences
from trtcache.keys.resolve import resolve_build
from trtcache.keys.specs import PluginDigests
from trtcache.options import CalibrationOptions, Options
from trtcache.request import BuildRequest
from trtcache.section import NotInKey, Section

_INT8 = {"precision": "int8"}
_SERVICE = [classic(ORIN, version="11.4.1.1")]
_TWO_KINDS = {
    "target.backend": [AVAILABLE, classic()],
    "target.compute_capability": [AVAILABLE],
    "target.version": [classic(), classic(version="11.0.0.1")],
    "target.gpu": [classic(L4), classic(H100)],
}
# For each option: two values, and the other options without which it has no effect. A switch needs no row.
_EXAMPLES = {
    "precision": ("fp32", "fp16", {}),
    "remainder": ("fp32", "fp16", _INT8),
    "profiles": (PROFILES, PROFILES * 2, {}),
    "dims": ({"batch": 1}, {"batch": 2}, {"profiles": []}),
    "keep_float": ([], ["a"], _INT8),
    "plugins": ([], ["a.so"], {}),
    "embed_plugins": (False, True, {"plugins": ["a.so"]}),
    "partition_min_nodes": (3, 4, {"partition": True}),
    "labels": ({}, {"a": "1"}, {}),
    "debug.log_level": ("info", "error", {}),
    "calibration.method": ("entropy", "mse", _INT8),
    "calibration.percentile": (99.99, 99, _INT8 | {"calibration.method": "percentile"}),
    "calibration.batch_size": (1, 2, _INT8),
    "calibration.preprocess.size": (None, 8, _INT8),
    "calibration.preprocess.resize": ("stretch", "crop", _INT8),
    "calibration.preprocess.shorter_side": (None, 9, _INT8 | {"calibration.preprocess.resize": "crop"}),
    "calibration.preprocess.pad_value": (114, 0, _INT8 | {"calibration.preprocess.resize": "letterbox"}),
    "calibration.preprocess.interpolation": ("bilinear", "area", _INT8),
    "calibration.preprocess.channel_order": ("rgb", "bgr", _INT8),
    "calibration.preprocess.layout": (None, "nhwc", _INT8),
    "calibration.preprocess.scale": (None, 1, _INT8),
    "calibration.preprocess.mean": (0, 1, _INT8),
    "calibration.preprocess.std": (1, 2, _INT8),
    "quantization.smoothing": (True, False, _INT8),
    "quantization.block_size": (64, 32, {"precision": "int4"}),
    "accuracy.min_cosine": (0.99, None, _INT8),
    "accuracy.min_top1_agreement": (None, 0.5, _INT8),
    "accuracy.on_miss": ("repair", "warn", _INT8),
    "target.backend": ("tensorrt", "tensorrt-rtx", {}),
    "target.compute_capability": ([], ["8.9"], {}),
    "target.platform": (None, "windows", {}),
    "target.version": ("10", "11", {}),
    "target.gpu": ("L4", H100.name, {}),
    "target.hardware_compatibility": ("none", "ampere_plus", {}),
    "builder.optimization_level": (3, 4, {}),
    "builder.workspace_mib": (None, 64, {}),
    "builder.tactic_shared_memory": (None, 48 << 10, {}),
    "builder.exclude_lean_runtime": (False, True, {"builder.version_compatible": True}),
    "builder.max_aux_streams": (None, 0, {}),
    "builder.tactic_sources": ("", "-jit_convolutions", {}),
    "builder.max_tactics": (None, 4, {}),
    "builder.tiling_optimization_level": (0, 1, {}),
    "builder.l2_limit_for_tiling": (None, 0, {}),
    "builder.dla_core": (None, 0, {}),
    "builder.gpu_fallback": (False, True, {"builder.dla_core": 0}),
    "builder.input_formats": ({}, "fp16", {}),
    "builder.output_formats": ({}, "fp16", {}),
}


def _options(section=Options, prefix=""):
    """Each option's path, with its reason for not being in the key, if it has one."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from _options(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, next((it.reason for it in field.metadata if isinstance(it, NotInKey)), None)


def _spec(values, available=_SERVICE):
    nested = {}
    for path, value in ({"profiles": PROFILES} | values).items():
        *sections, name = path.split(".")
        level = nested
        for section in sections:
            level = level.setdefault(section, {})
        level[name] = value
    request = BuildRequest(model=DIGEST, calibration_data=DIGEST, options=nested)
    selection = replace(Selection(), keep_float=tuple(range(len(request.options.keep_float))))
    return resolve_build(
        request, dense(), available, selection, PluginDigests(dict.fromkeys(request.options.plugins, "0"))
    )


@pytest.mark.parametrize(("path", "reason"), list(_options()))
def test_an_option_changes_the_key_or_says_why_it_does_not(path, reason):
    first, second, others = _EXAMPLES.get(path, (False, True, {}))
    before, after = (_spec(others | {path: it}, _TWO_KINDS.get(path, _SERVICE)) for it in (first, second))
    assert (before.key != after.key) is not bool(reason), f"Put {path} in the key, or mark its field NotInKey."
    assert "key_parts" not in [it.what for it in differences(before, after)], "A miss would not name the option."


def test_an_option_that_key_resolution_does_not_know_is_in_the_key_and_in_the_miss():
    class NewCalibration(CalibrationOptions):
        rounds: int = 1

    class NewOptions(Options):
        calibration: NewCalibration = NewCalibration()
        is_fast: bool = False

    def spec(**options):
        request = BuildRequest(model=DIGEST, options=NewOptions(profiles=PROFILES, **options))
        return resolve_build(request, dense(), _SERVICE)

    assert spec().key == _spec({}).key
    changed = spec(is_fast=True, calibration={"rounds": 2})
    assert {it.what for it in differences(spec(), changed)} == {"is_fast", "calibration.rounds"}


def test_every_option_has_a_description():
    schema = Options.model_json_schema()
    sections = [schema, *schema["$defs"].values()]
    assert [name for it in sections for name, field in it["properties"].items() if not field.get("description")] == []
