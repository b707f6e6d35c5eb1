"""A part is built for the whole model's target, whatever the first request typed and whatever else a machine has."""

import pytest

from tests.service.build.partition.helpers import floats, parsed
from tests.support.machine import H100, L4, TEN, Machine
from tests.support.server import Server
from trtcache.options import TargetOptions
from trtcache.store.manifests import EngineManifest
from trtcache.store.names import MANIFEST

_PARTITION = {"partition": True}


def _model():
    text = "(float[2,4,4] x) => (float[2] y) {a = MatMul(x, w)  b = Tanh(a)  c = Abs(b)  y = Det(c)}"
    return parsed(text, w=(4, 4))


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    machine = Machine(folder := tmp_path_factory.mktemp("targets"))
    with Server(folder, **machine.environment) as server:
        server.machine = machine
        yield server


def _manifest(server, record):
    return EngineManifest.load((server.entry(record) / MANIFEST).read_bytes())


def _store_as_typed(server, record):
    manifest = _manifest(server, record)
    part = manifest.parts[0]
    options = part.request.options.model_copy(update={"target": TargetOptions()})
    part.request = part.request.model_copy(update={"options": options})
    (server.entry(record) / MANIFEST).write_bytes(manifest.dump())


@pytest.mark.parametrize("as_released", [False, True])
def test_a_hit_on_a_machine_with_a_second_kind_of_gpu(host, as_released):
    host.machine.become(gpus=[L4])
    first = host.build(model := _model(), _PARTITION)
    if as_released:
        _store_as_typed(host, first)
    else:
        stored = _manifest(host, first).parts[0].request.options.target
        assert (stored.backend, stored.version, stored.gpu) == ("tensorrt", TEN, "NVIDIA L4")
    host.machine.become(gpus=[H100, L4])
    named = _PARTITION | {"target": {"gpu": "l4"}}
    again = host.post(model, named).json()
    assert (again.get("cached"), again.get("parts")) == (True, first["parts"]), again

    host.client.delete(f"/engines/{first['parts'][0]['key']}")
    assert host.build(model, named)["parts"][0]["key"] == first["parts"][0]["key"]


def test_a_part_for_many_gpus_is_not_tied_to_the_one_that_was_named(host):
    host.machine.become(gpus=[L4])
    target = {"hardware_compatibility": "ampere_plus"}
    first = host.build(model := _model(), _PARTITION | {"target": target | {"gpu": "L4"}})
    host.machine.become(gpus=[H100])
    assert host.post(model, _PARTITION | {"target": target}).json().get("parts") == first["parts"]


def test_native_calibration_of_a_part_keeps_the_gpu_that_was_named(host):
    host.machine.become(gpus=[H100, L4])
    options = {
        "precision": "int8",
        "calibration": {"method": "native"},
        "accuracy": {"on_miss": "warn"},
        "target": {"hardware_compatibility": "ampere_plus", "gpu": "L4"},
    }
    record = host.build(_model(), _PARTITION | options, calibration_data=floats(4, 2, 4, 4))
    part = host.get(record["parts"][0]).json()
    assert part["key_parts"]["calibration"]["calibrator"]["gpu"] == "NVIDIA L4"
