"""One engine, and two side by side."""

import json
import re

import numpy as np
import pytest
from onnx import helper

from tests.support import models

expect = pytest.importorskip("playwright.sync_api").expect

_NAMES = {"Int8": "INT8", "Float": "FP32", "None": "none"}


def test_layers_accuracy_and_downloads(tab, server, pair):
    info, accuracy = server.get(pair.int8, "info").json(), pair.int8["accuracy"]
    tab.open_engine(pair.int8)
    expect(tab.rows("Inputs and outputs")).to_have_text([re.compile("in.*x.*FP32.*4.32"), re.compile("out.*y")])
    expect(tab.rows("Layers")).to_contain_text([layer["Name"] for layer in info["Layers"]])
    counts = {_NAMES[name]: count for name, count in info["trtcache"]["layers_by_precision"].items()}
    legend = tab.role("list", "Layers by precision").get_by_role("listitem").all_inner_texts()
    assert {text.split()[0]: int(text.split()[1]) for text in legend} == counts
    tab.role("combobox", "Precision of layers").select_option("INT8")
    expect(tab.rows("Layers")).to_have_text([re.compile("INT8")] * counts["INT8"])

    assert "second" in accuracy["kept_float"]
    expect(tab.rows("Nodes left in float")).to_have_text([re.compile(f"{it}.*repair") for it in accuracy["kept_float"]])
    expect(tab.section("Accuracy")).to_contain_text("Limits met")
    expect(tab.rows("Simulated outputs")).to_contain_text([f"{accuracy['cosine']:.12f}"[:7]])

    assert tab.download("Download engine")[1] == server.get(pair.int8, "blob").content
    table = server.get(pair.int8, "calibration").content
    assert tab.download("TensorRT table") == (f"trt_calib_{pair.int8['calibration']['key']}.cache", table)


def test_histograms_show_the_threshold_and_what_it_clips(tab, server, pair):
    scales = models.table_scales(server.get(pair.int8, "calibration").text)
    tab.open_engine(pair.int8)
    calibration = tab.section("Calibration")
    expect(calibration.get_by_role("option")).to_have_count(len(scales))
    for name in ("a", "x"):
        calibration.get_by_role("option").and_(calibration.get_by_title(name, exact=True)).click()
        expect(calibration.get_by_role("heading", level=3)).to_have_text(name)
        label = (plot := calibration.get_by_role("img")).get_attribute("aria-label")
        values, threshold, clipped = re.fullmatch(
            r"Histogram of (\S+) values; the threshold (\S+) clips (\S+)%", label
        ).groups()
        assert (values, float(threshold)) == ("2,048", pytest.approx(scales[name] * 127, rel=1e-3))

    magnitudes = np.abs(pair.data)
    assert float(clipped) == pytest.approx(100 * (magnitudes > scales["x"] * 127).mean(), abs=0.11)
    left, line, tail = (it.bounding_box() for it in (plot, plot.locator(".threshold"), plot.locator(".clipped")))
    assert (line["x"] - left["x"]) / left["width"] == pytest.approx(float(threshold) / magnitudes.max(), abs=0.03)
    assert tail["x"] == pytest.approx(line["x"], abs=3)

    tab.role("searchbox", "Search tensors").fill("B")
    expect(calibration.get_by_role("option")).to_have_text([re.compile(" b$")])


def test_a_miss_leads_to_the_two_side_by_side(tab, server, pair):
    tab.open_engine(pair.int8)
    expect(tab.section("Why it missed")).to_contain_text(pair.int8["miss"]["summary"])
    tab.role("link", "Compare side by side").click()

    diff = server.get(pair.fp32, f"diff/{pair.int8['key']}").json()
    sides = tab.rows("Side by side")
    expect(sides.filter(has_text="Precision").get_by_role("cell")).to_have_text(["FP32", "INT8"])
    expect(sides.get_by_role("rowheader", name="differs")).to_contain_text(["Precision", "Size", "Cosine"])
    expect(tab.role("rowheader", "Graph")).to_be_visible()
    expect(tab.rows("Differences")).to_contain_text(["precisionfp32int8"])
    expect(tab.section("Layers by precision")).to_contain_text(f"B · {diff['layer_counts'][1]} layers")
    assert diff["layers"]
    expect(tab.rows("Layers that differ")).to_contain_text([it["name"] for it in diff["layers"][:15]])
    tab.role("combobox", "Which engine has them").select_option("Only in B")
    expect(tab.rows("Layers that differ")).to_contain_text([it["name"] for it in diff["layers"] if not it["was"]][:15])
    expect(tab.rows("Layers that differ").filter(has_not_text="absent")).to_have_count(0)
    tab.role("link", "Swap").click()
    expect(tab.rows("Differences")).to_contain_text(["precisionint8fp32"])


def test_thousands_of_layers_are_paged_and_searched(tab, server, pair):
    info = server.get(pair.int8, "info").json()
    info["Layers"] = [layer | {"Name": f"block{n}/{i}"} for n in range(400) for i, layer in enumerate(info["Layers"])]
    last, count = info["Layers"][-1]["Name"], len(info["Layers"])
    tab.page.route("**/info", lambda it: it.fulfill(body=json.dumps(info)))
    tab.open_engine(pair.int8)
    layers = tab.section("Layers")
    layers.get_by_role("button", name="Next").click()
    expect(layers.get_by_role("status")).to_have_text(re.compile(f"16.30 of {count:,}"))
    expect(tab.rows("Layers")).to_have_count(15)
    assert layers.locator("*").count() < 2000
    tab.role("searchbox", "Search layers").fill(last.upper())
    expect(tab.rows("Layers")).to_have_text([re.compile(f"{count - 1}{last}")])


def test_an_entry_with_no_info_file_has_its_profiles_and_its_log(tab, server):
    record = server.build(models.dense("batch"), models.batches("x", 1, 8, 32) | {"inspector_serialize": False})
    tab.open_engine(record)
    expect(tab.section("Layers")).to_contain_text("inspector_serialize false")
    expect(tab.rows("Inputs and outputs")).to_have_text([re.compile("x.*1.32.*8.32.*8.32")])
    tab.page.locator("summary", has_text="Build log").click()
    expect(tab.role("group", "Messages")).to_contain_text("LayerType")

    tab.expected_statuses = {404, 409}
    tab.press("Pin")
    expect(tab.role("button", "Unpin")).to_be_visible()
    tab.press("Delete")
    expect(tab.role("alert")).to_contain_text(server.client.delete(record["links"]["self"]).json()["detail"])
    tab.press("Unpin")
    expect(tab.role("button", "Pin")).to_be_visible()
    tab.press("Delete")
    expect(tab.section("Hit rate")).to_be_visible()
    tab.page.go_back()
    expect(tab.role("alert")).to_contain_text(server.get(record).json()["detail"])


def test_an_alias_is_pointed_moved_and_rolled_back(tab, server, pair):
    for record in (pair.fp32, pair.int8):
        tab.open_engine(record)
        expect(tab.section("Engine")).to_contain_text(record["key"])
        tab.press("Alias…")
        tab.page.keyboard.type("Web:Prod\n")
        expect(tab.role("link", "web:prod")).to_be_visible()
    assert server.client.get("/aliases/web:prod").json()["key"] == pair.int8["key"]

    tab.role("link", "web:prod").click()
    row = tab.rows("Aliases").filter(has_text="web:prod")
    row.get_by_text("History").click()
    tab.press("Roll back")
    expect(row.get_by_role("link")).to_have_text([pair.fp32["key"][:12]])
    assert server.client.get("/aliases/web:prod").json()["key"] == pair.fp32["key"]

    tab.expected_statuses = {412}
    server.client.put("/aliases/web:prod", json={"keys": [pair.int8["key"]]}).raise_for_status()
    row.get_by_role("button", name="Delete").click()
    expect(tab.role("alert")).to_contain_text("precondition_failed")
    server.client.delete("/aliases/web:prod").raise_for_status()


def test_a_partitioned_model_lists_its_parts(tab, server):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["h"], name="fc"),
        helper.make_node("Det", ["h"], ["y"], name="determinant"),
    ]
    model = models.model(nodes, [models.tensor("x", [4, 4])], [models.tensor("y", [])], [models.weight("w", 4, 4)])
    record = server.build(model, {"partition": True, "partition_min_nodes": 1})
    engine, rest = record["parts"]
    tab.open_engine(record)
    expect(tab.rows("Parts")).to_contain_text([engine["key"][:12], rest["reasons"][0]["reason"]])
    expect(tab.role("button", "Download engine")).to_have_count(0)
    with tab.page.expect_download() as started:
        tab.rows("Parts").last.get_by_role("button", name="ONNX").click()
    assert started.value.path().read_bytes() == server.client.get(rest["links"]["model"]).content
    tab.rows("Parts").get_by_role("link").click()
    expect(tab.rows("Layers").first).to_be_visible()


def test_the_badge_names_the_type_of_all_that_is_not_int8(tab, server, pair):
    options = {"precision": "int8", "remainder": "fp16"}
    planned = server.post(pair.model, options, calibration_data=pair.data, dry_run=True).json()
    record = pair.int8 | {"key_parts": planned["key_parts"]}
    tab.page.route(f"**/engines/{record['key']}", lambda it: it.fulfill(json=record))
    tab.open_engine(record)
    expect(tab.page.get_by_text("INT8+FP16", exact=True)).to_be_visible()


def test_cancelling_a_build_that_has_just_ended_keeps_its_engine(tab, server, pair):
    stale = pair.fp32 | {"status": "building", "engine": None}
    tab.page.route(
        f"**/engines/{stale['key']}",
        lambda it: it.fulfill(json=stale) if it.request.method == "GET" else it.continue_(),
    )
    tab.page.route("**/events", lambda it: it.fulfill(body=""))
    tab.expected_statuses.add(409)
    tab.open_engine(stale)
    tab.press("Cancel build")
    expect(tab.role("alert")).to_contain_text("nothing to cancel")
    assert server.get(stale).json()["status"] == "ready"
