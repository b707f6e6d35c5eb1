import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.service.build.partition.helpers import floats, loaded, parsed, run
from tests.support import models
from trtcache.errors import ExternalDataMissingError
from trtcache.graph.summarise import graph_hash
from trtcache_service.build.model import saved_model
from trtcache_service.build.model.saved_model import save_model


def _model():
    """With large weights in the main graph and in a subgraph."""
    text = """(bool c, float[20,20] x) => (float[20,20] y) {
        a = MatMul(x, w)  b = Add(a, small)
        y = If(c) <then_branch = t () => (float[20,20] o) { o = Add(b, inner) },
                   else_branch = e () => (float[20,20] p) { p = Neg(b) }> }"""
    proto = parsed(text, w=(20, 20), small=(20,))
    proto.graph.node[-1].attribute[0].g.initializer.append(models.weight("inner", 20, 20))
    return proto


@pytest.mark.parametrize(("limit", "names"), [(None, ["model.onnx"]), (3000, ["model.onnx", "model.onnx.data"])])
def test_the_saved_model_stands_alone(tmp_path, monkeypatch, limit, names):
    if limit:
        monkeypatch.setattr(saved_model, "MAX_MODEL_BYTES", limit)
    proto = _model()
    model = loaded(proto, tmp_path)
    before, expected = ir.to_proto(model), graph_hash(tmp_path / "whole.onnx")
    files = save_model(model, tmp_path, tmp_path / "saved")
    (tmp_path / "whole.onnx").unlink()
    assert [file.name for file in files] == names == sorted(it.name for it in (tmp_path / "saved").iterdir())
    assert (ir.to_proto(model), graph_hash(files[0])) == (before, expected)
    onnx.checker.check_model(files[0], full_check=True)
    feed = {"c": np.array(True), "x": floats(20, 20)}
    np.testing.assert_array_equal(run(files[0], feed)["y"], run(proto, feed)["y"])


def test_weights_are_never_in_memory_whole(tmp_path):
    model = loaded(parsed("(float x) => (float[?] y) {y = Add(x, w)}", w=np.ones(4 << 20, np.float32)), tmp_path)
    tracemalloc.start()
    (file,) = save_model(model, tmp_path, tmp_path / "saved")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20 < 16 << 20 < file.stat().st_size


def test_weights_that_end_early_are_an_error(tmp_path):
    model = loaded(_model(), tmp_path)
    (tmp_path / "whole.onnx").write_bytes(b"cut short")
    with pytest.raises(ExternalDataMissingError, match="end early"):
        save_model(model, tmp_path, tmp_path / "saved")
