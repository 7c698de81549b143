"""Backends with a few dozen ops and no strides, aliases or type promotion, and a way to run a graph as they would."""

import operator

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from refunc import passes

aten = torch.ops.aten
COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}
ACCUMULATING = {aten.where, aten.cat, aten.sum, aten.cumsum}


class Backend:
    """A selection. Its pointwise ops take operands of one dtype, which is that of the result but in a comparison."""

    def __init__(self, pointwise, others):
        self.pointwise = {getattr(aten, name) for name in pointwise.split()}
        self.ops = self.pointwise | {operator.attrgetter(name)(aten) for name in others.split()}

    def __call__(self, node):
        packet = getattr(node.target, "overloadpacket", None)
        if self.ops.isdisjoint((node.target, packet)) or node.target._schema.is_mutable:
            return False
        if packet not in self.pointwise | ACCUMULATING:
            return True
        args = node.args[1:] if packet is aten.where else node.args[:2]
        operands = pytree.tree_leaves(torch.fx.map_arg(args, lambda operand: operand.meta["val"]))
        dtype = torch.result_type(*operands) if packet in COMPARISONS else node.meta["val"].dtype
        return all(operand.dtype is dtype for operand in operands if torch.is_tensor(operand))

    def lower(self, graph, table=None, **options):
        lowered = passes.Legalize(self, table, for_runtime=True, **options)(graph).graph_module
        return passes.Simplify(self)(lowered).graph_module

    def run(self, graph, *args):
        """The graph's flat outputs. Each call gets fresh, contiguous tensors, and has to be one of the backend's."""
        args = pytree.tree_leaves(args)
        if isinstance(graph, ExportedProgram):
            state = graph.state_dict | graph.constants
            args = [state[spec.target] for spec in graph.graph_signature.input_specs if spec.target] + args
            graph = graph.graph_module
        with torch.no_grad():
            return pytree.tree_leaves(_ByValue(graph, self).run(*args))


class _ByValue(torch.fx.Interpreter):
    def __init__(self, module, backend):
        super().__init__(module)
        self.backend = backend

    def run_node(self, node):
        value = super().run_node(node)
        if isinstance(node.target, torch._ops.OpOverload) and any(map(torch.is_tensor, pytree.tree_leaves(value))):
            assert self.backend(node), node.format_node()
        return pytree.tree_map_only(
            torch.Tensor, lambda tensor: tensor.clone(memory_format=torch.contiguous_format), value
        )


ACCELERATOR = Backend(
    "abs add bitwise_and bitwise_not bitwise_or cos div eq erf exp floor le log lt maximum minimum mul pow rsqrt sin "
    "sub tanh",
    "_to_copy.default amax.default arange.start_step argmax.default avg_pool2d.default bmm.default cat.default "
    "constant_pad_nd.default convolution.default cumsum.default expand.default flip.default full.default "
    "gather.default index.Tensor index_put.default max_pool2d_with_indices.default permute.default slice.Tensor "
    "sum.dim_IntList topk.default view.default where.self",
)
# It makes the other choice wherever there is one.
OTHER_ACCELERATOR = Backend(
    "add cos erf exp ge gt log logical_and logical_not logical_or mul ne neg reciprocal sigmoid sin sqrt",
    "_to_copy.default amin.default arange.default cat.default div.Tensor_mode full.default index_select.default "
    "matmul.default mean.dim repeat.default reshape.default scatter.src scatter_add.default slice.Tensor sort.stable "
    "sum.dim_IntList transpose.int where.self",
)
