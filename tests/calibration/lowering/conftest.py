import json
import tempfile
from pathlib import Path

import onnx_ir as ir
import pytest

from tests.calibration.helpers import make_dataset, normal
from trtcache.options import AccuracyOptions
from trtcache_calibration.calibrate.collect import collect
from trtcache_calibration.lowering.lower import Check, Conversion, lower

X = normal(48, 16)


@pytest.fixture
def lowered(tmp_path):
    def run(
        model,
        precision="int8",
        *,
        x=X,
        batch_size=8,
        limits=None,
        data_name="calibration_data",
        checks=True,
        fits=False,
        reference=None,
        on_progress=lambda *_: None,
        **changes,
    ):
        dataset = make_dataset(tmp_path, model, batch_size, x=x)
        statistics = collect(model, tmp_path, dataset, lambda _: None)
        scratch = Path(tempfile.mkdtemp(prefix="scratch", dir=tmp_path))
        check = Check(data=dataset, data_name=data_name, limits=AccuracyOptions(**limits or {}), reference=reference)
        members = {
            "precision": precision,
            "table": {} if precision == "int4" else statistics.scales("minmax"),
            "ranges": statistics.ranges(),
            "fit_data": dataset if fits else None,
        }
        before = ir.to_proto(model)
        conversion = Conversion(**members | changes)
        result = lower(model, conversion, check if checks else None, tmp_path, scratch, on_progress)
        assert ir.to_proto(model) == before
        json.dumps(result.accuracy.model_dump(), allow_nan=False)
        if fits or precision == "int4":  # The tests run the model from memory.
            ir.external_data.load_to_model(result.model)
        return result

    return run
