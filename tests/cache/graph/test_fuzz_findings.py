"""What fuzz/graph.py has found."""

import pytest

from tests.cache.graph.models import FUNCTION, parse, save
from trtcache.errors import InvalidModelError
from trtcache.graph.canonical import canonical_proto
from trtcache.graph.model import Model
from trtcache.graph.summarise import summarise
from trtcache_service.build.model.normalise import normalised

ONE = "g (float[2] x) => (float[2] y)"


def prepared(proto, folder):
    model = Model(save(proto, folder))
    summarise(model, {})
    return normalised(canonical_proto(model, model.weights({}), {}))[0]


def test_a_function_that_cannot_be_copied_is_refused(tmp_path):
    body = "q = If(p) <then_branch = t () => (r) { r = Neg(p) }>"
    model = parse(f"{ONE} {{ y = local.F(x) }} {FUNCTION} F (p) => (q) {{ {body} }}")
    model.functions[0].node[0].attribute[0].g.output[0].name = ""
    with pytest.raises(InvalidModelError, match="cannot be prepared"):
        prepared(model, tmp_path)


CALL = f"{ONE} {{ y = local.F(x) }} {FUNCTION} F <k: float = 0.5> (p) => (q) {{ q = Elu <alpha: float = @k> (p) }}"
BRANCH = "y = If(x) <then_branch = t () => (r) { r = Elu <alpha = 0.5> (x) }>"


@pytest.mark.parametrize(
    ("text", "attribute_of"),
    [
        (f"{ONE} {{ y = Elu <alpha = 0.5> (x) }}", lambda model: model.graph.node[0].attribute[0]),
        (f"{ONE} {{ y = Constant <value = float[2] {{1, 2}}> () }}", lambda model: model.graph.node[0].attribute[0]),
        (f"{ONE} {{ {BRANCH} }}", lambda model: model.graph.node[0].attribute[0].g.node[0].attribute[0]),
        (CALL, lambda model: model.functions[0].attribute_proto[0]),
    ],
)
def test_a_reference_with_no_function_around_it_is_refused(tmp_path, text, attribute_of):
    """Its own value would be dropped on the way to TensorRT."""
    model = parse(text)
    prepared(model, tmp_path)
    attribute_of(model).ref_attr_name = "slope"
    with pytest.raises(InvalidModelError, match="refers to 'slope'"):
        prepared(model, tmp_path)


def test_a_constant_that_a_call_gives_the_wrong_type_is_refused(tmp_path):
    body = "w = Constant <value: tensor = @k> () q = Mul(p, w)"
    with pytest.raises(InvalidModelError, match="cannot be prepared"):
        prepared(parse(f"{ONE} {{ y = local.F <k = 2.0> (x) }} {FUNCTION} F <k> (p) => (q) {{ {body} }}"), tmp_path)
