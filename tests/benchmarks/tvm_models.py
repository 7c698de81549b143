"""Models in TVM's Relax importer, as exported and after `Legalize`. Exits with 1 unless each then equals eager."""

import sys
import warnings

import torch
import tvm
from cases.architectures import SHALLOW
from tables import heading, row
from tvm.relax.frontend.torch import from_exported_program
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from refunc.passes import Legalize, Pipeline, Simplify

NAMES = ExportedProgramImporter().convert_map


def tvm_takes(node):
    """The importer's own table, less the calls that it lists but fails on."""
    name = node.target.__name__
    if name not in NAMES or torch.Tag.core not in getattr(node.target, "tags", ()):
        return False
    if name.split(".")[0] in ("cumsum", "index_put", "eq", "ne", "lt", "le", "gt", "ge"):
        return all(operand.meta["val"].dtype is not torch.bool for operand in node.all_input_nodes)
    if name == "select.int":  # With a negative index it reads outside the tensor.
        return node.args[2] >= 0
    return bool(node.args[0]) if name == "full.default" else not node.kwargs.get("rounding_mode")


def verdict(program, inputs, expected, **options):
    try:
        compiled = tvm.compile(from_exported_program(program, **options), target="llvm")
        results = tvm.relax.VirtualMachine(compiled, tvm.cpu())["main"](
            *(tvm.runtime.tensor(x.numpy()) for x in inputs)
        )
    except Exception as error:
        return f"fails: {' '.join(str(error).split())[:60]}"
    found = [torch.from_numpy(result.numpy()) for result in results]
    is_close = all(torch.allclose(*pair, rtol=1e-3, atol=1e-4) for pair in zip(found, expected, strict=True))
    return "equals eager" if is_close else "differs"


def main(names):
    warnings.simplefilter("ignore")
    lower, verdicts = Pipeline([Legalize(tvm_takes, for_runtime=True), Simplify(tvm_takes)]), []
    heading(f"in TVM {tvm.__version__}", "as exported", "after `Legalize`")
    for name in names or SHALLOW:
        model, (inputs,) = SHALLOW[name].model(), SHALLOW[name].args()
        program = SHALLOW[name].export(model, dynamic=False)
        with torch.no_grad():
            expected = model(inputs)
        verdicts.append(verdict(lower(program).graph_module, inputs, expected, run_ep_decomposition=False))
        row(name, verdict(program, inputs, expected), verdicts[-1])
    return set(verdicts) != {"equals eager"}


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
