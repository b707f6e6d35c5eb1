"""Writes tensorrt/api.json: the releases in which NVIDIA's Python bindings have each name.

    pip install --no-deps --target bindings/10.0.1 tensorrt-cu12-bindings==10.0.1    # and so on
    python record_api.py bindings/*

The bindings import with no GPU and no TensorRT once empty libraries stand in for those that they link to.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

_CLASSES = """
    Builder BuilderFlag DeviceType EngineInspector HardwareCompatibilityLevel IBuilderConfig ICudaEngine
    IExecutionContext IInt8EntropyCalibrator2 ILogger INetworkDefinition IOptimizationProfile IOutputAllocator
    IPluginRegistry IProgressMonitor IStreamWriter ITensor ITimingCache LayerInformationFormat Logger MemoryPoolType
    NetworkDefinitionCreationFlag OnnxParser OnnxParserFlag OnnxParserRefitter ParserError ProfilingVerbosity Refitter
    Runtime RuntimePlatform TensorFormat TensorIOMode TensorLocation
"""
_LIST_NAMES = """
import json, sys, tensorrt_bindings as trt
owners = {name: getattr(trt, name) for name in sys.argv[1:] if hasattr(trt, name)}
names = {name: [it for it in getattr(of, "__members__", dir(of)) if it[0] != "_"] for name, of in owners.items()}
functions = [name for name in ("get_plugin_registry", "init_libnvinfer_plugins") if hasattr(trt, name)]
print(json.dumps([trt.__version__, names | {"tensorrt": [*owners, *functions]}]))
"""


def _output(*command, **arguments):
    return subprocess.run(command, check=True, capture_output=True, text=True, **arguments).stdout


def _names_in(folder):
    binary = folder / "tensorrt_bindings" / "tensorrt.so"
    symbols = re.findall(r" U ((?:create|get|init)\w+)$", _output("nm", "-Du", binary), re.MULTILINE)
    source = "".join(f"void {symbol}(void) {{}}\n" for symbol in symbols)
    with tempfile.TemporaryDirectory() as empty:
        for library in re.findall(r"\[(libnv[^]]+)\]", _output("readelf", "-d", binary)):
            _output("cc", "-shared", "-fPIC", "-xc", "-", "-o", f"{empty}/{library}", input=source)
        environment = os.environ | {"LD_LIBRARY_PATH": empty, "PYTHONPATH": str(folder)}
        return json.loads(_output(sys.executable, "-c", _LIST_NAMES, *_CLASSES.split(), env=environment))


def main(folders):
    releases = {}
    for version, owners in map(_names_in, folders):
        for owner, names in owners.items():
            for name in names:
                releases.setdefault((owner, name), []).append(tuple(map(int, version.split(".")[:2])))
    api = {}
    for (owner, name), found in sorted(releases.items()):
        if not name.startswith("add_") or owner != "INetworkDefinition":  # trtcache adds no layers
            span = "{}.{}-{}.{}".format(*min(found), *max(found))
            spans = api.setdefault(owner, {})
            spans[span] = f"{spans.get(span, '')} {name}".strip()
    Path(__file__).with_name("tensorrt").joinpath("api.json").write_text(json.dumps(api, indent=1) + "\n")


if __name__ == "__main__":
    main(map(Path, sys.argv[1:]))
