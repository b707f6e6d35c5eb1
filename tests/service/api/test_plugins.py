import numpy as np
import pytest

from tests.support import models, plugins
from tests.support.server import Server, problem


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin-host")
    files = {"libscale.so": plugins.library(), "libort.so": plugins.operator_library(), "notes.so": b"no library"}
    with Server(folder, "--plugin-dir", str(plugins.install(folder / "plugins", files))) as server:
        yield server


def test_a_compiled_operator_builds_once_it_is_named_and_a_changed_byte_is_a_new_key(host):
    model, named = plugins.model(), {"plugins": ["libscale.so"]}
    assert "'libscale.so' provides ScaleBy" in problem(host.post(model), 422, "unsupported_operator")
    record = host.build(model, named)
    (needed,) = host.get(record, "info").json()["trtcache"]["plugins"]
    assert (needed["name"], needed["sha256"]) == next(iter(record["key_parts"]["plugins"].items()))

    def hit():
        return host.client.post("/engines", json={"model": models.digest(model), "options": named}).json()

    assert [hit()["cached"] for _ in range(10)] == [True] * 10
    plugins.install(host.folder / "plugins", {"libscale.so": plugins.with_a_changed_byte(plugins.library())})
    other = hit()
    assert (other["key"] != record["key"], other["miss"]["changed"]) == (True, ["plugins"])
    assert host.get(other, params={"wait": 150}).json()["status"] == "ready"


def test_an_embedded_plugin_is_in_the_engine(host):
    record = host.build(plugins.model(), {"plugins": ["libscale.so"], "embed_plugins": True})
    assert (host.folder / "plugins" / "libscale.so").read_bytes() in host.get(record, "blob").content
    assert host.get(record, "info").json()["trtcache"]["plugins"][0]["embedded"] is True


def test_calibration_asks_for_an_operator_library_and_counts_only_that(host):
    model, data = plugins.model(), np.random.default_rng(0).normal(size=(8, 32)).astype(np.float32)
    options = {"precision": "int8", "plugins": ["libscale.so"]}
    detail = problem(host.post(model, options, calibration_data=data), 422, "unsupported_operator")
    assert ("operator library" in detail, "calibration table" in detail) == (True, True)
    table = host.post(model, {"plugins": ["libort.so"]}, route="/calibrations", calibration_data=data).json()
    assert list(table["key_parts"]["operator_libraries"]) == ["libort.so"]
    record = host.build(model, options | {"plugins": ["libscale.so", "libort.so"]}, calibration_data=data)
    assert (record["calibration"]["key"], record["calibration"]["cached"]) == (table["key"], True)


def test_a_missing_or_broken_library_is_named_and_the_service_lives(host, server):
    model = plugins.model()
    assert "libscale.so" in problem(host.post(model, {"plugins": ["libscal.so"]}), 422, "plugin_error")
    assert "notes.so" in problem(host.post(model, {"plugins": ["notes.so"]}), 422, "plugin_error")
    problem(host.post(model, {"plugins": ["../plugins/libscale.so"]}), 422, "plugin_error")
    assert "PLUGIN_DIR" in problem(server.post(model, {"plugins": ["libscale.so"]}), 422, "plugin_error")
    plugins.install(host.folder / "plugins", {"libcrash.so": plugins.on_loading("raise(SIGSEGV)")})
    assert "libcrash.so" in problem(host.post(model, {"plugins": ["libcrash.so"]}), 422, "plugin_error")
    items = {item["name"]: item for item in host.client.get("/plugins").json()["items"]}
    assert [name for name, item in items.items() if item["problems"]] == ["libcrash.so", "notes.so"]
    assert host.post(model, {"plugins": ["libscale.so"]}, route="/analyses").json()["supported"] is True
