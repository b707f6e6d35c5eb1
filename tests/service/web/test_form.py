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
    tab.press("Use the suggested profile")
    expect(tab.role("textbox", "max")).to_have_value("8x32x8x8")
    tab.role("textbox", "max").fill("[4, 32, 8, 8]")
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
    assert hit["labels"] == {"model": "détecteur.onnx", "team": "vision", "note": "a=b", "from": "json"}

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


def test_a_failed_build_shows_its_problem_and_its_log(tab, server):
    nodes = [helper.make_node("Det", ["x"], ["y"], name="determinant")]
    tab.open_empty_form()
    tab.choose_file("model", "det.onnx", models.model(nodes, [models.tensor("x", [7, 7])], [models.tensor("y", [])]))
    tab.press("Build")
    error = server.get({"key": tab.shown_key()}, params={"wait": 120}).json()["error"]
    expect(tab.role("alert")).to_contain_text(error["code"] + error["detail"])
    expect(tab.role("group", "Messages")).to_contain_text("Step: parse")


def test_a_build_can_be_cancelled(tab, server):
    with server.held_build() as post:
        tab.open_engine(record := post(wait=0).json())
        expect(tab.section("Progress")).to_be_visible()
        tab.press("Cancel build")
        expect(tab.role("button", "Delete")).to_be_visible()
        assert server.get(record).json()["status"] == "cancelled"
