"""The page on a service as a team has it: with tokens, and classic TensorRT (its test double) on two GPUs."""

import re

import pytest

from tests.support import models
from tests.support.machine import H100, L4, Machine
from tests.support.server import Server
from trtcache_service.tokens import create_token

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokens") / "tokens"
    return path, {scope: create_token(path, scope, scope) for scope in ("read", "build")}


@pytest.fixture(scope="module")
def server(browser, tokens, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (machine := Machine(folder)).become(gpus=(L4, H100))
    with Server(folder, "--tokens-file", tokens[0], **machine.environment) as running:
        running.client.headers["Authorization"] = f"Bearer {tokens[1]['build']}"
        yield running


def give(tab, token, reason):
    expect(tab.role("dialog")).to_contain_text(reason)
    tab.role("dialog").get_by_role("textbox").fill(token)
    tab.page.keyboard.press("Enter")


def test_a_token_is_asked_for_and_serves_progress_log_and_downloads(tab, server, tokens):
    read, build = tokens[1].values()
    tab.expected_statuses, urls = {401, 403}, []
    tab.page.on("request", lambda request: urls.append(request.url))
    tab.open()
    expect(tab.role("dialog")).to_be_visible()
    tab.page.keyboard.press("Escape")
    expect(tab.role("alert")).to_contain_text("unauthorized")
    tab.press("Try again")
    give(tab, "wrong", "needs a token")
    give(tab, f" {read} ", "unknown or revoked")
    expect(tab.section("Hit rate")).to_be_visible()

    with server.held_build() as post:
        tab.open_engine(record := post({"target": {"gpu": "L4"}}, wait=0).json())
        expect(tab.role("list", "Steps so far")).to_contain_text("load")
        expect(tab.role("group", "Messages")).to_contain_text("Step: load")
    blob = server.get(record, params={"wait": 120}).json()["links"]["blob"]
    sent = server.client.get(blob)
    assert tab.download("Download engine") == (
        re.search('"(.*)"', sent.headers["content-disposition"])[1],
        sent.content,
    )

    tab.open_empty_form()
    tab.choose_file("model", "again.onnx", (server.folder / "held.onnx").read_bytes())
    tab.press("Ask without building")
    give(tab, build, "has the scope read")
    expect(tab.role("status")).to_contain_text("Not in the cache")

    stored = "[Object.values(sessionStorage), localStorage.length, document.cookie]"
    assert tab.page.evaluate(stored) == [[build], 0, ""]
    assert not [url for url in urls if read in url or build in url]
    tab.press("Forget token")
    expect(tab.role("dialog")).to_be_visible()
    assert tab.page.evaluate(stored) == [[], 0, ""]


def test_the_gpu_is_chosen_and_what_ran_on_it_is_shown(tab, server, tokens):
    tab.expected_statuses = {401}
    tab.open_empty_form()
    give(tab, tokens[1]["build"], "needs a token")
    tab.choose_file("model", "dense.onnx", models.dense())
    tab.field("Target").select_option(tab.page.get_by_role("option", name="H100").get_attribute("value"))
    tab.press("Build")
    record = server.get({"key": tab.shown_key()}, params={"wait": 120}).json()
    assert record["target"]["gpu"] == H100["name"]
    expect(tab.section("Engine")).to_contain_text(f"{H100['name']}, sm_90, 132 SMs")
    expect(tab.section("Accuracy")).to_contain_text(re.compile(f"On {H100['name']}.*random inputs.*ms, the median"))
    expect(tab.rows("Layers").first).to_be_visible()
    exported = server.get(record, "export", params={"format": "triton"}).content
    assert tab.download("Export for Triton")[1] == exported
