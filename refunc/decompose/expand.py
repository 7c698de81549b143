"""Opening the calls that hide a write or a table op: Python-level calls, composite ops, in-place entries."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from torch.fx import Node

from refunc import _torch
from refunc._torch import OpOverload
from refunc.aliasing import links, scan
from refunc.aliasing.regions import inner_scopes
from refunc.decompose.fragments import Fragment, Substitution
from refunc.errors import FakeRunError, Unsupported, blaming
from refunc.ir.commit import Renamed
from refunc.ir.fakes import is_symbolic
from refunc.ir.layout import Layout, key_of
from refunc.ir.nested import leaves
from refunc.ir.scope import Placement, Scope
from refunc.ops import effects, functional_forms, record, subgraphs
from refunc.ops.effects import Kind

if TYPE_CHECKING:
    from refunc.decompose.engine import Engine


def expand(engine: Engine, scope: Scope, *, copies_back: bool = False, writes: bool = True) -> Renamed:
    """Afterwards every write is one plain op. With `writes=False`, only table ops are brought to light."""
    inside = [expand(engine, inner, writes=writes) for inner in inner_scopes(scope)]
    chosen = _hidden_writes(engine, scope, copies_back) if writes else set()
    if engine.table:
        chosen |= {node for node in scope.graph.nodes if _hides_entry(engine, scope, node)}
    if not chosen and all(each is None for each in inside):
        return None
    sweep = Substitution(scope)
    return sweep.run(lambda node: _expanded(engine, sweep, node) if node in chosen else NotImplemented, inside)


def _hidden_writes(engine: Engine, scope: Scope, copies_back: bool) -> set[Node]:
    found = scan.suspects(scope.module)
    chosen = {node for node in found.others if scan.call_writes(scope, node)}
    if found.writes or chosen:
        chosen |= _modules_reading_state(scope, found, chosen)
    for node in set(found.writes).difference(scan.write_backs(scope.module) if copies_back else ()):
        op: Any = _torch.aten_op(node.target)
        if _has_entry(engine, op) or functional_forms.needs_expansion(op):
            chosen.add(node)
    return chosen


def _has_entry(engine: Engine, op: OpOverload) -> bool:
    entry = engine.table.get(op)
    return entry is not None and not (effects.signature(op).metadata and _torch.is_stock_entry(op, entry))


def _modules_reading_state(scope: Scope, found: scan.Suspects, writing: set[Node]) -> set[Node]:
    """Module calls whose weights some other node can write, so that their reads must be visible."""

    def memories(node: Node) -> set[Hashable]:
        return {Placement.of(tensor).allocation for tensor in record.module_state(scope, node).values()}

    exposed = {placement.allocation for node, placement in scope.inputs.items() if node.op == "get_attr"}
    exposed = exposed.union(*map(memories, writing))
    return {node for node in found.others if effects.kind_of(node) is Kind.TRACEABLE and memories(node) & exposed}


def _hides_entry(engine: Engine, scope: Scope, node: Node) -> bool:
    if not node.op.startswith("call") or subgraphs.name_of(node) or effects.is_transform(node.target):
        return False
    op = _torch.aten_op(node.target)
    if op is not None and (op in engine.table or not (engine.look_inside and _torch.is_composite(op))):
        return False
    if "val" not in node.meta or links.picked(scope, node) or not leaves(scope.info(node), Layout):
        return False
    if effects.kind_of(node) is Kind.UNKNOWN or not engine.applies_to(node):
        return False
    keep = engine.table.__contains__ if engine.look_inside else lambda op: True
    try:
        recording = record.inspect(scope, node, keep=keep, purpose=id(engine.table))
    except (FakeRunError, Unsupported):
        return False  # It stays whole. If its effects matter, the scan has refused it.
    return any(op in engine.table for op, _ in recording.calls())


def _expanded(engine: Engine, sweep: Substitution, node: Node) -> Any:
    call, inputs = sweep.call_of(node)
    op = _torch.aten_op(node.target)
    with blaming(node):
        if op is not None and _has_entry(engine, op):
            fragment = engine.fragment_for(sweep.scope, node, *call[:2])
            if fragment is None and functional_forms.needs_expansion(op):
                fragment = _opened(engine, sweep.scope, node, call)
        else:
            fragment = _opened(engine, sweep.scope, node, call)
    return NotImplemented if fragment is None else sweep.inline(node, fragment, inputs)


def _opened(engine: Engine, scope: Scope, node: Node, call: Any) -> Fragment | None:
    """The calls that a Python-level or composite call makes."""
    op, mode = _torch.aten_op(node.target), scope.mode_at(node)
    stays_high_level = not engine.look_inside and (op is None or engine.keep_composites)

    def function(args: Any, kwargs: Any, state: Any) -> Any:
        if op is None or mode.casts(op):
            return record.as_function(scope, node)(args, kwargs, state)
        return _torch.run_composite(op, args, kwargs, symbolic=is_symbolic(call))

    def keep(inner: OpOverload) -> bool:
        return stays_high_level or inner in engine.table

    def build() -> Fragment:
        try:
            with engine.guarded(scope.fakes):
                fragment = Fragment.of(record.record(scope.fakes, function, call, {}, keep=keep, mode=mode))
        except FakeRunError as error:
            raise Unsupported(f"It does not run on fake tensors ({error}). Use the out-of-place op.") from error
        expand(engine, fragment.scope)
        return fragment.renewed()

    return engine.cache.get(record.callee(scope, node), (_opened, mode, key_of(call)), build)
