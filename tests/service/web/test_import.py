"""Importing plans and archives."""

import re

import pytest

from tests.support import models

expect = pytest.importorskip("playwright.sync_api").expect


def test_a_plan_needs_its_target_and_is_marked(tab, server, ranker):
    plan = server.get(ranker.other, "blob").content
    tab.expected_statuses = {422}
    tab.open("import")
    tab.choose_file("engine", "jetson.engine", plan[: len(plan) // 2])
    tab.press("Import")
    expect(tab.field("Platform")).to_be_focused()
    tab.field("Platform").fill("linux-aarch64")
    tab.field("Compute capabilities").fill("8.7")
    tab.field("Precision").select_option("fp16")
    tab.press("Import")
    expect(tab.role("alert")).to_contain_text("is cut short")

    tab.choose_file("engine", "jetson.engine", plan)
    tab.choose_file("info", "layers.json", server.get(ranker.other, "info").content)
    tab.press("Import")
    expect(tab.role("heading", "jetson.engine")).to_be_visible()
    expect(tab.section("Engine")).to_contain_text(re.compile("linux-aarch64.*sm_87"))
    expect(tab.rows("Layers").first).to_be_visible()
    expect(tab.role("button", "Rebuild…")).to_be_disabled()
    expect(tab.page.get_by_text("Rebuild: It was built elsewhere")).to_be_visible()
    tab.open(f"?q={tab.shown_key()}")
    expect(tab.rows("Engines")).to_have_text([re.compile("jetson.engine.*imported.*FP16.*linux-aarch64")])


def test_an_exported_archive_can_be_imported(tab, server):
    record = server.build(models.dense(), name="travelling.onnx")
    server.client.put("/aliases/web-site", json={"keys": [record["key"]]}).raise_for_status()
    tab.open_engine(record)
    assert tab.download("Export OCI archive")[1] == server.get(record, "export", params={"format": "oci"}).content
    tab.open_alias("web-site")
    name, archive = tab.download("Export OCI archive")

    tab.open("import")
    tab.choose_file("engine", name, archive)
    expect(tab.page.get_by_text("This is an archive.")).to_be_visible()
    expect(tab.field("Platform")).to_be_hidden()
    tab.press("Import")
    expect(tab.role("status")).to_have_text(re.compile("had all of this archive already.*web-site is at revision 1"))
    expect(tab.section("Engines in the archive")).to_contain_text(f"travelling.onnx {record['key'][:12]}")
