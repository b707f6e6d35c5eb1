"""Triton's own schema of config.pbtxt."""

import runpy
from functools import cache
from importlib.metadata import distribution

from google.protobuf import text_format


@cache
def _model_config():
    # By its path: the package round it imports grpc, which a schema does not need.
    path = distribution("tritonclient").locate_file("tritonclient/grpc/model_config_pb2.py")
    return runpy.run_path(str(path))["ModelConfig"]


def parse_config(text):
    return text_format.Parse(text, _model_config()())


def described(tensors):
    """Name, type and dims of each."""
    return [
        (
            it.name,
            it.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number[it.data_type].name,
            list(it.dims),
        )
        for it in tensors
    ]
