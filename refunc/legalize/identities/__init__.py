"""Identities between ops. Importing a module registers those that it holds."""

from . import (
    arithmetic,
    attention,
    fills,
    foreach,
    functions,
    gradients,
    indexing,
    logic,
    products,
    reductions,
    shapes,
    sorting,
    windows,
)
from .registry import IDENTITIES, Identity, lossy_identities

__all__ = [
    "IDENTITIES",
    "Identity",
    "arithmetic",
    "attention",
    "fills",
    "foreach",
    "functions",
    "gradients",
    "indexing",
    "logic",
    "lossy_identities",
    "products",
    "reductions",
    "shapes",
    "sorting",
    "windows",
]
