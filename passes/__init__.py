"""Passes for backends.

Each takes a GraphModule or an ExportedProgram, subgraphs included, and leaves it as it was. It returns
a `PassResult` with a graph of the same type, which is the very graph given if `modified` is false.
"""

from .attention import DecomposeSDPA
from .dropout import RemoveInferenceDropout
from .functional import Decompose, Refunctionalize
from .legalize import Legalize
from .pipeline import Pipeline
from .reinplace import Reinplace
from .simplify import Simplify
from .softmax import ReplaceSafeSoftmax

__all__ = [
    "Decompose",
    "DecomposeSDPA",
    "Legalize",
    "Pipeline",
    "Refunctionalize",
    "Reinplace",
    "RemoveInferenceDropout",
    "ReplaceSafeSoftmax",
    "Simplify",
]
