"""Loading a new engine through NVIDIA's Python bindings, which differ from the C++ calls that they wrap."""

import re

import pytest

from tests.support import models
from tests.support.machine import L4, OLDEST
from tests.support.server import problem

STREAMING = {"builder": {"weight_streaming": True}}


def budget_mib(server, record):
    return int(re.findall(r"keeps (\d+) MiB of weights", server.get(record, "log").text)[-1])


# The test double's engine needs 8 GiB besides its weights. TensorRT's own budgets would wrap to -1 GiB and to 0.
@pytest.mark.parametrize(("free_gib", "expected_mib"), [(23, 11520), (12, 3072), (7, 0)])
def test_streamed_weights_get_most_of_the_memory_that_is_free(classic, machine, free_gib, expected_mib):
    machine.become(gpus=[L4 | {"free_gib": free_gib}])
    record = classic.build(models.dense(), STREAMING)
    assert (budget_mib(classic, record), record["warnings"]) == (expected_mib, [])


def test_a_budget_that_tensorrt_does_not_take_is_noticed(classic, machine):
    machine.become(fault="only an empty budget")
    record = classic.build(models.dense(), STREAMING)
    assert budget_mib(classic, record) == 0
    assert "timed with all its weights streamed" in record["warnings"][0]

    machine.become(fault="no budget")
    detail = problem(classic.post(models.dense(), STREAMING), 422, "build_failed")
    assert "takes no weight streaming budget: ICudaEngine::setWeightStreamingBudgetV2" in detail


def test_a_profile_that_tensorrt_refuses_fails_the_build_with_its_reason(classic, machine):
    machine.become(fault="refused profile")
    profiles = [{"x": {"min": [1, 32], "max": [size, 32]}} for size in (4, 16)]
    detail = problem(classic.post(models.dense("batch"), {"profiles": profiles}), 422, "build_failed")
    assert "refuses profile 1: IExecutionContext::setOptimizationProfileAsync" in detail


def test_the_layers_come_from_an_older_log_where_the_inspector_cannot_be_read(classic, machine):
    machine.become(OLDEST, fault="broken inspector")
    record = classic.build(models.conv(), {"precision": "int8"}, calibration_data=models.images())
    info = classic.get(record, "info").json()
    assert (info["trtcache"]["source"], info["trtcache"]["layers_by_precision"]["Int8"]) == ("build_log", 2)
    assert not [warning for warning in record["warnings"] if "lists no layers" in warning]
