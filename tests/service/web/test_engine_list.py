"""The list of engines, and the cache's figures above it."""

import re

import pytest

from tests.support import models

expect = pytest.importorskip("playwright.sync_api").expect


def test_search_and_filters_narrow_the_list_and_are_kept_in_the_url(tab, pair):
    tab.open()
    rows, keys = tab.rows("Engines"), [pair.int8["key"][:12], pair.fp32["key"][:12]]
    tab.role("searchbox", "Search engines").fill(pair.fp32["key"][:16])
    expect(rows).to_have_text([re.compile(f"fragile.onnx {keys[1]}.*ready.*FP32")])

    tab.role("searchbox", "Search engines").fill("")
    expect(tab.page).to_have_url(f"{tab.root}#/")
    tab.role("link", "suite=web-pair").first.click()
    expect(rows).to_contain_text(keys)
    expect(tab.role("searchbox", "Label")).to_have_value("suite=web-pair")
    tab.role("combobox", "Precision").select_option("int8")
    expect(rows).to_have_text([re.compile(keys[0])])
    tab.open("aliases")
    expect(rows).to_have_count(0)
    tab.page.go_back()
    expect(rows).to_have_text([re.compile(keys[0])])

    tab.role("searchbox", "Loads on").fill("9.9")
    expect(tab.page.get_by_text("No engine matches.")).to_be_visible()


def test_two_engines_are_chosen_across_pages_by_keyboard(tab, pair):
    tab.open("?label=suite%3Dweb-pair&limit=1")
    a, b = pair.fp32["key"], pair.int8["key"]
    tab.role("button", "Older").press("Enter")
    tab.role("checkbox", f"Compare {a[:12]}").press("Space")
    expect(tab.role("button", "Older")).to_be_disabled()
    tab.role("button", "Newer").press("Enter")
    tab.role("checkbox", f"Compare {b[:12]}").press("Space")
    tab.role("link", f"Compare {a[:12]} with {b[:12]}").press("Enter")
    expect(tab.page).to_have_url(f"{tab.root}#/compare/{a}/{b}")
    expect(tab.role("main")).to_be_focused()


def test_the_figures_are_those_of_the_service(tab, server, pair):
    assert server.post(pair.model).json()["cached"]
    stats = server.client.get("/stats").json()
    tab.open()
    expect(tab.section("Hit rate")).to_contain_text(re.compile(f"%{stats['hits']:,} hits? · {stats['misses']:,} miss"))
    shown = [tab.section(name).locator("strong").inner_text() for name in ("Hit rate", "Time saved", "Disk use")]
    assert float(shown[0].rstrip("%")) == pytest.approx(100 * stats["hit_rate"], abs=0.1)
    seconds = sum(float(n) * {"min": 60, "s": 1}[unit] for n, unit in re.findall(r"([\d.]+) (\w+)", shown[1]))
    assert seconds == pytest.approx(stats["seconds_saved"], rel=0.06, abs=0.06)
    size, unit = shown[2].split()
    assert float(size) * {"kB": 1e3, "MB": 1e6, "GB": 1e9}[unit] == pytest.approx(stats["size"], rel=0.01)


def test_a_running_job_is_kept_up_to_date_without_taking_the_focus(tab, server):
    with server.held_build() as post:
        key = post({"labels": {"suite": "web-running"}}, wait=0).json()["key"]
        tab.open("?label=suite%3Dweb-running")
        expect(tab.rows("Engines")).to_contain_text([re.compile("queued|building|load|calibrate")])
        (box := tab.role("checkbox", f"Compare {key[:12]}")).check()
    expect(tab.rows("Engines")).to_contain_text(["ready"])
    expect(box).to_be_checked()
    expect(box).to_be_focused()


def test_it_works_under_a_path_prefix(tab, pair):
    served, tab.root = tab.root, f"{tab.root}tools/trtcache/"  # the fixture fails any request outside of it
    tab.page.route(f"{tab.root}**", lambda it: it.continue_(url=it.request.url.replace(tab.root, served)))
    tab.open("?label=suite%3Dweb-pair&precision=int8")
    tab.rows("Engines").get_by_role("link", name="fragile.onnx").click()
    expect(tab.section("Calibration").get_by_role("img")).to_be_visible()
    expect(tab.rows("Layers").first).to_be_visible()


def test_a_proxys_error_page_is_shown_and_can_be_tried_again(tab, pair):
    tab.expected_statuses = {502}
    tab.page.route("**/stats", lambda it: it.fulfill(status=502, body="<h1>Bad Gateway</h1>"), times=1)
    tab.open()
    expect(tab.role("alert")).to_contain_text("status 502, and is not one of trtcache's: <h1>Bad Gateway</h1>")
    tab.press("Try again")
    expect(tab.section("Hit rate")).to_be_visible()


def test_every_word_matches_in_any_case_and_a_target_means_loads_there(tab, server, ranker):
    server.client.put("/aliases/web-search:prod", json={"keys": [ranker.ada["key"]]}).raise_for_status()
    server.client.put(f"/engines/{ranker.fp16['key']}/pin").raise_for_status()
    graph = f"?graph_hash={ranker.fp32['graph_hash']}"
    tab.open(graph)

    def shows(*records):
        expect(tab.role("status", "Count")).to_have_text(re.compile(f"^{len(records)} engines?$"))
        expect(tab.rows("Engines")).to_contain_text([it["key"][:12] for it in records])

    for box, text, found in [
        ("Search engines", "Ranker FP16", [ranker.fp16]),
        ("Search engines", "model", []),
        ("Search engines", "web-search:prod", [ranker.ada]),
        ("Search engines", "", [ranker.ada, ranker.fp16, ranker.fp32]),
        ("Loads on", "8.6", [ranker.fp16, ranker.fp32]),
        ("Loads on", "sm_89", [ranker.ada, ranker.fp16, ranker.fp32]),
        ("Label", "team=web-search", [ranker.fp16]),
        ("Label", "", [ranker.ada, ranker.fp16, ranker.fp32]),
    ]:
        tab.role("searchbox", box).fill(text)
        shows(*found)
    tab.role("checkbox", "Pinned").check()
    shows(ranker.fp16)
    server.client.delete(f"/engines/{ranker.fp16['key']}/pin").raise_for_status()


def test_newer_goes_back_one_page_after_a_reload(tab, ranker):
    tab.open(f"?graph_hash={ranker.fp32['graph_hash']}&limit=1")
    for record in (ranker.fp16, ranker.fp32):
        tab.press("Older")
        expect(tab.rows("Engines")).to_contain_text([record["key"][:12]])
    tab.page.reload()
    tab.press("Newer")
    expect(tab.rows("Engines")).to_contain_text([ranker.fp16["key"][:12]])
    expect(tab.role("status", "Count")).to_have_text("3 engines")


def test_a_deleted_engine_is_no_longer_ticked(tab, server):
    short = (record := server.build(models.dense()))["key"][:12]
    tab.open(f"?q={short}")
    tab.page.reload()  # This forgets what other tests have ticked.
    tab.role("checkbox", f"Compare {short}").check()
    expect(tab.page.get_by_text(f"Tick another to compare with {short}")).to_be_visible()
    tab.open_engine(record)
    tab.press("Delete")
    tab.confirm("Delete")
    expect(tab.page.get_by_text("Tick two to compare")).to_be_visible()
