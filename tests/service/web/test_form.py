"""Building through the form."""

import json
import os
import re

import pytest
from onnx import helper

from tests.support import models

expect = pytest.importorskip("playwright.sync_api").expect


def test_a_build_with_every_file_and_the_suggested_profile(tab, server):
    model, weights = models.split_external(models.conv("batch"), "weights.bin")
    files = {"calibration_data": models.images(), "validation_data": models.images(4)}
    tab.expected_statuses = {422}
    tab.open_empty_form()
    tab.choose_file("model", "détecteur.onnx", model)
    tab.choose_file("external_data", "weights.bin", weights)
    for part, content in files.items():
        tab.choose_file(part, f"{part}.npy", content)
    tab.field("Precision").select_option("int8")
    tab.field("Calibration method").select_option("minmax")
    tab.field("Labels").fill("team = vision\n\nnote=a=b\n")
    tab.role("checkbox", "8.9").check()
    tab.field("More options").fill('\ufeff{"builder": {"tf32": false}, "labels": {"from": "json"}}')
    tab.press("Build")

    expect(tab.role("alert")).to_contain_text("no range for the dimension 'batch'")
    expect(tab.role("textbox", "max")).to_have_value("8")
    tab.role("textbox", "max").fill("4")
    tab.press("Ask without building")
    expect(tab.role("status")).to_contain_text("Not in the cache")
    tab.press("Build")
    expect(tab.rows("Inputs and outputs").first).to_contain_text(re.compile("1.32.8.8.*4.32.8.8"))
    expect(tab.role("button", "Download engine")).to_be_visible()
    expect(tab.role("heading", "détecteur.onnx")).to_be_visible()

    options = {
        "precision": "int8",
        "remainder": "auto",
        "calibration": {"method": "minmax"},
        "profiles": [{"x": {"min": [1, 32, 8, 8], "opt": [1, 32, 8, 8], "max": [4, 32, 8, 8]}}],
        "target": {"compute_capability": "8.9"},
        "builder": {"tf32": False},
    }
    hit = server.post(model, options, external={"weights.bin": weights}, **files).json()
    assert (hit["key"], hit["cached"]) == (tab.shown_key(), True)
    assert hit["labels"] == {"team": "vision", "note": "a=b", "from": "json"}

    tab.role("link", "Build").click()  # the form is as it was left
    tab.press("Build")
    expect(tab.page.get_by_text("A hit: this engine was in the cache")).to_be_visible()

    tab.role("link", "Build").click()
    tab.press("Clear calibration data")
    tab.choose_file("calibration_table", "table.cache", server.get(hit, "calibration").content)
    tab.press("Build")
    expect(tab.role("button", "Download engine")).to_be_visible()
    expect(tab.section("Calibration")).to_contain_text(re.compile("supplied table.*Threshold.*There is no histogram"))


def test_faults_in_the_fields_are_named(tab, server, tmp_path):
    model = models.dense()
    tab.expected_statuses = {422}
    tab.open_empty_form()
    (path := tmp_path / "exported.onnx").write_bytes(models.as_bytes(model))
    tab.field("Model").set_input_files(path)
    for text, said in [("{", "The JSON field cannot be read"), ("[]", "must hold an object")]:
        tab.field("More options").fill(text)
        tab.press("Build")
        expect(tab.role("alert")).to_contain_text(said)

    tab.field("More options").fill(json.dumps(misspelt := {"presicion": "fp16"}))
    tab.press("Build")
    expect(tab.role("alert")).to_contain_text(server.post(model, misspelt).json()["detail"])

    os.utime(path, (0, 1e9))
    tab.press("Build")
    expect(tab.role("alert")).to_contain_text("exported.onnx has changed or gone since it was chosen")

    tab.press("Add an input")
    tab.page.keyboard.type("x")
    tab.role("textbox", "min").fill("1x")
    tab.press("Build")
    expect(tab.role("alert")).to_contain_text('The min of "x" is "1x". Write it as 1x3x224x224.')


def test_each_dimension_is_asked_for_once_and_only_the_batch_is_suggested(tab):
    shape = ["batch", 3, "height", "width"]
    inputs = [models.tensor("a", shape), models.tensor("b", shape)]
    model = models.model([helper.make_node("Add", ["a", "b"], ["y"])], inputs, [models.tensor("y", shape)])
    tab.expected_statuses = {422}
    tab.open_empty_form()
    tab.choose_file("model", "sum.onnx", model)
    tab.press("Ask without building")
    expect(tab.role("alert")).to_contain_text("Fill in the rows under “Profile”")
    expect(tab.role("alert")).not_to_contain_text('"dims"')
    values = tab.section("Profile").get_by_role("textbox").evaluate_all("all => all.map((it) => it.value)")
    assert values == ["batch", "1", "1", "8", "height", "", "", "", "width", "", "", ""]

    for key in ("3", "2", "Tab", "Tab", "6", "4"):  # The focus is in the first empty row.
        tab.page.keyboard.press(key)
    tab.role("group", "Dimension width").get_by_role("textbox", name="max").fill("48")
    sent = json.loads(tab.role("group", "Options as they are sent").inner_text())
    assert sent == {"dims": {"batch": [1, 1, 8], "height": [32, 64], "width": [48]}}
    tab.press("Ask without building")
    expect(tab.role("status")).to_contain_text("Not in the cache")


def test_answers_and_errors_are_cleared_when_another_model_is_chosen(tab, pair):
    tab.expected_statuses = {422}
    tab.open_empty_form()
    tab.choose_file("model", "fragile.onnx", pair.model)
    tab.press("Ask without building")
    expect(tab.role("status")).to_contain_text("In the cache")
    tab.choose_file("model", "dynamic.onnx", models.dense("batch"))
    expect(tab.role("status")).to_have_count(0)
    tab.press("Ask without building")
    expect(tab.role("alert")).to_contain_text("profile_required")
    tab.choose_file("model", "fragile.onnx", pair.model)
    expect(tab.role("alert")).to_have_count(0)
    expect(tab.role("group", "Options as they are sent")).to_have_text("{}")


@pytest.mark.parametrize(
    ("precision", "fields", "options"),
    [
        ("fp8", {"Other layers": "fp16"}, {"remainder": "fp16"}),
        ("int4", {"Block size": "32"}, {"quantization": {"block_size": 32}}),
        ("int8", {"Smoothing": "off"}, {"remainder": "auto", "quantization": {"smoothing": False}}),
    ],
)
def test_quantized_precisions_ask_for_the_same_key_as_the_api(tab, server, precision, fields, options):
    model, data = models.dense(), models.images(1).reshape(64, 32)
    tab.open_empty_form()
    tab.choose_file("model", "dense.onnx", model)
    tab.choose_file("calibration_data", "samples.npy", data)
    for label, value in {"Precision": precision, **fields}.items():
        tab.field(label).select_option(value)
    tab.press("Ask without building")
    planned = server.post(model, options | {"precision": precision}, calibration_data=data, dry_run=True).json()
    expect(tab.role("status")).to_contain_text(planned["key"])


def test_a_failed_build_shows_its_problem_and_can_be_edited_with_its_files(tab, server):
    nodes = [helper.make_node("Det", ["x"], ["y"], name="determinant")]
    tab.open_empty_form()
    tab.choose_file("model", "det.onnx", models.model(nodes, [models.tensor("x", [7, 7])], [models.tensor("y", [])]))
    tab.press("Build")
    error = server.get({"key": tab.shown_key()}, params={"wait": 120}).json()["error"]
    expect(tab.role("alert")).to_contain_text(error["code"] + error["detail"])
    expect(tab.role("group", "Messages")).to_contain_text("Step: parse")
    tab.press("Edit and try again")
    expect(tab.field("Model")).to_have_value(re.compile("det.onnx$"))


def test_an_error_names_the_forms_fields_and_another_callers_request_can_be_edited(tab, server):
    model, data = models.fragile()
    options = {"precision": "int8", "accuracy": {"on_miss": "fail"}, "quantization": {"smoothing": False}}
    options |= {"target": {"compute_capability": "8.9"}, "builder": {"tf32": False}, "labels": {"by": "ci"}}
    failure = server.post(model, options, calibration_data=data, name="brittle.onnx").json()
    assert "accuracy.on_miss" in failure["detail"]
    tab.open_engine(failure)
    expect(tab.role("alert").locator(".detail")).to_contain_text("set “If accuracy is missed” to warn")
    tab.press("Edit and try again")
    expect(tab.role("status")).to_contain_text("Choose the files again: Model (brittle.onnx), Calibration data")
    expect(tab.field("If accuracy is missed")).to_have_value("fail")
    sent = json.loads(tab.role("group", "Options as they are sent").inner_text())
    assert sent == options | {"remainder": "fp32", "target": {"compute_capability": ["8.9"]}}


def test_a_build_can_be_cancelled(tab, server):
    with server.held_build() as post:
        tab.open_engine(record := post(wait=0).json())
        expect(tab.section("Progress")).to_be_visible()
        tab.press("Cancel build")
        tab.confirm("Cancel build")
        expect(tab.role("button", "Delete")).to_be_visible()
        assert server.get(record).json()["status"] == "cancelled"
