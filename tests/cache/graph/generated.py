"""Random runnable models in which every node is live, and ways to reach their parts."""

import itertools
import random

import numpy as np
from hypothesis import Phase, settings
from hypothesis import strategies as st
from onnx import FunctionProto, TensorProto, helper, numpy_helper

from tests.cache.graph.models import sparse

WIDTH = 300  # a row of floats is over the inline limit, and a single float is under it
OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
KINDS = ("unary", "binary", "leaky", "small", "large", "constant", "sparse", "if", "loop", "call")

randoms = st.integers(0, 2**32).map(random.Random)


def examples(count):
    return settings(max_examples=count, derandomize=True, database=None, deadline=None, phases=[Phase.generate])


@st.composite
def models(draw):
    """Each has every kind of step at least once, in any order and wired in any way."""
    steps = draw(st.permutations(KINDS)) + draw(st.lists(st.sampled_from(KINDS), max_size=6))
    return _Builder(draw(randoms)).model(steps)


def rows(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", WIDTH])


def scalar(name, element):
    return helper.make_tensor_value_info(name, element, [])


class _Builder:
    def __init__(self, rng):
        self.rng = rng
        self.names = (f"v{number}" for number in itertools.count())
        self.functions = []

    def model(self, steps):
        graph = helper.make_graph([], "main", [rows("x"), rows("z"), scalar("flag", TensorProto.BOOL)], [])
        result = self.fill(graph, ["x", "z"], steps, depth=0)
        graph.node.extend([helper.make_node("Tanh", [result], ["y"]), helper.make_node("Sub", ["x", "z"], ["gap"])])
        graph.output.extend([rows("y"), rows("gap")])
        return helper.make_model(graph, opset_imports=OPSETS, functions=self.functions, ir_version=10)

    def fill(self, graph, visible, steps, depth):
        made = []
        for kind in steps:
            made.append(self.step(graph, kind, visible + made, depth))
        return self.add(graph, "Mean", made)

    def add(self, graph, operator, inputs, **attributes):
        output = next(self.names)
        graph.node.append(helper.make_node(operator, inputs, [output], name=f"n_{output}", **attributes))
        return output

    def weight(self, size):
        values = np.random.default_rng(self.rng.getrandbits(32)).uniform(-1, 1, size)
        return numpy_helper.from_array(values.astype(np.float32), next(self.names))

    def step(self, graph, kind, visible, depth):
        rng = self.rng
        first, second = rng.sample(visible, 2)
        if kind == "unary":
            return self.add(graph, rng.choice(["Tanh", "Relu", "Neg"]), [first])
        if kind == "binary":
            return self.add(graph, "Sub", [first, second])
        if kind == "leaky":
            return self.add(graph, "HardSigmoid", [first], alpha=rng.random(), beta=rng.random())
        if kind == "if":
            branches = {name: self.subgraph([], visible, depth) for name in ("then_branch", "else_branch")}
            return self.add(graph, "If", ["flag"], **branches)
        if kind == "loop":
            count, go, carried = itertools.islice(self.names, 3)
            inputs = [scalar(count, TensorProto.INT64), scalar(go, TensorProto.BOOL), rows(carried)]
            body = self.subgraph(inputs, [*visible, carried], depth)
            body.output.insert(0, scalar(self.add(body, "Identity", [go]), TensorProto.BOOL))
            return self.add(graph, "Loop", [self.add(graph, "Constant", [], value_int=2), "", first], body=body)
        if kind == "call":
            return self.add(graph, self.function(), [first, second], domain="local", slope=rng.random())
        return self.add(graph, "Add", [first, self.constant(graph, kind)])

    def constant(self, graph, kind):
        if kind == "constant":
            return self.add(graph, "Constant", [], value=self.weight(self.rng.choice([1, WIDTH])))
        if kind == "sparse":
            indices = sorted(self.rng.sample(range(WIDTH - 1), self.rng.choice([2, 280])))
            graph.sparse_initializer.append(sparse(next(self.names), np.sin(indices), np.int64(indices), [WIDTH]))
            return graph.sparse_initializer[-1].values.name
        graph.initializer.append(self.weight(1 if kind == "small" else WIDTH))
        return graph.initializer[-1].name

    def subgraph(self, inputs, visible, depth):
        graph = helper.make_graph([], "inner", inputs, [])
        kinds = [kind for kind in KINDS if kind != "sparse" and (depth == 0 or kind not in ("if", "loop"))]
        steps = ["binary", self.rng.choice(["small", "large"]), self.rng.choice(kinds)]
        graph.output.append(rows(self.fill(graph, visible, steps, depth + 1)))
        return graph

    def function(self):
        inputs = list(itertools.islice(self.names, 2))
        function = FunctionProto(name=f"F{len(self.functions)}", domain="local", input=inputs, attribute=["slope"])
        function.opset_import.append(OPSETS[0])
        function.output.append(self.add(function, "Elu", [self.fill(function, inputs, ["binary", "constant"], 2)]))
        function.node[-1].attribute.add(name="alpha", ref_attr_name="slope", type="FLOAT")
        self.functions.append(function)
        return function.name


def graphs_in(root):
    yield root
    for node in root.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def graphs(model):
    return list(graphs_in(model.graph))


def bodies(model):
    return [*graphs(model), *model.functions]


def nodes(model, *operators):
    return [node for body in bodies(model) for node in body.node if not operators or node.op_type in operators]


def constants_in(some_bodies):
    attributes = [attribute for body in some_bodies for node in body.node for attribute in node.attribute]
    return [attribute.t for attribute in attributes if attribute.HasField("t")]


def dense_weights(model):
    return [tensor for graph in graphs(model) for tensor in graph.initializer] + constants_in(bodies(model))


def tensors(model):
    parts = [part for weight in model.graph.sparse_initializer for part in (weight.values, weight.indices)]
    return dense_weights(model) + parts


def rename(model, new_name):
    for body in bodies(model):
        lists = [names for node in body.node for names in (node.input, node.output)]
        if isinstance(body, FunctionProto):
            lists += [body.input, body.output]
        else:
            weights = [*body.initializer, *(weight.values for weight in body.sparse_initializer)]
            for item in [*body.input, *body.output, *body.value_info, *weights]:
                item.name = new_name(item.name)
        for names in lists:
            names[:] = [name and new_name(name) for name in names]


def copy_of(model):
    return type(model).FromString(model.SerializeToString())
