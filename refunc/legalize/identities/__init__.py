"""Identities between ops. Importing a module registers those that it holds."""

from . import (
    arithmetic,
    attention,
    convolutions,
    fills,
    foreach,
    functions,
    gradients,
    indexing,
    logic,
    pools,
    products,
    quotients,
    reductions,
    shapes,
    sorting,
    statistics,
)
from .registry import IDENTITIES, Identity, Rule

__all__ = [
    "IDENTITIES",
    "Identity",
    "Rule",
    "arithmetic",
    "attention",
    "convolutions",
    "fills",
    "foreach",
    "functions",
    "gradients",
    "indexing",
    "logic",
    "pools",
    "products",
    "quotients",
    "reductions",
    "shapes",
    "sorting",
    "statistics",
]
