"""The page on a service as a team has it: with tokens, signing, and classic TensorRT (its test double) on two GPUs."""

import re

import pytest

from tests.support import models
from tests.support.machine import H100, L4, Machine
from tests.support.server import Server
from trtcache_service.engines.signing.key import create_signing_key
from trtcache_service.tokens import create_token

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokens") / "tokens"
    by_name = {scope: create_token(path, scope, scope) for scope in ("read", "build", "admin")}
    return path, by_name | {"speech": create_token(path, "speech", "build", ["speech-*"])}


@pytest.fixture(scope="module")
def server(browser, tokens, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (machine := Machine(folder)).become(gpus=(L4, H100))
    create_signing_key(key := folder / "signing.pem")
    settings = {"TRTCACHE_SIGNING_KEY": str(key), "TRTCACHE_MAX_BUILDS": "1"}
    with Server(folder, "--tokens-file", tokens[0], **machine.environment | settings) as running:
        running.client.headers["Authorization"] = f"Bearer {tokens[1]['build']}"
        yield running


@pytest.fixture(scope="module")
def released(server):
    """An engine that the aliases of two teams have moved to."""
    records = [server.build(models.dense(), {"target": {"gpu": "L4"}}) for _ in range(2)]
    for name in ("speech-asr", "vision"):
        for record in records:
            server.client.put(f"/aliases/{name}", json={"keys": [record["key"]]}).raise_for_status()
    return records[-1]


def sign_in(tab, token, fragment):
    tab.expected_statuses.add(401)
    tab.open(fragment)
    give(tab, token, "needs a token")


def give(tab, token, reason):
    expect(tab.role("dialog")).to_contain_text(reason)
    tab.role("dialog").get_by_role("textbox").fill(token)
    tab.page.keyboard.press("Enter")


def test_a_token_is_asked_for_and_serves_progress_log_and_downloads(tab, server, tokens):
    read, build = tokens[1]["read"], tokens[1]["build"]
    tab.expected_statuses, urls = {401}, []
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
    expect(tab.role("button", "Build")).to_be_disabled()
    tab.press("Change token")
    give(tab, build, "The present token stays")
    tab.press("Ask without building")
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


def test_a_mistyped_token_leaves_the_old_one_and_a_read_token_sees_why_buttons_are_off(tab, tokens, released):
    sign_in(tab, tokens[1]["read"], f"engines/{released['key']}")
    tab.press("Change token")
    give(tab, tokens[1]["admin"][:-1], "The present token stays")
    expect(tab.role("dialog").get_by_role("alert")).to_contain_text("unknown or revoked")
    tab.confirm("Cancel")
    tab.page.reload()
    expect(tab.role("banner")).to_contain_text("read · read")
    expect(tab.role("button", "Download engine")).to_be_enabled()
    for name in ("Alias or promote…", "Rebuild…", "Pin", "Delete"):
        expect(tab.role("button", name)).to_be_disabled()
    expect(tab.page.get_by_text("Delete: The token read has the scope read, and needs admin.")).to_be_visible()
    tab.open("import")
    expect(tab.role("button", "Import")).to_be_disabled()


def test_a_teams_token_can_move_only_its_own_aliases(tab, tokens, released):
    reason = "The token speech may change only the aliases speech-*."
    sign_in(tab, tokens[1]["speech"], "aliases/vision")
    expect(tab.page.get_by_text(f"Promote or change, Roll back, Rebuild: {reason}")).to_be_visible()
    expect(tab.section("History").get_by_role("button", name="Roll back…")).to_be_disabled()
    tab.open(f"move?alias=vision-new&add={released['key']}")
    expect(tab.page.get_by_text(f"Create alias: {reason}")).to_be_visible()
    expect(tab.role("button", "Create alias")).to_be_disabled()

    tab.open_alias("speech-asr")
    tab.role("button", "Roll back…").first.click()
    tab.confirm("Roll back")
    expect(tab.section("Now")).to_contain_text(re.compile("Revision 3.* by speech"))


def test_signed_engines_and_revisions_offer_their_attestations_and_an_admin_signs(tab, server, tokens, released):
    sign_in(tab, tokens[1]["admin"], f"engines/{released['key']}")
    expect(tab.section("Source")).to_contain_text(re.compile("Built bybuild.*Signed"))
    assert tab.download("Attestation")[1] == server.get(released, "attestation").content

    (server.cache / "v1/aliases/vision/2/attestation.json").unlink()
    tab.open_alias("vision")
    expect(tab.section("Now")).to_contain_text("Not signed")
    assert tab.download("Attestation")[1] == server.client.get("/aliases/vision/attestation?revision=1").content
    tab.press("Sign…")
    tab.confirm("Sign")
    expect(tab.section("Now").get_by_role("button", name="Attestation")).to_be_visible()


def test_a_queued_job_shows_its_place(tab, server, tokens):
    with server.held_build() as post:
        on_l4 = {"target": {"gpu": "L4"}}
        post(on_l4, wait=0)
        server.worker()
        first, second = (server.post(models.dense(), on_l4, wait=0).json() for _ in range(2))
        sign_in(tab, tokens[1]["read"], "?status=queued")
        expect(tab.rows("Engines")).to_contain_text(["queued, place 2", "queued, place 1"])
        tab.open_engine(second)
        expect(tab.section("Progress")).to_contain_text("at place 2 in the queue")
        admin = {"Authorization": f"Bearer {tokens[1]['admin']}"}
        server.client.post(f"/engines/{first['key']}/cancel", headers=admin).raise_for_status()
        expect(tab.section("Progress")).to_contain_text("next in the queue")
