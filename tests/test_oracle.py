"""The oracle fails when it should."""

import pytest
import torch
from oracle import assert_surgical, trace

import refunc


def test_a_deleted_node_that_is_no_write_or_view_is_not_surgical():
    graph = trace(lambda x: (x.cos(), x.sin().add_(1))[1], torch.ones(2))
    result = refunc.functionalize(graph)
    assert_surgical(graph, result)
    result.graph.eliminate_dead_code()
    with pytest.raises(AssertionError, match="cos"):
        assert_surgical(graph, result)
