"""Markup in names stays text, and every view fits a phone and can be read in light and dark."""

import pytest
from onnx import helper

from tests.support import models

expect = pytest.importorskip("playwright.sync_api").expect

_MODEL, _INPUT, _TENSOR, _LAYER, _KEPT, _LABEL = (
    f"<img src=x onerror=alert('{what}')>&amp;</td>{'w' * 60}"
    for what in ("model", "input", "tensor", "layer", "kept", "label")
)
_MODEL = _MODEL.replace("/", "")  # A file's name has no slash.

# The least contrast, as WCAG counts it, of any text against the nearest background behind it.
_LEAST_CONTRAST = """() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const light = (colours) => {
    for (const colour of colours) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((it) => ((it / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (it) => (it ? [...behind(it.parentElement), getComputedStyle(it).backgroundColor] : []);
  const hasText = (it) => [...it.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
  return Math.min(...[...document.querySelectorAll("body :not(option)")].filter(hasText).map((it) => {
    const [a, b] = [light(behind(it)), light([getComputedStyle(it).color])];
    return Math.max(a / b, b / a);
  }));
}"""


@pytest.fixture(scope="module")
def marked(browser, server):
    nodes = [
        helper.make_node("Conv", [_INPUT, "w1"], [_TENSOR], name=_LAYER),
        helper.make_node("Conv", [_TENSOR, "w2"], ["__proto__"], name=_KEPT),
    ]
    weights = [models.weight(name, 32, 32, 1, 1) for name in ("w1", "w2")]
    model = models.model(nodes, [models.tensor(_INPUT, ["n", 32, 8, 8])], [models.tensor("__proto__", None)], weights)
    options = models.batches(_INPUT, 1, 2, 32, 8, 8) | {"precision": "int8", "keep_float": [_KEPT]}
    options["labels"] = {"<b>": _LABEL}
    return model, server.build(model, options, calibration_data=models.images(), name=_MODEL)


def views(tab, server, marked, pair):
    """Opens each view in turn, with all its details, and yields the names that it must show."""
    model, record = marked
    tab.open(f"?q={record['key']}")
    tab.rows("Engines").first.wait_for()
    yield [_MODEL, f"<b>={_LABEL}"]

    tab.open_engine(record)
    tab.rows("Layers").first.wait_for()
    tab.section("Calibration").get_by_title(_TENSOR, exact=True).click()
    expect(tab.role("heading", _TENSOR)).to_be_visible()
    tab.page.locator("details").evaluate_all("all => all.forEach((it) => (it.open = true))")
    expect(tab.role("group", "Messages")).to_contain_text("Step: publish")
    expect(tab.page).to_have_title(f"{_MODEL} · trtcache")
    yield [_MODEL, _INPUT, _TENSOR, _LAYER, _KEPT, _LABEL, "__proto__"]

    tab.open(f"compare/{pair.fp32['key']}/{record['key']}")
    tab.rows("Layers that differ").first.wait_for()
    yield [_MODEL, _INPUT, _LAYER]

    for key in (pair.fp32["key"], record["key"]):
        server.client.put("/aliases/web-marked", json={"keys": [key], "message": _LABEL}).raise_for_status()
    tab.open("aliases")
    tab.rows("Aliases").first.wait_for()
    yield [_MODEL]

    tab.open_alias("web-marked")
    expect(tab.page.get_by_text("Not signed")).to_have_count(2)
    yield [_MODEL, _LABEL]

    tab.open(f"move?alias=web-marked&add={pair.fp32['key']}")
    tab.rows("Before and after").first.wait_for()
    yield [_MODEL]

    tab.open("import")
    tab.choose_file("engine", "model.engine", b"plan")
    tab.section("Where the plan loads").wait_for()
    yield []

    tab.expected_statuses = {422}
    tab.open_empty_form()
    tab.choose_file("model", _MODEL, model)
    tab.press("Build")
    tab.role("alert").wait_for()
    yield [_INPUT]


def test_markup_in_names_stays_text_and_is_legible_on_a_phone(tab, server, marked, pair):
    tab.page.set_viewport_size({"width": 360, "height": 700})
    for names in views(tab, server, marked, pair):
        text = tab.role("main").text_content()
        assert [name for name in names if name not in text] == []
        assert tab.page.locator("main img, main script").count() == 0
        assert tab.page.evaluate("document.documentElement.scrollWidth") <= 360

        backgrounds = set()
        for scheme in ("light", "dark"):
            tab.page.emulate_media(color_scheme=scheme)
            assert 4.5 <= tab.page.evaluate(_LEAST_CONTRAST) <= 21
            backgrounds.add(tab.page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2
