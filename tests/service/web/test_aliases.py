"""Setting, promoting, rebuilding, rolling back and restoring aliases."""

import re

import pytest

from tests.support import models

expect = pytest.importorskip("playwright.sync_api").expect


def point(server, name, *records, **body):
    body = body if "members" in body else body | {"keys": [it["key"] for it in records]}
    return server.client.put(f"/aliases/{name}", json=body).raise_for_status().json()


def stored(server, name):
    return server.client.get(f"/aliases/{name}/history").raise_for_status().json()


def keys_of(server, name):
    return {it["key"] for it in stored(server, name)["engines"]}


def short(record):
    return record["key"][:12]


def test_a_release_by_keyboard_from_a_new_alias_to_promotion_to_rollback(tab, server, ranker):
    keyboard = tab.page.keyboard

    def press(name, within=None):
        button = (within or tab.page).get_by_role("button", name=name, exact=True).first
        expect(button).to_be_enabled()
        tab.tab_to(button)
        keyboard.press("Enter")

    def start(record, message):
        tab.open_engine(record)
        expect(tab.section("Engine")).to_contain_text(record["key"])
        press("Alias or promote…")
        tab.tab_to(tab.role("combobox", "Alias"))
        keyboard.type("Web:Prod")
        keyboard.press("Tab")
        keyboard.type(message)

    start(ranker.fp32, "First release")
    press("Create alias")
    expect(tab.section("Now")).to_contain_text(re.compile("Revision 1.*First release.*ranker.onnx.*FP32.*default GPUs"))

    start(ranker.fp16, "Half the size")
    tab.section("Check before moving").wait_for()
    tab.choose_file("validation_data", "samples.npy", ranker.data)
    press("Check and promote")
    expect(tab.section("The check passed")).to_contain_text(f"{short(ranker.fp16)} against {short(ranker.fp32)}")
    assert keys_of(server, "web:prod") == {ranker.fp16["key"]}
    expect(tab.role("article", "Revision 1")).to_contain_text(f"sha256:{ranker.fp32['engine']['sha256'][:12]}")

    press("Roll back…")
    expect(tab.rows("Before and after")).to_have_text([re.compile(f"{short(ranker.fp16)}.*{short(ranker.fp32)}")])
    tab.tab_to(tab.role("dialog").get_by_role("textbox"))
    keyboard.type("Slower on the L4")
    press("Roll back", tab.role("dialog"))
    expect(tab.role("status")).to_have_text("web:prod is now at revision 3.")
    assert (keys_of(server, "web:prod"), stored(server, "web:prod")["message"]) == (
        {ranker.fp32["key"]},
        "Slower on the L4",
    )


def test_a_refused_promotion_shows_the_figures_and_obeys_the_limits(tab, server, ranker):
    point(server, "web-refused", ranker.fp32, ranker.ada)
    tab.expected_statuses = {422}
    tab.open(f"move?alias=web-refused&add={ranker.other['key']}")
    tab.press("Check and promote")
    expect(tab.role("alert")).to_contain_text("Choose a file in “Validation data”")
    tab.choose_file("validation_data", "samples.npy", ranker.data)
    tab.press("Check and promote")
    expect(tab.role("alert")).to_contain_text("below “Least cosine” 0.99")
    asked = {"key": ranker.fp32["key"], "other": ranker.other["key"], "validation_data": models.digest(ranker.data)}
    cosine = server.client.post("/comparisons", json=asked).json()["cosine"]
    expect(tab.rows("Compared outputs")).to_contain_text([f"{cosine:.12f}"[:-7]])
    assert stored(server, "web-refused")["revision"] == 1

    tab.field("Least cosine").fill("-1")
    tab.field("Least top-1 agreement").fill("0.9")
    tab.press("Check and promote")
    expect(tab.role("alert")).to_contain_text("below “Least top-1 agreement” 0.9")
    tab.field("Least top-1 agreement").fill("")
    tab.press("Check and promote")
    expect(tab.role("status")).to_have_text("web-refused is now at revision 2.")
    # The new engine also serves the nodes of the 8.9 engine.
    expect(tab.role("main")).not_to_contain_text("no longer an engine")


def test_a_move_shows_each_kind_of_node_drops_what_it_overlaps_and_removes_one_engine(tab, server, ranker):
    point(server, "web-overlap", ranker.fp32, ranker.ada)
    tab.open(f"move?alias=web-overlap&add={ranker.fp16['key']}")
    rows, new = tab.rows("Before and after"), short(ranker.fp16)
    others = re.compile(f"sm_80 sm_86 sm_120.*{short(ranker.fp32)}.*{new}")
    expect(rows).to_have_text([others, re.compile(f"sm_89.*{short(ranker.ada)}.*{new}")])
    tab.role("checkbox", f"Include {short(ranker.ada)}").check()
    expect(rows).to_have_text([others, re.compile("sm_89.*The same")])
    tab.press("Move without a check…")
    tab.confirm("Go back")
    assert stored(server, "web-overlap")["revision"] == 1
    tab.press("Move without a check…")
    tab.confirm("Move")
    expect(tab.section("Now")).to_contain_text("Revision 2")
    assert keys_of(server, "web-overlap") == {ranker.fp16["key"], ranker.ada["key"]}

    tab.press("Promote or change…")
    tab.role("checkbox", f"Include {new}").uncheck()
    expect(rows.first).to_contain_text("No engine")
    expect(tab.role("list", "Warnings")).to_have_text("Some nodes will no longer get an engine.")
    tab.press("Move…")
    tab.confirm("Move")
    expect(tab.section("Now")).to_contain_text("Revision 3")
    assert keys_of(server, "web-overlap") == {ranker.ada["key"]}

    tab.open("aliases")
    tab.role("searchbox", "Search aliases").fill("overlap RANKER")
    expect(tab.rows("Aliases")).to_have_text([re.compile("web-overlap.*ranker.onnx.*FP32.*sm_89")])


def test_after_someone_elses_move_the_page_reloads_and_the_next_try_works(tab, server, ranker):
    point(server, "web-race", ranker.fp32)
    tab.expected_statuses = {412}
    tab.open(f"move?alias=web-race&add={ranker.fp16['key']}")
    tab.press("Move without a check…")
    point(server, "web-race", ranker.other)
    tab.confirm("Move")
    expect(tab.role("alert")).to_contain_text("Someone else changed web-race first")
    expect(tab.rows("Before and after")).to_contain_text([short(ranker.other)])
    tab.press("Move without a check…")
    tab.confirm("Move")
    expect(tab.section("Now")).to_contain_text("Revision 3")

    point(server, "web-race", ranker.ada)
    tab.role("button", "Roll back…").first.click()
    expect(tab.role("alert")).to_contain_text("Someone else changed web-race first")
    expect(tab.section("Now")).to_contain_text("Revision 4")


def test_members_are_named_and_promoted_on_their_own_data(tab, server, ranker):
    tab.open("move?alias=web-members")
    for member, record in (("encoder", ranker.fp32), ("decoder", ranker.other)):
        tab.role("searchbox", "Add an engine").fill(short(record))
        tab.press(f"Add {short(record)}")
        tab.role("combobox", f"Member of {short(record)}").fill(member)
    tab.press("Create alias")
    expect(tab.section("Now")).to_contain_text(re.compile("decoder.*untrained.onnx.*encoder.*ranker.onnx"))

    tab.open(f"move?alias=web-members&add={ranker.fp16['key']}")
    expect(tab.rows("Before and after")).to_contain_text(["The same", short(ranker.fp16)])
    expect(tab.field("Validation data for encoder")).to_be_visible()
    tab.choose_file("validation_data", "samples.npy", ranker.data)
    tab.press("Check and promote")
    expect(tab.section("Now")).to_contain_text("Revision 2")
    members = {name: [it["key"] for it in own] for name, own in stored(server, "web-members")["members"].items()}
    assert members == {"encoder": [ranker.fp16["key"]], "decoder": [ranker.other["key"]]}


def test_an_alias_is_rebuilt_for_another_gpu(tab, server, ranker):
    point(server, "web-rebuilt", ranker.other)
    tab.open_alias("web-rebuilt")
    tab.press("Rebuild…")
    tab.press("Rebuild and add")
    expect(tab.rows("Rebuilt engines")).to_contain_text(["It is for this target already"])
    tab.role("checkbox", "8.6").check()
    tab.press("Ask without building")
    expect(tab.rows("Rebuilt engines")).to_contain_text(["It would be built"])
    tab.press("Rebuild and add")
    expect(tab.section("Now")).to_contain_text("Revision 2")
    targets = sorted(it["target"]["compute_capability"] for it in stored(server, "web-rebuilt")["engines"])
    assert targets == [[], ["8.6"]]


def test_deleting_an_engine_warns_of_the_rollback_that_needs_it(tab, server, ranker):
    point(server, "web-needs", old := server.build(models.dense()))
    tab.expected_statuses = {404, 409}
    tab.open_engine(old)
    tab.press("Delete")
    tab.confirm("Delete")
    expect(tab.role("alert").get_by_role("link")).to_have_text("Open web-needs")

    point(server, "web-needs", ranker.fp32)
    tab.press("Delete")
    expect(tab.role("dialog")).to_contain_text("Revision 1 of web-needs needs it. A rollback to that would fail.")
    tab.confirm("Delete")
    expect(tab.section("Hit rate")).to_be_visible()
    tab.open_alias("web-needs")
    tab.section("History").get_by_role("button", name="Roll back…").click()
    expect(tab.role("alert")).to_contain_text("An engine of revision 1 was deleted or evicted.")


def test_on_a_phone_an_alias_is_deleted_restored_and_rolled_back(tab, server, ranker):
    for record in (ranker.fp32, ranker.fp16):
        point(server, "web-phone", record)
    tab.page.set_viewport_size({"width": 360, "height": 640})
    tab.open_alias("web-phone")
    tab.press("Delete…")
    tab.confirm("Delete")
    expect(tab.role("status")).to_have_text("Deleted web-phone.")
    tab.role("link", "Aliases").click()
    tab.rows("Deleted aliases").get_by_role("link", name="web-phone").click()
    tab.role("button", "Restore…").first.click()
    tab.confirm("Restore")
    expect(tab.section("Now")).to_contain_text("Revision 4")
    assert keys_of(server, "web-phone") == {ranker.fp16["key"]}

    button = tab.role("article", "Revision 1").get_by_role("button", name="Roll back…")
    tab.page.evaluate("scrollTo(0, document.body.scrollHeight)")
    assert tab.is_on_screen(button)
    button.click()
    (last := tab.role("dialog").get_by_role("button", name="Roll back")).wait_for()
    assert tab.is_on_screen(last)
    last.click()
    expect(tab.section("Now")).to_contain_text("Revision 5")
    expect(tab.section("Now")).to_contain_text("Back to revision 1")
    assert keys_of(server, "web-phone") == {ranker.fp32["key"]}


def test_a_long_history_is_shown_ten_revisions_at_a_time(tab, server, ranker):
    for record in (ranker.fp32, ranker.fp16) * 6:
        point(server, "web-long", record)
    tab.open_alias("web-long")
    expect(tab.section("History").get_by_role("article")).to_have_count(10)
    tab.press("Show older (1)")
    expect(tab.role("article", "Revision 1")).to_be_focused()
