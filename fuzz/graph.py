"""Fuzzes the ONNX reader: any model must raise a trtcache error, or be summarised and normalised for a build."""

import contextlib
import random

import atheris
import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError
from harness import SCRATCH, fuzz, instrumented
from onnx import ModelProto, TensorProto, helper

with instrumented("trtcache", "trtcache_service"):
    from tests.cache.graph.models import FUNCTION, every_feature, make_external, parse, quantized
    from trtcache.errors import TrtcacheError
    from trtcache.graph import sizes
    from trtcache.graph.canonical import canonical_proto
    from trtcache.graph.model import Model
    from trtcache.graph.skeleton import MODEL_FILE
    from trtcache.graph.summarise import summarise
    from trtcache.keys.profiles import normalise_profiles
    from trtcache_service.build.model.normalise import normalised

# With the real limit, the fuzzer would spend most of its time making sparse weights dense.
sizes.MAX_DENSE_BYTES = 1 << 20
MODEL, WEIGHTS = SCRATCH / "model.onnx", SCRATCH / "w.bin"
NUMBERS = [*range(-1, 30), 64, 300, 2**20, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63)]
WORDS = ["", "ai.onnx", "Constant", "ConstantOfShape", "Cast", "Identity", "Reshape", "value", "value_ints", "to"]
WORDS += ["sparse_value", "value_string", "location", "offset", "length", "-1", "9" * 30, MODEL_FILE, "\0varints"]


def seeds():
    external = every_feature()
    WEIGHTS.write_bytes(make_external(external.graph.initializer[1], WEIGHTS.name))
    varints = quantized()
    varints.graph.initializer[1].CopyFrom(helper.make_tensor("zero", TensorProto.INT8, [1100], np.zeros(1100, np.int8)))
    calls = parse(
        f"""g (float[2] x, bool c) => (float[2] y) {{ a = local.F <k = 2.0> (x, c) y = local.F(a, c) }}
        {FUNCTION} F <k: float = 1.0> (p, c) => (q) {{ q = If(c) <
            then_branch = t () => (r) {{ r = local.G <v: float = @k> (p) }}, else_branch = e () => (s) {{ s = Neg(p) }}
        > }}
        {FUNCTION} G <v> (p) => (q) {{ w = Constant <value_float: float = @v> () q = Mul(p, w) }}"""
    )
    return [model.SerializeToString() for model in (external, quantized(), varints, calls)]


def messages_in(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for member in value if field.is_repeated else [value]:
                yield from messages_in(member)


def change_a_field(model, rng):
    messages = list(messages_in(model))
    message = rng.choice(messages)
    is_set = [field for field, _ in message.ListFields()]
    field = rng.choice(is_set if is_set and rng.random() < 0.5 else message.DESCRIPTOR.fields)
    held = getattr(message, field.name)
    if rng.random() < 0.15:
        message.ClearField(field.name)
    elif field.message_type:
        new = held.add() if field.is_repeated else held
        alike = [other.SerializeToString() for other in messages if other.DESCRIPTOR is field.message_type]
        new.SetInParent()
        new.MergeFromString(rng.choice([b"", *alike]))
    else:
        if field.type == FieldDescriptor.TYPE_STRING:
            value = rng.choice(rng.choice([WORDS, [getattr(other, "name", "x") for other in messages]]))
        else:
            value = bytes(rng.choice([0, 1, 4, 1200])) if field.type == field.TYPE_BYTES else rng.choice(NUMBERS)
        if not field.is_repeated:
            setattr(message, field.name, value)
        elif held and rng.random() < 0.5:
            held[rng.randrange(len(held))] = value
        else:
            held.append(value)


def mutate(data, max_size, seed):
    """Mutates an input, usually by changing a field of the parsed model, as random bytes mostly break the encoding."""
    rng = random.Random(seed)
    if rng.random() < 0.75:
        # The input is not a model, or the field cannot hold the value.
        with contextlib.suppress(DecodeError, ValueError):
            model = ModelProto.FromString(data)
            change_a_field(model, rng)
            return model.SerializeToString()[:max_size]
    return atheris.Mutate(data, max_size)


def target(data):
    MODEL.unlink(missing_ok=True)  # The previous input's file may still be memory-mapped.
    MODEL.write_bytes(data)
    files = {WEIGHTS.name: WEIGHTS}
    with contextlib.suppress(TrtcacheError):
        model = Model(MODEL)
        summary = summarise(model, files)
        with contextlib.suppress(TrtcacheError):
            normalise_profiles([], summary.inputs)
        locations = dict.fromkeys([*model.locations, MODEL_FILE], "blob")
        normalised(canonical_proto(model, model.weights(files), locations, decode=len(data) % 4 > 0))


if __name__ == "__main__":
    fuzz(target, seeds(), mutator=mutate)
