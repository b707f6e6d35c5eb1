"""External weights: found by name, and never outside the upload."""

import pytest
from onnx import helper, numpy_helper

from tests.cache.graph.models import affine, hash_of, make_external, parse, ramp, save, summary_at
from trtcache.errors import ExternalDataMissingError, InvalidModelError, InvalidOptionsError
from trtcache.graph.model import Model
from trtcache.graph.summarise import graph_hash, summarise

ESCAPES = [
    "../w.bin",
    "a/../../w.bin",
    "..\\w.bin",
    "/w.bin",
    "\\w.bin",
    "C:\\w.bin",
    "c:w.bin",
    "//host/share/w",
    "w\0",
]


def external(location, offset=0):
    model = affine()
    make_external(model.graph.initializer[0], location, offset)
    return model


def external_tensor(name, location):
    tensor = numpy_helper.from_array(ramp(4), name)
    make_external(tensor, location)
    return tensor


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "w.bin"
    path.write_bytes(ramp(4).tobytes())
    return path


@pytest.mark.parametrize("location", ["absent.bin", "sub/absent.bin", "w.bin/inner", "long" * 100])
def test_an_absent_file_is_named(location, data, tmp_path):
    with pytest.raises(ExternalDataMissingError, match=location) as caught:
        summary_at(save(external(location), tmp_path))
    assert caught.value.extra == {"missing": [location]}


@pytest.mark.parametrize(("size", "offset"), [(0, 0), (15, 0), (16, 1)])
def test_a_short_file_is_named(size, offset, data, tmp_path):
    data.write_bytes(bytes(size))
    with pytest.raises(
        ExternalDataMissingError, match=f"'w.bin' has {size} bytes.*'w' ends at byte {16 + offset}"
    ) as caught:
        summary_at(save(external("w.bin", offset), tmp_path))
    assert str(tmp_path) not in caught.value.detail


@pytest.mark.parametrize(
    ("key", "value"), [("offset", "-4"), ("offset", "ten"), ("offset", "9" * 4300), ("length", "12")], ids=str.__len__
)
def test_a_bad_offset_or_length(key, value, data, tmp_path):
    model = external("w.bin")
    model.graph.initializer[0].external_data.add(key=key, value=value)
    with pytest.raises(InvalidModelError, match="weight 'w' is damaged"):
        summary_at(save(model, tmp_path))


def test_offset_and_length_may_be_left_out(data, tmp_path):
    model = external("w.bin")
    del model.graph.initializer[0].external_data[1:]
    assert graph_hash(save(model, tmp_path)) == hash_of(affine())


@pytest.mark.parametrize("location", [*ESCAPES, "", "."])
def test_a_location_that_leaves_the_upload_is_refused(location, data, tmp_path):
    with pytest.raises(InvalidModelError, match="does not stay inside the upload"):
        summarise(Model(save(external(location), tmp_path)), {location: data, "w.bin": data})


def with_dead_weight(place, location):
    model, tensor = affine(), external_tensor("dead", location)
    constant = helper.make_node("Constant", [], ["dead"], value=tensor)
    if place == "initializer":
        model.graph.initializer.append(tensor)
    elif place == "sparse":
        model.graph.sparse_initializer.add(values=tensor)
    elif place == "node":
        model.graph.node.append(constant)
    elif place == "subgraph":
        branch = helper.make_graph([], "branch", [], [], [tensor])
        model.graph.node.append(helper.make_node("If", ["x"], ["idle"], then_branch=branch))
    else:
        model.functions.add(name="Idle", domain="local", node=[constant])
    return model


@pytest.mark.parametrize("place", ["initializer", "sparse", "node", "subgraph", "function"])
def test_a_dead_weight_needs_no_file_but_must_not_point_outside(place):
    assert hash_of(with_dead_weight(place, "absent.bin")) == hash_of(affine())
    for location in ESCAPES:
        with pytest.raises(InvalidModelError, match="does not stay inside the upload"):
            hash_of(with_dead_weight(place, location))


@pytest.mark.parametrize(("location", "link", "target"), [("w.bin", "w.bin", "../w.bin"), ("up/w.bin", "up", "..")])
def test_a_link_out_of_the_folder_is_refused(location, link, target, data, tmp_path):
    (folder := tmp_path / "upload").mkdir()
    (folder / link).symlink_to(target)
    with pytest.raises(InvalidModelError, match="link that leaves the model's folder"):
        graph_hash(save(external(location), folder))


def test_a_link_inside_the_folder_is_followed(data, tmp_path):
    (tmp_path / "link.bin").symlink_to("w.bin")
    assert graph_hash(save(external("link.bin"), tmp_path)) == hash_of(affine())


def test_the_links_of_a_hugging_face_cache_are_followed(data, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "model.onnx").symlink_to(save(external("w.bin"), blobs, "aa"))
    (snapshot / "w.bin").symlink_to(data.rename(blobs / "bb"))
    assert graph_hash(snapshot / "model.onnx") == hash_of(affine())


@pytest.mark.parametrize("name", ["sub/w.bin", "./sub/w.bin", "sub\\w.bin", "w.bin"])
def test_a_file_is_found_by_its_path_or_its_base_name(name, data, tmp_path):
    summary = summarise(Model(save(external(".\\sub\\w.bin"), tmp_path)), {name: data})
    assert (summary.external_files, summary.graph_hash) == ({"sub/w.bin": name}, hash_of(affine()))


@pytest.mark.parametrize(("operands", "name"), [("a, b", "w.bin"), ("a, x", "b/w.bin")])
def test_a_file_that_may_be_another_weights_is_not_taken(operands, name, data, tmp_path):
    model = parse(f"g (float[4] x) => (float[4] y) {{ y = Sub({operands}) }}")
    model.graph.initializer.extend([external_tensor("a", "a/w.bin"), external_tensor("b", "b/w.bin")])
    with pytest.raises(ExternalDataMissingError, match=r"'a/w\.bin'"):
        summarise(Model(save(model, tmp_path)), {name: data})


def test_two_spellings_of_one_file_name_are_refused(data, tmp_path):
    path = save(external("w.bin"), tmp_path)
    with pytest.raises(InvalidOptionsError, match="name one file"):
        summarise(Model(path), {"w.bin": data, "./w.bin": path})
