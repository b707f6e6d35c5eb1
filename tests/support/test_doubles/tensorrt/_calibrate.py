"""TensorRT 10's calibrator, with its habit of taking an exception for the end of the data."""

import itertools
import struct

import numpy as np
import onnx
from pycuda import driver

from tensorrt._run import session
from tensorrt._strict import FAULT, VERSION


def calibrate(network, config):
    calibrator = config.int8_calibrator
    assert calibrator._is_initialised
    assert (calibrator.get_batch_size(), calibrator.read_calibration_cache()) == (1, None)
    model = onnx.load_from_string(network._model)
    inner = {name for node in model.graph.node for name in node.output} - {it.name for it in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(inner))
    runner = session(model.SerializeToString(), network._folder)
    shapes = {}
    for tensor in map(network.get_input, range(network.num_inputs)):
        is_dynamic = -1 in tuple(tensor.shape)
        shapes[tensor.name] = tuple(
            config._calibration_profile.get_shape(tensor.name)[1] if is_dynamic else tensor.shape
        )

    largest = {"(Unnamed Layer* 0) [Constant]_output": np.inf}
    for _ in range(2) if FAULT == "calibration stops" else itertools.count():
        try:
            addresses = calibrator.get_batch(list(shapes))
        except Exception:
            addresses = None
        if not addresses:
            break
        feed = {
            name: driver.view(address, 4 * int(np.prod(shape))).view(np.float32).reshape(shape)
            for (name, shape), address in zip(shapes.items(), addresses, strict=True)
        }
        outputs = zip((it.name for it in runner.get_outputs()), runner.run(None, feed), strict=True)
        for name, array in (*feed.items(), *outputs):
            largest[name] = max(largest.get(name, 0), float(np.abs(array).max()))

    lines = [f"TRT-{VERSION[0]}{VERSION[1]:02}{VERSION[2]:02}-EntropyCalibration2"]
    lines += [f"{name}: {struct.pack('>f', value / 127).hex()}" for name, value in largest.items()]
    calibrator.write_calibration_cache(memoryview("\n".join([*lines, ""]).encode()))
    assert not config.progress_monitor.step_complete("Building engine", 0), "an unwanted engine would be built"
