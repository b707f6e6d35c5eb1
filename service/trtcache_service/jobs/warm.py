"""Imported by the fork server alone, so that no build pays for imports."""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # a parent that forks must have no threads

import onnx

import trtcache_service.build.pipeline
import trtcache_service.jobs.worker  # noqa: F401

onnx.defs.has("Relu")  # the first look-up registers every operator
