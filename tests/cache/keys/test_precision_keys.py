"""Keys of requests for lower precision, and the options that this version refuses."""

from dataclasses import replace

import pytest

from tests.cache.graph.models import quantized, summary_of
from tests.cache.keys.specs import DIGEST, OTHER_DIGEST, PROFILES, dense, request, spec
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
    assert engine == "26c316f6a82e785ff66dc0085173b88120ecb4bf30817d3b88b86ec363f58ab3"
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


@pytest.mark.parametrize(
    ("options", "has_data", "remainder"),
    [
        ({"precision": "int8"}, True, "fp32"),
        ({"precision": "int8", "remainder": "auto"}, True, "fp16"),
        ({"precision": "fp8"}, True, "fp16"),
        ({"precision": "int4"}, True, "fp16"),
        ({"precision": "int4"}, False, "fp32"),
    ],
)
def test_the_remainder_shares_the_key_of_what_it_stands_for(options, has_data, remainder):
    parts = {"calibration_data": DIGEST} if has_data else {}
    short, long = (spec(dense(batch=1), options | more, **parts) for more in ({}, {"remainder": remainder}))
    assert (short.key, short.lowering.remainder) == (long.key, remainder)


@pytest.mark.parametrize(
    ("precision", "trait", "version"),
    [
        ("fp16", "has_layers_in_branches", 1),
        ("bf16", "has_negative_int4_scales", 1),
        ("fp16", "has_negative_int4_scales", 2),
    ],
)
def test_without_data_the_version_rises_only_if_the_engine_differs(precision, trait, version):
    assert spec(replace(dense(batch=1), **{trait: True}), {"precision": precision}).key_parts["lowering"] == {
        "version": version
    }


def test_fp8_and_every_smoothing_share_the_table_of_int8():
    variants = [{}, {"precision": "fp8"}, {"quantization": {"smoothing": False}}]
    assert len({keys(it)[0] for it in variants}) == 3
    assert len({keys(it)[1] for it in variants}) == 1
    assert keys(model=replace(MODEL, has_layers_in_branches=True))[1] != keys()[1]


@pytest.mark.parametrize("given", [{}, {"remainder": "fp32"}, {"accuracy": {"min_cosine": 0.99}}])
@pytest.mark.parametrize("precision", ["int8", "fp8", "int4"])
def test_what_a_client_sends_keeps_values_whose_default_depends_on_the_precision(precision, given):
    asked = request({"precision": precision} | given)
    assert request(asked.as_sent()["options"]).model_dump() == asked.model_dump()
    assert given or asked.as_sent() == {"model": DIGEST, "options": {"precision": precision}}
