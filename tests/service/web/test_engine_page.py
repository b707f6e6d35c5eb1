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
    tab.confirm("Delete")
    refusal = server.client.delete(record["links"]["self"]).json()
    expect(tab.role("alert")).to_contain_text(refusal["detail"])
    expect(tab.role("alert")).not_to_contain_text(refusal["hint"])
    tab.press(f"Unpin {record['key'][:12]}")
    expect(tab.role("button", "Pin")).to_be_visible()
    tab.press("Delete")
    tab.confirm("Delete")
    expect(tab.section("Hit rate")).to_be_visible()
    tab.page.go_back()
    expect(tab.role("alert")).to_contain_text(server.get(record).json()["detail"])


def test_the_source_is_shown_and_a_hit_under_another_name_leaves_it(tab, pair):
    tab.open_empty_form()
    tab.choose_file("model", "copy-of-fragile.onnx", pair.model)
    tab.press("Build")
    expect(tab.page.get_by_text("A hit: this engine was in the cache")).to_be_visible()
    expect(tab.role("heading", "fragile.onnx")).to_be_visible()
    expect(tab.role("main")).not_to_contain_text("copy-of")

    tab.open_engine(pair.int8)
    model, data = (models.digest(it)[:19] for it in (pair.model, pair.data))
    shown = f"fragile.onnx {model}.*{data}.*Built bya request without a token.*Kept.*Not signed"
    expect(tab.section("Source")).to_contain_text(re.compile(shown))


def test_an_engine_is_rebuilt_for_another_gpu(tab, ranker):
    tab.open_engine(ranker.fp32)
    tab.press("Rebuild…")
    tab.press("Close")
    expect(tab.section("Rebuild")).to_have_count(0)
    tab.page.keyboard.press("Enter")
    tab.press("Rebuild")
    expect(tab.role("status").filter(has_text="this same engine")).to_be_visible()
    tab.role("checkbox", "8.9").check()
    tab.press("Ask without building")
    expect(tab.section("Rebuild").get_by_role("status")).to_have_text(f"In the cache: {ranker.ada['key'][:12]}")
    tab.press("Rebuild")
    expect(tab.section("Engine")).to_contain_text(ranker.ada["key"])
    expect(tab.page.get_by_text(f"This is the rebuild of {ranker.fp32['key'][:12]}")).to_be_visible()


def test_the_outputs_of_two_engines_are_compared_on_data(tab, ranker):
    tab.open(f"compare/{ranker.fp32['key']}/{ranker.fp16['key']}")
    tab.choose_file("validation_data", "samples.npy", ranker.data)
    tab.press("Compare outputs")
    expect(tab.rows("Compared outputs")).to_have_text([re.compile(r"y.*(0\.9999|1\.0000)")])


def test_a_failed_download_shows_its_error_beside_its_button(tab, pair):
    tab.expected_statuses = {404}
    gone = {"code": "not_found", "detail": "The table is gone.", "retryable": False}
    tab.page.route("**/calibration?format=*", lambda it: it.fulfill(status=404, json=gone))
    tab.open_engine(pair.int8)
    tab.rows("Layers").first.wait_for()
    tab.press("TensorRT table")
    expect(alert := tab.section("Calibration").get_by_role("alert")).to_contain_text("The table is gone.")
    assert tab.is_on_screen(alert)


def test_a_partitioned_model_lists_its_parts_and_they_are_marked(tab, server):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["h"], name="fc"),
        helper.make_node("Det", ["h"], ["y"], name="determinant"),
    ]
    model = models.model(nodes, [models.tensor("x", [4, 4])], [models.tensor("y", [])], [models.weight("w", 4, 4)])
    record = server.build(model, {"partition": True, "partition_min_nodes": 1}, name="whole.onnx")
    engine, rest = record["parts"]
    tab.open_engine(record)
    expect(tab.rows("Parts")).to_contain_text([engine["key"][:12], rest["reasons"][0]["reason"]])
    expect(tab.role("button", "Download engine")).to_have_count(0)
    with tab.page.expect_download() as started:
        tab.rows("Parts").last.get_by_role("button", name="ONNX").click()
    assert started.value.path().read_bytes() == server.client.get(rest["links"]["model"]).content
    expect(tab.role("button", "Alias or promote…")).to_be_enabled()
    tab.rows("Parts").get_by_role("link").click()
    expect(tab.rows("Layers").first).to_be_visible()
    expect(tab.role("heading", "whole.onnx, part 0")).to_be_visible()
    expect(tab.role("button", "Download this part")).to_be_visible()
    expect(tab.page.get_by_role("button", name=re.compile("Download engine|Alias|Export"))).to_have_count(0)

    tab.open(f"?q={engine['key']}")
    tab.rows("Engines").get_by_role("link", name="part of whole.onnx").click()
    assert tab.shown_key() == record["key"]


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
    tab.confirm("Cancel build")
    expect(tab.role("alert")).to_contain_text("nothing to cancel")
    assert server.get(stale).json()["status"] == "ready"
