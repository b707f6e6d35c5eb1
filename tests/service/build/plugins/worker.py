"""Loads plugins and builds an engine as a worker does, in a process of its own: nothing can be unloaded."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir

from trtcache.errors import PluginError
from trtcache_service.build.model.normalise import normalised
from trtcache_service.build.plugins.catalogue import Catalogue
from trtcache_service.build.plugins.loading import load_plugins


def build(folder, names, model=None, *, digests=None, **choices):
    digests = digests or Catalogue(folder).resolve(names).engine
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["trtcache_service.jobs.local.fork_server_main", "trtcache_service.build.plugins.loading"]
    )
    with ProcessPoolExecutor(1, context) as pool, tempfile.TemporaryDirectory() as scratch:
        result = pool.submit(_build, folder, digests, Path(scratch), model, **choices).result(120)
    if isinstance(result, str):
        raise PluginError(result)
    return result


def _build(folder, digests, scratch, proto, *, embed=False, overwrite=None, run=False, others=()):
    import tensorrt_rtx as trt

    try:
        plugins = load_plugins(trt, folder, digests, scratch)
        to_embed = plugins.paths_to_embed() if embed else []
    except PluginError as error:
        return error.detail
    if overwrite:
        (folder / overwrite).write_bytes(b"")
    model, _ = normalised(proto)
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)

    def parse(model):
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, logger)
        return parser.parse(ir.to_proto(model).SerializeToString()), network, parser

    config = builder.create_builder_config()
    config.plugins_to_serialize = to_embed
    parsed, network, parser = parse(model)
    assert parsed, parser.get_error(0)
    others = [normalised(other)[0] for other in others]
    return SimpleNamespace(
        engine=bytes(builder.build_serialized_network(network, config)),
        others_parsed=[parse(other)[0] for other in others],
        others_matched=[bool(plugins.needed_by(other)) for other in others],
        needed=plugins.needed_by(model, embedded=embed),
        digests=plugins.digests,
        output=_run(proto, plugins.operator_libraries()) if run else None,
    )


def _run(proto, libraries):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    for path in libraries:
        options.register_custom_ops_library(str(path))
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, {"x": np.ones((1, 32), np.float32)})[0]
