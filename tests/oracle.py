"""The one oracle of the test suite: a result must do what eager does."""

import copy
import io
import operator

import pytest
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import refunc

aten = torch.ops.aten
higher_order = torch.ops.higher_order


def copies(tree):
    """Copies that keep strides, offsets and aliasing."""
    return copy.deepcopy(tree)


def trace(fn, *args, mode="fake", **options):
    return make_fx(fn, tracing_mode=mode, _allow_non_fake_inputs=True, **options)(*copies(args))


def module(forward, buffers=None, **attributes):
    made = type("Model", (torch.nn.Module,), {"forward": forward})()
    for name, value in (buffers or {}).items():
        made.register_buffer(name, value)
    for name, value in attributes.items():
        setattr(made, name, value)
    return made


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def calls(graph):
    top = graph.graph_module if isinstance(graph, ExportedProgram) else graph
    graphs = [part.graph for part in top.modules() if isinstance(part, torch.fx.GraphModule)]
    return [node for subgraph in graphs for node in subgraph.nodes if node.op == "call_function"]


def ops(graph):
    """The names of the ops in a graph and its subgraphs, without overloads."""
    return [getattr(node.target, "__name__", str(node.target)).split(".")[0] for node in calls(graph)]


def long_strides(tensor):
    return [step for size, step in zip(tensor.shape, tensor.stride()) if size > 1 and tensor.numel()]


def whole_storage(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())


def tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if torch.is_tensor(leaf)]


def sharing(tree):
    """For each tensor, the first one that lies in the same storage."""
    keys = [tensor.untyped_storage()._cdata if tensor.numel() else id(tensor) for tensor in tensors(tree)]
    return [keys.index(key) for key in keys]


def run(fn, args):
    args = copies(args)
    torch.manual_seed(7)
    with torch.no_grad():
        return fn(*args), args


def assert_same_call(reference, candidate, args, *, aliasing=True, **tolerance):
    expected, expected_args = run(reference, args)
    actual, actual_args = run(candidate, args)
    close = {"equal_nan": True, **tolerance}
    torch.testing.assert_close(pytree.tree_leaves(actual), pytree.tree_leaves(expected), **close)
    assert list(map(long_strides, tensors(actual))) == list(map(long_strides, tensors(expected)))
    torch.testing.assert_close(
        list(map(whole_storage, tensors(actual_args))), list(map(whole_storage, tensors(expected_args))), **close
    )
    if aliasing:
        assert sharing((actual_args, actual)) == sharing((expected_args, expected))


def assert_no_writes(graph):
    """Checked here by schema as well, so that the suite does not rest on `verify` alone."""
    refunc.verify(graph)
    writes = [n for n in calls(graph) if getattr(getattr(n.target, "_schema", None), "is_mutable", False)]
    if isinstance(graph, ExportedProgram):
        assert not writes
    else:
        assert all(node.target is aten.copy_.default for node in writes)
        assert writes == list(graph.graph.nodes)[-1 - len(writes) : -1]


def assert_surgical(before, after, *, views_stay=False):
    """Old nodes are kept as they were, bar writes and views, and no dead node is new."""
    old = {node.name: node for node in before.graph.nodes}
    writes = {write.node.name for write in refunc.analyze(before).writes}
    new = {node.name: node for node in after.graph.nodes}
    for name, node in old.items():
        if name in new and node.op != "output":
            assert new[name].target == node.target
            assert new[name].meta.keys() == node.meta.keys()
            assert all(new[name].meta[key] is value or new[name].meta[key] == value for key, value in node.meta.items())
    for name in new.keys() - old.keys():
        assert new[name].users or new[name].is_impure(), f"{name} is dead"
    gone = [old[name] for name in old.keys() - new.keys() - writes]
    assert [node for node in gone if views_stay or not is_view_or_holds_a_write(node)] == []


def is_view_or_holds_a_write(node):
    """Judged by schema and by the traced values, not by refunc's own analysis."""
    if node.target is operator.getitem:
        source = node.args[0]
        return is_view_or_holds_a_write(source) or is_write(source)
    if node.op == "get_attr":
        return isinstance(operator.attrgetter(node.target)(node.graph.owning_module), torch.fx.GraphModule)
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return any(map(is_write, calls(node.graph.owning_module)))
    declared = (
        any(result.alias_info for result in node.target._schema.returns) if hasattr(node.target, "_schema") else False
    )
    values = tensors([source.meta.get("val") for source in (node, *node.all_input_nodes[:1])])
    return declared or len({value.untyped_storage()._cdata for value in values}) == 1 < len(values)


def is_write(node):
    schema = getattr(node.target, "_schema", None)
    return schema is not None and (schema.is_mutable or "norm" in schema.name)


def check(fn, *args, mode="fake", other_args=None, **tolerance):
    """Trace `fn`, run the stage, and hold the result against eager. Returns the result."""
    graph = trace(fn, *args, mode=mode)
    code = graph.code
    result = refunc.functionalize(graph)
    assert graph.code == code == graph.graph.python_code("self").src
    result.graph.lint()
    assert_no_writes(result)
    assert_surgical(graph, result)
    for inputs in (args, other_args) if other_args else (args,):
        assert_same_call(fn, result, inputs, **tolerance)
    assert refunc.functionalize(result).code == result.code
    return result


def state_of(model):
    plain = {name: value for name, value in vars(model).items() if torch.is_tensor(value)}
    return {**plain, **dict(model.named_parameters()), **dict(model.named_buffers())}


def assert_same_module(eager, program, *calls_args, **tolerance):
    """Outputs, inputs and state agree after each of the calls."""
    candidate = program.module() if isinstance(program, ExportedProgram) else program
    for args in calls_args:
        assert_same_call(eager, candidate, args, aliasing=False, **tolerance)
        actual = state_of(candidate)
        for name, value in state_of(eager).items():
            torch.testing.assert_close(actual[name], value, equal_nan=True, **tolerance)


def run_aot(graph, signature, model):
    """A function that calls an aot_export_module graph as the model is called, and applies its mutations."""

    def call(*args, **kwargs):
        state = {**dict(model.named_parameters(remove_duplicate=False)), **dict(model.named_buffers())}
        inputs = pytree.tree_leaves((args, kwargs))
        results = graph(*(state[name] for name in (*signature.parameters, *signature.buffers)), *inputs)
        by_name = dict(zip([output.name if output else None for output in graph.graph.output_node().args[0]], results))
        targets = {**state, **dict(zip(signature.user_inputs, inputs))}
        mutations = {**signature.buffers_to_mutate, **signature.user_inputs_to_mutate}
        for output, target in mutations.items():
            targets[target].copy_(by_name[output])
        return tuple(results[len(mutations) :])

    return call


def check_export(forward, *calls, buffers=None, dynamic_shapes=None, lowered=True, **attributes):
    """Every form of the result equals eager over these calls. Returns the first."""

    def build():
        return module(forward, copy.deepcopy(buffers), **copy.deepcopy(attributes))

    def exported():
        return torch.export.export(build(), copy.deepcopy(calls[0]), dynamic_shapes=dynamic_shapes)

    forms = [refunc.functionalize(exported()), reloaded(refunc.functionalize(exported()))]
    forms += [refunc.functionalize(exported()).run_decompositions()] if lowered else []
    for form in forms:
        assert_no_writes(form)
        assert form.dialect == "ATEN"
        assert_same_module(build(), form, *calls, *calls)
    assert str(refunc.functionalize(forms[0]).graph) == str(forms[0].graph)
    return forms[0]


def assert_refused(graph, match, *args, **options):
    top = getattr(graph, "graph_module", graph)
    before = [(node, node.format_node(), dict(node.meta)) for node in top.graph.nodes]
    state = torch.get_rng_state(), torch.is_grad_enabled()
    with pytest.raises(refunc.RefuncError, match=match) as caught:
        refunc.functionalize(graph, *args, inplace=True, **options)
    assert [(node, node.format_node(), node.meta.keys()) for node in top.graph.nodes] == [
        (n, t, m.keys()) for n, t, m in before
    ]
    assert torch.equal(torch.get_rng_state(), state[0]) and torch.is_grad_enabled() == state[1]
    return str(caught.value)


def on_copy(write):
    """A program that applies `write` to a copy of its first input, and returns that copy."""

    def program(x, *rest):
        y = x.clone()
        write(y, *rest)
        return y

    return program
