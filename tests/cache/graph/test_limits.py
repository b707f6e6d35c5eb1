"""Files that would cost far more to read than they weigh."""

import tracemalloc

import numpy as np
import pytest
from onnx import ModelProto, TensorProto, helper, numpy_helper

from tests.cache.graph.models import (
    FUNCTION,
    affine,
    every_feature,
    hash_of,
    parse,
    quantized,
    ramp,
    save,
    sparse,
    summary_of,
)
from trtcache.errors import InvalidModelError, TooLargeError, UnsupportedOperatorError
from trtcache.graph import limits, skeleton, weights
from trtcache.graph.canonical import canonical_proto
from trtcache.graph.model import Model
from trtcache.graph.skeleton import MODEL_FILE, VARINTS, set_external_data
from trtcache.graph.summarise import summarise
from trtcache.graph.wire import encode_varint
from trtcache_service.build.model import normalise

ONE = "g (float[2] x) => (float[2] y)"
GRAPH, NODE, INITIALIZER = 7, 1, 5


def field(path, body=b""):
    """The body as a field, within the messages of these field numbers."""
    for number in reversed(path):
        body = encode_varint(number << 3 | 2) + encode_varint(len(body)) + body
    return body


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


# Nothing of these is live. Protobuf merges a second graph into the first.
FLOODS = {
    "nodes": ("NODES", field([GRAPH, NODE]) * 1001),
    "nodes in a subgraph": ("NODES", field([GRAPH, NODE, 5, 6, NODE]) * 501),
    "nodes in a function": ("NODES", field([25, 7]) * 1001),
    "nodes for training": ("NODES", field([20, 2, NODE]) * 1001),
    "inputs of a node": ("LINKS", field([GRAPH, NODE], field([1]) * 1001)),
    "inputs in a subgraph": ("LINKS", field([GRAPH, NODE, 5, 6, NODE], field([1]) * 501)),
    "attributes": ("ATTRIBUTES", field([GRAPH, NODE], field([5]) * 1001)),
    "initializers": ("TENSORS", field([GRAPH, INITIALIZER]) * 1001),
    "subgraphs": ("GRAPHS", field([GRAPH, NODE, 5], field([11]) * 1001)),
    "functions": ("FUNCTIONS", field([25]) * 1001),
    "value_info": ("DECLARATIONS", field([GRAPH, 13]) * 1001),
    "axes": ("AXES", field([GRAPH, 13, 2, 1, 2], field([1]) * 1001)),
    "metadata": ("METADATA", field([14]) * 1001),
    "opsets": ("OPSETS", field([8]) * 1001),
    "sparse initializers": ("OTHER_MESSAGES", field([GRAPH, 15]) * 1001),
    "one field again and again": ("FIELDS", b"\x08\x0a" * 1001),
    "unknown fields": ("FIELDS", field([99]) * 1001),
    "packed ints": ("FIELDS", field([GRAPH, NODE, 5, 8], bytes(1001))),
    "varints in a tensor of floats": ("FIELDS", field([GRAPH, INITIALIZER], b"\x10\x01" + field([7], bytes(2000)))),
    "a name": ("NAME_BYTES", field([GRAPH, NODE, 3], b"n" * 2000)),
    "a doc string": ("GRAPH_BYTES", field([6], b"d" * 2000)),
    "a weight stored twice": ("GRAPH_BYTES", field([GRAPH, INITIALIZER], field([9], bytes(2000)) * 2)),
}


@pytest.mark.parametrize("kind", FLOODS)
def test_a_flood_is_refused_before_protobuf_parses_it(kind, monkeypatch):
    name, flood = FLOODS[kind]
    data = affine(10_000).SerializeToString()
    monkeypatch.setattr(getattr(limits, name), "maximum", 1000)
    monkeypatch.setattr(skeleton, "_FEW_FIELDS", 100)
    assert summary_of(data).inputs
    monkeypatch.setattr(ModelProto, "FromString", pytest.fail)
    with pytest.raises(TooLargeError, match=rf"at least [\d,]+ {getattr(limits, name).what}; the limit is 1,000\. \w"):
        summary_of(data + flood)


def test_counting_stops_at_the_limit():
    with pytest.raises(TooLargeError, match="at least 250,001 nodes; the limit is 250,000"):
        summary_of(affine().SerializeToString() + field([GRAPH], field([NODE]) * 5_000_000))


def test_small_messages_are_counted_once_there_are_many():
    with pytest.raises(TooLargeError, match="at least 100,001 graphs"):
        summary_of(affine().SerializeToString() + field([GRAPH, NODE, 5], field([11]) * 500) * 200)


def with_weight(tensor):
    model = parse(ONE + "{ y = Add(x, w) }")
    model.graph.initializer.append(tensor)
    return model


VARINT_TYPES = [
    number for number in weights.BITS if helper.tensor_dtype_to_field(number) not in ("float_data", "double_data")
]


@pytest.mark.parametrize("data_type", VARINT_TYPES, ids=TensorProto.DataType.Name)
def test_varints_are_the_same_weight_as_raw_bytes(data_type, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_SLICE_BYTES", 192)
    typed = TensorProto(name="w", data_type=data_type, dims=[4501])
    bits, member = weights.BITS[data_type], helper.tensor_dtype_to_field(data_type)
    count = weights.byte_size(typed) if bits in (2, 4) else 4501
    values = np.random.default_rng(0).integers(0, 2**64, count, np.uint64) >> np.arange(count, dtype=np.uint64) % 64
    getattr(typed, member).extend(values.astype(member.removesuffix("_data")).tolist())
    raw = numpy_helper.from_array(numpy_helper.to_array(typed), "w")
    assert hash_of(with_weight(typed)) == hash_of(with_weight(raw))
    model = Model(save(with_weight(typed), tmp_path))
    assert canonical_proto(model, model.weights({}), {}).graph.initializer[0].raw_data == raw.raw_data


@pytest.mark.parametrize(
    ("values", "message"),
    [(bytes(1999), "do not fill"), (bytes(2001), "do not fill"), (bytes(1999) + b"\x80", "cannot be decoded")],
    ids=["few", "many", "cut"],
)
def test_damaged_varints_are_named(values, message):
    tensor = TensorProto(name="w", data_type=TensorProto.INT64, dims=[2000]).SerializeToString() + field([7], values)
    with pytest.raises(InvalidModelError, match=f"weight 'w' is damaged: its values {message}"):
        summary_of(parse(ONE + "{ y = Add(x, w) }").SerializeToString() + field([GRAPH, INITIALIZER], tensor))


def test_a_large_zero_point_in_varints_is_hashed_and_checked_a_slice_at_a_time(tmp_path):
    count = 12_000_000  # more than a model may have fields
    model = quantized()
    del model.graph.initializer[1]
    tensor = TensorProto(name="zero", data_type=TensorProto.INT32, dims=[count]).SerializeToString()
    tensor += field([5], bytes(count - 1) + b"\7")
    path = save(model.SerializeToString() + field([GRAPH, INITIALIZER], tensor), tmp_path)

    def read():
        with pytest.raises(UnsupportedOperatorError, match="zero point 7"):
            summarise(Model(path), {})

    assert peak_of(read) < count / 2


def test_only_the_model_file_can_hold_varints():
    model = affine()
    set_external_data(model.graph.initializer[0], "w.bin", 0, 4)
    model.graph.initializer[0].external_data.add(key=VARINTS)
    with pytest.raises(InvalidModelError, match="weight 'w' is damaged"):
        summary_of(model)


def test_weights_too_large_to_decode_are_refused_unread():
    tensor = TensorProto(name="w", data_type=TensorProto.INT64, dims=[2**28], int64_data=[0] * 2000)
    with pytest.raises(TooLargeError, match="2,147,483,648 bytes of weights that are sparse or lists of integers"):
        summary_of(with_weight(tensor))
    model = parse(ONE + "{ y = Add(x, w) }")
    model.graph.sparse_initializer.append(sparse("w", [1], np.int64([0]), [2**28 + 1]))
    with pytest.raises(InvalidModelError, match="1,073,741,828 bytes when dense; the limit is 1,073,741,824"):
        summary_of(model)


def test_names_can_be_looked_up_without_making_weights_dense(tmp_path):
    proto = every_feature()
    proto.graph.sparse_initializer[0].dims[0] = 2**28
    model = Model(save(proto, tmp_path))
    light = canonical_proto(model, model.weights({}), {MODEL_FILE: "blob"}, decode=False)
    assert light.ByteSize() < 10_000
    assert normalise.normalised(light)[0].graph.initializers["few"].shape == [2**28]


def sharing_a_file(folder, offsets, length):
    model = parse(f"{ONE} {{ y = Sum({', '.join(f'w{it}' for it in range(len(offsets)))}) }}")
    for number, offset in enumerate(offsets):
        tensor = model.graph.initializer.add(name=f"w{number}", data_type=TensorProto.INT8, dims=[length])
        set_external_data(tensor, "w.bin", offset, length)
    (folder / "w.bin").write_bytes(bytes(max(offsets) + length))
    return summarise(Model(save(model, folder)), {"w.bin": folder / "w.bin"})


def test_weights_may_be_tied_but_not_overlap_without_end(tmp_path):
    assert sharing_a_file(tmp_path, [0] * 1000, 1 << 20).external_files == {"w.bin": "w.bin"}
    with pytest.raises(TooLargeError, match="bytes of weights that overlap"):
        sharing_a_file(tmp_path, range(1000), 1 << 20)


def test_a_zero_point_is_read_once_for_all_its_nodes():
    steps = " ".join(f"a{it + 1} = DequantizeLinear(a{it}, s, z)" for it in range(400))
    model = parse(f"g (int8[2] a0) => (float[2] a400) {{ {steps} }}", s=ramp(1), z=np.zeros(1 << 20, np.int8))
    assert summary_of(model).has_int8_qdq  # 400 readings would pass the limit on overlap


def test_a_location_is_no_longer_than_a_path():
    model = affine()
    set_external_data(model.graph.initializer[0], "a/" * 3000, 0, 16)
    with pytest.raises(InvalidModelError, match="6,000 characters"):
        summary_of(model)


@pytest.mark.parametrize(
    ("interface", "message"),
    [
        ("(float[n, 1048576, 262145] x) => (y)", "input 'x' has at least 1,099,515,822,080 bytes"),
        ("(float[2] x) => (int64[1048576, 1048576] y)", "output 'y' has at least 8,796,093,022,208 bytes"),
        (f"(float[{'1, ' * 64}1] x) => (y)", "input 'x' has at least 65 axes"),
        (f"(float[2] x) => ({'y, ' * 9999}y)", "10,001 inputs and outputs"),
    ],
    ids=["input", "output", "rank", "number"],
)
def test_a_vast_interface_is_refused(interface, message):
    with pytest.raises(TooLargeError, match=message):
        summary_of(parse(f"g {interface} {{ y = Neg(x) }}"))


TWICE = "m = local.NEXT <k: tensor = @k> (p) q = local.NEXT <k: tensor = @k> (m)"


def nested_calls(depth, body=TWICE, last="q = Neg(p)", argument="float {1}"):
    bodies = [body.replace("NEXT", f"F{level + 1}") for level in range(depth)] + [last]
    functions = (f"{FUNCTION} F{level} <k> (p) => (q) {{ {text} }}" for level, text in enumerate(bodies))
    return parse(f"{ONE} {{ y = local.F0 <k = {argument}> (x) }} {' '.join(functions)}")


EXPANSIONS = {
    "nodes": {"depth": 60},
    "inputs and outputs of nodes": {"depth": 12, "last": f"q = Sum({'p, ' * 1000}p)"},
    "bytes besides its weights": {
        "depth": 14,
        "last": "q = Constant <value: tensor = @k> ()",
        "argument": f'string {{"{"a" * 20_000}"}}',
    },
    "levels of functions": {"depth": 100, "body": "q = local.NEXT(p)"},
    "levels of subgraphs": {"depth": 33, "body": "q = If(p) <then_branch = t () => (r) { r = local.NEXT(p) }>"},
}


@pytest.mark.parametrize("what", EXPANSIONS)
def test_functions_are_measured_as_inlined(what):
    assert summary_of(nested_calls(**EXPANSIONS[what] | {"depth": 10})).inputs
    with pytest.raises(TooLargeError, match=rf"at least [\d,]+ {what}"):
        summary_of(nested_calls(**EXPANSIONS[what]))
