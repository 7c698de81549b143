"""refunc removes the writes that decompositions bring back into a PyTorch graph.

The names below and those of `refunc.passes` are the public interface. The modules are private.
"""

import importlib.util
import warnings

if importlib.util.find_spec("numpy") is None:  # refunc needs none, and a command's error is one line.
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")

from refunc import passes
from refunc.driver.compare import compare
from refunc.driver.reinplace import reinplace
from refunc.driver.run import functionalize
from refunc.driver.verify import verify
from refunc.errors import MismatchError, NotFunctionalError, RefuncError, RefuncWarning, UnsupportedWriteError
from refunc.frontends.aot import aot_export_module
from refunc.frontends.compile_backend import backend
from refunc.frontends.export import export
from refunc.frontends.patch import patch_torch
from refunc.frontends.run_decompositions import run_decompositions
from refunc.state.executorch import executorch_config
from refunc.state.methods import export_methods
from refunc.state.stateless import stateless
from refunc.tools.analysis import Analysis, analyze
from refunc.tracing.tables import functional_decompositions
from refunc.version import VERSION

__version__ = VERSION
__all__ = [
    "Analysis",
    "MismatchError",
    "NotFunctionalError",
    "RefuncError",
    "RefuncWarning",
    "UnsupportedWriteError",
    "analyze",
    "aot_export_module",
    "backend",
    "compare",
    "executorch_config",
    "export",
    "export_methods",
    "functional_decompositions",
    "functionalize",
    "passes",
    "patch_torch",
    "reinplace",
    "run_decompositions",
    "stateless",
    "verify",
]
