"""refunc removes the writes that decompositions bring back into a PyTorch graph.

The names below and those of `refunc.passes` are the public interface. The modules are private.
"""

import importlib.util
import warnings

if importlib.util.find_spec("numpy") is None:  # refunc needs none, and a command's error is one line.
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")

from . import passes
from .analysis import Analysis, analyze
from .aot import aot_export_module, backend
from .api import functionalize
from .compare import compare
from .errors import MismatchError, NotFunctionalError, RefuncError, UnsupportedWriteError
from .exporting import export
from .lowered import run_decompositions
from .tables import functional_decompositions
from .verify import verify

__all__ = [
    "Analysis",
    "MismatchError",
    "NotFunctionalError",
    "RefuncError",
    "UnsupportedWriteError",
    "analyze",
    "aot_export_module",
    "backend",
    "compare",
    "export",
    "functional_decompositions",
    "functionalize",
    "passes",
    "run_decompositions",
    "verify",
]
