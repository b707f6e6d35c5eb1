"""Keys of requests for lower precision, and the options that this version refuses."""

import pytest

from tests.cache.graph.models import quantized, summary_of
from tests.cache.keys.specs import DIGEST, OTHER_DIGEST, PROFILES, dense, spec
from trtcache.errors import CalibrationRequiredError

MODEL = dense()
_RECIPES = (
    {"method": "minmax"},
    {"method": "mse"},
    {"method": "percentile"},
    {"method": "percentile", "percentile": 99},
    {"batch_size": 2},
    {"preprocess": {"scale": "1/255"}},
    {"preprocess": {"scale": "1/255", "channel_order": "bgr"}},
)


def keys(options=None, model=MODEL, data=DIGEST):
    resolved = spec(model, {"precision": "int8", "profiles": PROFILES} | (options or {}), calibration_data=data)
    return resolved.key, resolved.calibration.key


def test_pinned_values():
    engine, calibration = keys()
    assert engine == "c6a85dcd00f9a6409139bfad0d7a7417ff3f70f53ab8fe39d851f3f56c41d3dc"
    assert calibration == "047df203466bc7c3e3f4c022ca84daf42e9a59e11e38dcaaae7338a8c02bb60e"


def test_data_method_and_weights_change_both_keys():
    variants = [keys(), keys(data=OTHER_DIGEST), keys(model=dense(gain=2))]
    variants += [keys({"calibration": it}) for it in _RECIPES]
    assert len({key for pair in variants for key in pair}) == 2 * len(variants)
    assert keys()[0] != spec(MODEL, {"profiles": PROFILES}).key


@pytest.mark.parametrize(
    "options",
    [
        {"profiles": [{"x": [64, 4]}]},
        {"builder": {"tf32": False}},
        {"target": {"compute_capability": 89}},
        {"remainder": "fp16"},
        {"accuracy": {"min_cosine": 0.9}},
        {"accuracy": {"min_top1_agreement": 0.9}},
        {"accuracy": {"on_miss": "warn"}},
    ],
)
def test_other_engines_share_the_calibration(options):
    (engine, calibration), (other_engine, other_calibration) = keys(), keys(options)
    assert (engine == other_engine, calibration == other_calibration) == (False, True)


def test_inner_names_change_only_the_calibration_key():
    (engine, calibration), (other_engine, other_calibration) = keys(), keys(model=dense(inner="hidden"))
    assert (engine == other_engine, calibration == other_calibration) == (True, False)


def test_defaults_and_settings_with_no_effect_change_neither():
    assert keys({"calibration": {"method": "Entropy", "batch_size": 1, "percentile": 99}}) == keys()
    assert keys({"profiles": [], "calibration": {"batch_size": 8}}, dense(1)) == keys({"profiles": []}, dense(1))


def test_int8_with_no_scales_is_refused():
    with pytest.raises(CalibrationRequiredError, match="Send calibration_data"):
        keys(data=None)


def test_a_model_with_its_own_scales_has_one_engine():
    summary = summary_of(quantized())
    assert spec(summary).key == keys({"profiles": []}, summary)[0] == keys({"profiles": []}, summary, data=None)[0]


def test_folding_and_partition_count_and_what_has_no_effect_does_not():
    engine, table = keys()
    assert set(keys({"fold_constants": True})).isdisjoint({engine, table})
    parted = [keys({"partition": True, "partition_min_nodes": least}) for least in (3, 4)]
    assert (len({engine, *(key for key, _ in parted)}), {key for _, key in parted}) == (3, {table})
    assert keys({"partition_min_nodes": 4, "embed_plugins": True, "debug": {"save_model": True}}) == (engine, table)


def cast_key(precision, options=None, **parts):
    return spec(MODEL, {"precision": precision, "profiles": PROFILES} | (options or {}), **parts).key


def test_every_data_set_that_is_read_counts_at_any_precision():
    data = [{}, {"calibration_data": DIGEST}, {"validation_data": OTHER_DIGEST}]
    variants = [cast_key(precision, **parts) for precision in ("fp16", "bf16") for parts in data]
    variants += [cast_key(precision, **data[1], **data[2]) for precision in ("fp16", "int8")]
    variants += [cast_key("int8", **data[1]), cast_key("fp32")]
    assert len(set(variants)) == len(variants)
    assert cast_key("fp16") == "d63ad19a8bf6779c8266cd97a5ec9cc351ce26f679f487fe0b346cc68f5c2441"


def test_what_is_not_read_does_not_count():
    unread = {"accuracy": {"min_cosine": 0.5}, "calibration": {"method": "mse", "batch_size": 4}, "remainder": "fp16"}
    assert cast_key("fp16", unread) == cast_key("fp16")
    assert cast_key("fp32", unread, calibration_data=DIGEST, validation_data=DIGEST) == cast_key("fp32")
    assert cast_key("bf16", calibration_data=OTHER_DIGEST, validation_data=DIGEST) == cast_key(
        "bf16", validation_data=DIGEST
    )


def test_methods_share_their_statistics():
    def statistics(**recipe):
        options = {"precision": "int8", "profiles": PROFILES, "calibration": recipe}
        return spec(MODEL, options, calibration_data=DIGEST).calibration.statistics.key

    assert statistics(method="mse") == statistics() != statistics(batch_size=2)
