"""One Chromium for all tests of the web page. Every test is watched for console errors and outside requests."""

import re
import shutil
from types import SimpleNamespace

import pytest

from tests.service.web.tab import Tab
from tests.support import models

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="package")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="the web page's tests need Playwright")
    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("the web page's tests need chromium on PATH")
    api.expect.set_options(timeout=60_000)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_FLAGS)


@pytest.fixture(scope="package")
def _tab(browser):
    """Shared, as a new tab costs more than most tests."""
    return Tab(browser.new_page())


@pytest.fixture
def tab(_tab, server):
    _tab.begin(server)
    yield _tab
    faults, requests = _tab.end()
    assert faults == []
    assert requests
    assert [url for url in requests if not re.match(f"(blob:)?{re.escape(_tab.root)}", url)] == []


@pytest.fixture(scope="package")
def pair(browser, server):
    """One model in FP32 and in INT8, where repair leaves the layer `second` in float."""
    model, data = models.fragile()
    model.graph.output[0].name = model.graph.node[-1].output[0] = "y_of_pair"  # No other entry may be a nearer miss.
    labels = {"suite": "web-pair"}
    fp32 = server.build(model, {"labels": labels}, name="fragile.onnx")
    options = {"precision": "int8", "calibration": {"method": "percentile", "percentile": 99}, "labels": labels}
    options |= {"accuracy": {"min_cosine": 0.9}, "quantization": {"smoothing": False}}
    return SimpleNamespace(
        model=model, data=data, fp32=fp32, int8=server.build(model, options, calibration_data=data, name="fragile.onnx")
    )


@pytest.fixture(scope="package")
def ranker(browser, server):
    """The engines of a release: one model for the default GPUs, in FP16 and for 8.9 alone, and a different model."""

    model = models.dense()
    return SimpleNamespace(
        model=model,
        data=models.images(1).reshape(64, 32),
        fp32=server.build(model, name="ranker.onnx"),
        fp16=server.build(model, {"precision": "fp16", "labels": {"Team": "Web-Search"}}, name="ranker.onnx"),
        ada=server.build(model, {"target": {"compute_capability": "8.9"}}, name="ranker.onnx"),
        other=server.build(models.dense(), name="untrained.onnx"),
    )
