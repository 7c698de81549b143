"""Arguments that overlap in a later call, though the examples did not, and the other way round."""

import random

import pytest
import torch
from oracle import module, reloaded
from torch.fx.experimental.proxy_tensor import make_fx

import refunc


def write_then_read(self, a, b):
    early_view = b[:]
    a.add_(1)
    return early_view * 2


def separate():
    return torch.zeros(2, 3), torch.zeros(2, 3)


def exported(forward, *args, **options):
    return torch.export.export(module(forward), args or separate(), **options)


LOWERINGS = {
    "functionalize": lambda forward: refunc.functionalize(exported(forward)),
    "run_decompositions": lambda forward: refunc.run_decompositions(exported(forward)),
    "export": lambda forward: refunc.export(module(forward), separate()),
    "lowered twice and loaded": lambda forward: reloaded(refunc.run_decompositions(LOWERINGS["export"](forward))),
}


def random_views(generator):
    """A function from a base of 24 elements to two views of it."""
    strides = [(3, 1), (1, 2), (6, 1), (6, 2), (1, 4)]
    places = [(generator.choice(strides), generator.randrange(12)) for _ in range(2)]
    return lambda base: [base.as_strided((2, 3), *place) for place in places]


@pytest.mark.parametrize("lower", LOWERINGS)
def test_a_program_rejects_exactly_the_arguments_that_have_elements_in_common(lower):
    run, generator, seen = LOWERINGS[lower](write_then_read).module(), random.Random(0), set()
    for _ in range(60):
        views = random_views(generator)
        ours, theirs = torch.arange(24.0), torch.arange(24.0)
        overlaps = bool(torch.isin(*(view.flatten() for view in views(ours))).any())
        seen.add(overlaps)
        if overlaps:
            with pytest.raises(AssertionError, match="must not overlap"):
                run(*views(ours))
        else:
            torch.testing.assert_close((run(*views(ours)), ours), (write_then_read(None, *views(theirs)), theirs))
    assert seen == {True, False}


def test_keywords_containers_and_other_dtypes_are_checked():
    def forward(self, pair, scale, *, bits):
        pair["first"].mul_(scale)
        return bits + pair["second"]

    pair = dict(zip(("first", "second"), separate()))
    run = refunc.export(module(forward), (pair, 2), {"bits": torch.zeros(2, 3, dtype=torch.int16)}).module()
    base = torch.ones(4, 3)
    run({"first": base[:2], "second": base[2:]}, 2, bits=base.view(torch.int16)[2:, :3])
    with pytest.raises(AssertionError, match="overlap"):
        run({"first": base[:2], "second": base[2:]}, 2, bits=base.view(torch.int16)[1:3, :3])


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, a, b: (b * 2, a.add_(1))[0],
        lambda self, a, b: a.add_(b) * 2,
        lambda self, a, b: a.clone().add_(1) * b,
    ],
)
def test_a_program_that_needs_no_check_gets_none(forward):
    program = refunc.functionalize(exported(forward))
    assert not program._guards_code
    ours, theirs = torch.ones(2, 3), torch.ones(2, 3)
    torch.testing.assert_close((program.module()(ours, ours), ours), (forward(None, theirs, theirs), theirs))


def test_examples_that_overlap_must_do_so_in_each_call():
    base = torch.zeros(3, 3)
    run = refunc.functionalize(exported(write_then_read, base[:2], base[1:])).module()
    ours, theirs = torch.zeros(4, 3), torch.zeros(4, 3)
    torch.testing.assert_close(run(ours[1:3], ours[2:]), write_then_read(None, theirs[1:3], theirs[2:]))
    for args in (separate(), (ours[:2], ours[2:])):
        with pytest.raises(AssertionError, match="overlap as the examples"):
            run(*args)


@pytest.mark.parametrize(
    "retrace",
    [
        lambda program: program.run_decompositions().module(),
        lambda program: torch.export.export(program.module(), separate()).module(),
        lambda program: torch.export.export(program.module(), separate(), strict=True).module(),
        lambda program: make_fx(program.module(), tracing_mode="symbolic")(*separate()),
        lambda program: torch.compile(program.module(), backend="aot_eager", fullgraph=True),
        lambda program: lambda a, b: torch.vmap(program.module())(a[None], b[None])[0],
    ],
)
def test_tracers_get_past_the_check(retrace):
    a, b = torch.ones(2, 3), torch.ones(2, 3)
    torch.testing.assert_close((retrace(LOWERINGS["export"](write_then_read))(a, b), a), (b * 2, b + 1))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_backend_compiles_anew_when_inputs_overlap_otherwise(dynamic):
    torch._dynamo.reset()
    graphs = []
    compiled = torch.compile(
        write_then_read, backend=refunc.backend(lambda graph, _: graphs.append(graph) or graph), dynamic=dynamic
    )
    compiled(None, torch.zeros(4), torch.zeros(4))
    for first, second in [(0, 2), (0, 4), (0, 1), (2, 4), (3, 2), (4, 0)]:
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        expected = write_then_read(None, theirs[first:][:4], theirs[second:][:4])
        torch.testing.assert_close((compiled(None, ours[first:][:4], ours[second:][:4]), ours), (expected, theirs))
    assert dynamic or len(graphs) == 5


def test_the_backend_sees_an_input_that_is_a_view_of_a_written_buffer():
    def forward(self, x, scale):
        self.total.add_(1)
        return x * scale

    torch._dynamo.reset()
    model = module(forward, {"total": torch.zeros(4)})
    compiled = torch.compile(model, backend=refunc.backend(lambda graph, _: graph))
    for scale in (1.0, 2.0):  # The second makes the number an input of the graph.
        compiled(torch.zeros(2), scale)
    torch.testing.assert_close(compiled(model.total[:2], 3.0), torch.full((2,), 9.0))
