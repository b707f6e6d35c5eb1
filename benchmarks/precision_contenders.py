"""The quantizers that precision.py runs, each in a process of its own. Each prints its CPU time as one line of JSON.

Usage: precision_contenders.py CONTENDER MODEL DATA OUTPUT PRECISION
Imports are inside the functions, because the peers live in another environment. The CPU time leaves them out.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def trtcache(model: str, data: str, output: str, precision: str) -> dict[str, object]:
    """What a build does before TensorRT, with `remainder: auto` and otherwise default options."""
    import onnx_ir as ir

    from trtcache.graph.canonical import canonical_proto
    from trtcache.graph.model import Model
    from trtcache.graph.skeleton import MODEL_FILE
    from trtcache.graph.summarise import summarise
    from trtcache.options import Options
    from trtcache.precisions import PRECISIONS
    from trtcache_calibration.calibrate.collect import collect
    from trtcache_calibration.data.datasets import Dataset
    from trtcache_calibration.lowering.lower import Check, Conversion, lower
    from trtcache_calibration.tables.text import format_table, parse_table
    from trtcache_service.build.model.normalise import normalised
    from trtcache_service.build.model.saved_model import save_model

    start = time.process_time()
    options, folder, source = Options(precision=precision, remainder="auto"), Path(model).parent, Model(Path(model))
    loaded, _ = normalised(canonical_proto(source, source.weights({}), {MODEL_FILE: Path(model).name}))
    ir.external_data.set_base_dir(loaded.graph, folder)
    dataset = Dataset(Path(data), summarise(source, {}).inputs, options.calibration.batch_size)
    needs_table, method = PRECISIONS[precision].needs_calibration, options.calibration.method
    statistics = collect(loaded, folder, dataset, lambda _: None, histograms=needs_table)
    conversion = Conversion(
        precision=precision,
        remainder=options.resolved_remainder(has_data=True),
        table=parse_table(format_table(statistics.scales(method), method)) if needs_table else {},
        ranges=statistics.ranges(),
        fit_data=dataset,
        smoothing=options.quantization.smoothing,
        block_size=options.quantization.block_size,
    )
    del statistics
    check = Check(data=dataset, data_name="calibration_data", limits=options.accuracy)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        result = lower(loaded, conversion, check, folder, Path(scratch), lambda step, fraction: None)
        save_model(result.model, folder, Path(scratch, "saved"))[0].rename(output)
    reported = {"cosine", "held_out_cosine", "cosine_before_repair", "layers_refined"}
    return {"seconds": time.process_time() - start, **result.accuracy.model_dump(include=reported)}


def nncf(model: str, data: str, output: str, precision: str) -> dict[str, object]:
    """Symmetric INT8, as TensorRT needs it, with NNCF's settings for transformers where the model has attention."""
    import nncf
    import onnx

    start = time.process_time()
    arrays = dict(np.load(data))
    feeds = [
        dict(zip(arrays, (it[np.newaxis] for it in rows), strict=True)) for rows in zip(*arrays.values(), strict=True)
    ]
    proto = onnx.load(model)
    if proto.opset_import[0].version < 13:  # Scales for each channel need this opset.
        proto = onnx.version_converter.convert_version(proto, 13)
    has_attention = any(node.op_type == "Softmax" for node in proto.graph.node)
    quantized = nncf.quantize(
        proto,
        nncf.Dataset(feeds),
        model_type=nncf.ModelType.TRANSFORMER if has_attention else None,
        preset=nncf.QuantizationPreset.PERFORMANCE,
        subset_size=len(feeds),
    )
    onnx.save(quantized, output)
    return {"seconds": time.process_time() - start}


def modelopt(model: str, data: str, output: str, precision: str) -> dict[str, object]:
    """The layers that ModelOpt does not quantize stay in FP32, which can only help its accuracy."""
    import onnx
    from modelopt.onnx.autocast import convert_to_mixed_precision
    from modelopt.onnx.quantization import quantize

    start = time.process_time()
    arrays = dict(np.load(data))
    if precision == "fp16":  # This converter takes one batch, from a file.
        batch = f"{output}.npz"
        np.savez(batch, **{name: array[:1] for name, array in arrays.items()})
        onnx.save(convert_to_mixed_precision(model, keep_io_types=True, calibration_data=batch), output)
    else:
        quantize(
            model,
            quantize_mode=precision,
            calibration_data=arrays,
            calibration_shapes=",".join(f"{name}:{'x'.join(map(str, it[:1].shape))}" for name, it in arrays.items()),
            calibration_eps=["cpu"],
            high_precision_dtype="fp32",
            output_path=output,
        )
    return {"seconds": time.process_time() - start}


if __name__ == "__main__":
    contender = {each.__name__: each for each in (trtcache, nncf, modelopt)}[sys.argv[1]]
    print("\n" + json.dumps(contender(*sys.argv[2:])))
