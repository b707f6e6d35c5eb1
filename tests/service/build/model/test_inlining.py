import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx_ir.passes.common import InlinePass

from tests.cache.graph.models import FUNCTION, parse
from trtcache.errors import UnsupportedOperatorError
from trtcache_service.build.model import inlining

_STEPS = [
    "{o} = Neg({a})",
    "[step] {o} = Add({a}, {b})",
    "[step_2] {o} = Elu <alpha: float = @k> ({a})",
    '{o}, "" = Dropout({a})',
    '{o} = Clip({a}, "", extra)',
    "{o} = local.{f} <k: float = @k> ({a}, {b})",
    "[call] {o} = local.{f} <k = 2.0> ({a})",
    "{o} = local.{f} ({a}, {b})",
    "{o} = If({a}) <then_branch = t () => (r) <float w = {{1}}> {{ m_2 = Add({b}, w)  r = local.{f} (m_2) }},"
    " else_branch = e () => (r) {{ [step] r = Elu <alpha: float = @k> ({a}) }}>",
    '{o} = Loop({a}, "", {b}) <body = b (i, c, s) => (c, val) {{ val = local.{f} (s, {a}) }}>',
]


def _generated(seed):
    """Functions that call each other from graphs and subgraphs, with names that clash in every way."""
    random, functions = np.random.default_rng(seed), []
    for level in range(3):
        names, nodes = ["p"], []
        for name in [*random.permutation(["m", "m_3", "x", "val_2"])[:2], "q"]:
            step = _STEPS[random.integers(len(_STEPS) if level < 2 else 5)]
            nodes.append(step.format(o=name, a=names[-1], b=random.choice(names), f=f"F{level + 1}"))
            names.append(name)
        default = random.choice(["k", "k: float = 0.5"])
        functions.append(f"{FUNCTION} F{level} <{default}> (p, extra) => (q) {{ {' '.join(nodes)} }}")
    calls = "[step] m = local.F0 <k = 3.0> (x)  m_2 = local.F1 (m)  q_2 = local.F2 (m_2, x)  y = local.F0 (q_2, m)"
    return parse(f"g (float[2] x) => (float[2] y) {{ {calls} }} {' '.join(functions)}")


@pytest.mark.parametrize("seed", range(30))
def test_the_result_is_that_of_onnx_ir(seed):
    ours, theirs = (ir.from_proto(_generated(seed)) for _ in range(2))
    for model in (ours, theirs):
        for body in (model.graph, *model.functions.values()):
            for place, node in enumerate(body.all_nodes()):
                node.metadata_props[f"{body.name} {place}"] = ""
    inlining.inline_functions(ours)
    InlinePass()(theirs)
    assert not ours.functions
    assert onnx.printer.to_text(ir.to_proto(ours)) == onnx.printer.to_text(ir.to_proto(theirs))
    assert ir.to_proto(ours) == ir.to_proto(theirs)


def test_free_names_are_found_in_linear_time():
    class Counting(set):
        lookups = 0

        def __contains__(self, name):
            self.lookups += 1
            return super().__contains__(name)

    names = inlining._Names()
    names._used = Counting({"a_3"})
    assert [names.unique("a") for _ in range(1000)][:4] == ["a", "a_2", "a_4", "a_5"]
    assert names._used.lookups < 3000


def test_valid_functions_that_cannot_be_inlined_are_not_called_invalid():
    model = parse(f"g (float[2] x) => (float[2] y) {{ y = local.F(x) }} {FUNCTION} F (p) => (q) {{ q = Neg(p) }}")
    model.functions[0].opset_import[0].version -= 1
    with pytest.raises(UnsupportedOperatorError, match="The function 'F' uses opset"):
        inlining.inline_functions(ir.from_proto(model))


def test_importing_the_worker_replaces_nothing_in_onnx_ir():
    code = """
import sys, onnx_ir.passes.common
modules = [it for name, it in sys.modules.items() if name.startswith("onnx_ir")]
before = [dict(vars(it)) for it in modules]
import trtcache_service.jobs.local.fork_server_main
print([name for it, old in zip(modules, before) for name in old if vars(it)[name] is not old[name]])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
