"""The steps that precision.py runs in processes of their own. Each prints its results as one line of JSON.

Usage: precision_contenders.py STEP ARGUMENT...
Imports are inside the steps, because the peers live in another environment. No clock includes them.
"""

import json
import random
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def trtcache(model: str, data: str, output: str, precision: str, repair: str = "") -> dict[str, float]:
    """What a build does before TensorRT, with default options. Without `repair`, nothing is checked."""
    import onnx_ir as ir
    from onnx_ir.passes.common import NameFixPass

    from trtcache.graph.canonical import canonical_proto
    from trtcache.graph.model import Model
    from trtcache.graph.skeleton import MODEL_FILE
    from trtcache.graph.summarise import summarise
    from trtcache.options import AccuracyOptions, CalibrationOptions
    from trtcache_calibration.calibrate.collect import collect
    from trtcache_calibration.data.datasets import Dataset
    from trtcache_calibration.lowering.lower import lower
    from trtcache_calibration.tables.text import format_table, parse_table

    start = time.perf_counter()
    options, folder, source = CalibrationOptions(), Path(model).parent, Model(Path(model))
    loaded = ir.from_proto(canonical_proto(source, source.weights({}), {MODEL_FILE: Path(model).name}))
    ir.external_data.set_base_dir(loaded.graph, folder)
    NameFixPass()(loaded)
    dataset = Dataset(Path(data), summarise(source, {}).inputs, options.batch_size)
    statistics = collect(loaded, folder, dataset, lambda _: None, histograms=precision == "int8")
    table = None
    if precision == "int8":
        table = parse_table(format_table(statistics.scales(options.method, options.percentile), options.method))
    lowering = lower(
        loaded,
        precision=precision,
        remainder="fp32",
        table=table,
        ranges=statistics.ranges(),
        keep_float=(),
        check=dataset if repair else None,
        limits=AccuracyOptions(),
        data_name="calibration_data",
        weights_dir=folder,
        scratch=Path(tempfile.mkdtemp(dir=folder)),
        on_progress=lambda step, fraction: None,
    )
    ir.save(lowering.model, output, external_data=f"{Path(output).name}.data")
    return {"seconds": time.perf_counter() - start}


def modelopt(model: str, data: str, output: str, precision: str) -> dict[str, float]:
    import onnx
    from modelopt.onnx.autocast import convert_to_mixed_precision
    from modelopt.onnx.quantization import quantize

    start = time.perf_counter()
    arrays = dict(np.load(data))
    if precision == "fp16":  # it takes one batch, from a file
        batch = f"{output}.npz"
        np.savez(batch, **{name: array[:1] for name, array in arrays.items()})
        onnx.save(convert_to_mixed_precision(model, keep_io_types=True, calibration_data=batch), output)
    else:
        shapes = ",".join(f"{name}:{'x'.join(map(str, array[:1].shape))}" for name, array in arrays.items())
        quantize(model, calibration_data=arrays, calibration_shapes=shapes, calibration_eps=["cpu"], output_path=output)
    return {"seconds": time.perf_counter() - start}


def onnxruntime(model: str, data: str, output: str, precision: str) -> dict[str, float]:
    """Entropy, as the others, with the symmetric Q/DQ before weighted layers that TensorRT takes."""
    import onnx
    from onnxruntime import quantization
    from onnxruntime.transformers.onnx_model import OnnxModel

    start = time.perf_counter()
    if precision == "fp16":
        converted = OnnxModel(onnx.load(model))
        converted.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
        converted.save_model_to_file(output)
        return {"seconds": time.perf_counter() - start}

    arrays = dict(np.load(data))
    feeds = (
        dict(zip(arrays, (row[np.newaxis] for row in rows), strict=True)) for rows in zip(*arrays.values(), strict=True)
    )

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    proto = onnx.load(model)
    if proto.opset_import[0].version < 13:  # scales per channel need it
        proto = onnx.version_converter.convert_version(proto, 13)
    weighted = ["Conv", "Gemm", "MatMul"]
    quantization.quantize_static(
        proto,
        output,
        Reader(),
        op_types_to_quantize=weighted,
        per_channel=True,
        calibrate_method=quantization.CalibrationMethod.Entropy,
        extra_options={
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "MatMulConstBOnly": True,
            "OpTypesToExcludeOutputQuantization": weighted,
        },
    )
    return {"seconds": time.perf_counter() - start}


def sentences(tokenizer: str, output: str, count: str) -> dict[str, float]:
    """Sentences from the language reference that comes with Python, padded to one length."""
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    pieces = {piece for text in topics.values() for piece in re.split(r"(?<=\.) ", " ".join(text.split()))}
    prose = sorted(piece for piece in pieces if re.fullmatch(r"[A-Z][A-Za-z ,-]{40,200}\.", piece))
    encoder = Tokenizer.from_file(tokenizer)
    encoder.enable_padding()
    encodings = encoder.encode_batch(random.Random(0).sample(prose, int(count)))
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    np.savez(output, **{name: np.int64([getattr(it, field) for it in encodings]) for name, field in fields.items()})
    return {}


if __name__ == "__main__":
    step = {each.__name__: each for each in (trtcache, modelopt, onnxruntime, sentences)}[sys.argv[1]]
    print("\n" + json.dumps(step(*sys.argv[2:])))
