"""The whole stage on one graph: expand what hides a write, remove the writes, apply the table.

An entry goes through the same three steps, so what it emits is functional and decomposed in turn.
Calls being expanded are kept on a stack; one that leads back to itself is a cycle, and stays.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from . import _torch, effects, emit, entries, outplace, record, scan, sharing, strides, subgraphs
from ._torch import OpOverload
from .boundary import Exit
from .effects import Kind
from .entries import Entry
from .errors import DecompositionCycleWarning, DecompositionError, RefuncError, Unsupported, brief, located, refusal
from .fakes import Fakes, is_symbolic
from .fragments import Fragment, Substitution
from .guards import no_new_guards
from .layout import Layout, key_of, layout_of, leaves, mapped, same_shape
from .modes import Mode
from .overlap import overlaps_itself
from .rewrite import Report, remove_writes
from .scope import Placement, Scope
from .stage import Value

_DEEPEST = 40
_PRIVATE = Exit(returned=lambda written: [], private_inputs=True)


class _Cycle(BaseException):
    """Not an Exception, so that it passes the handlers that blame an entry."""

    def __init__(self, depth: int) -> None:
        self.depth = depth


@dataclasses.dataclass
class Lowering:
    table: dict[OpOverload, Entry]
    keep_composites: bool = False  # Whether an entry's `matmul` stays, or becomes `mm` and views.
    look_inside: bool = False  # Whether to open a composite op that calls an op in the table.
    live_trace: bool = False  # Whether a trace is under way, which records its own guards.
    only: Callable[[Node], bool] = lambda node: True  # Which nodes of the caller's graph to decompose.
    _cache: dict[Hashable, Fragment | None] = dataclasses.field(default_factory=dict)
    _active: list[tuple[Any, Hashable]] = dataclasses.field(default_factory=list)

    def run(self, scope: Scope, exit: Exit, watched: Sequence[str] = (), *, loose_outputs: bool = False) -> Report:
        """Edit the graph, without generating code. A refusal may come after some edits."""
        names = {name: name for name in watched}
        changed = False

        def note(renamed: dict[str, str] | None) -> None:
            nonlocal changed, scope
            if renamed is not None:
                changed, scope = True, scope.renewed()
                names.update({first: renamed.get(last, last) for first, last in names.items()})

        note(self.expand(scope, copies_back=exit.returned is None))
        report = remove_writes(scope, exit, watched=list(names.values()))
        note(report.renamed if report.changed else None)
        note(self.decompose(scope, loose_outputs=loose_outputs))
        return Report(changed, report.returned, names)

    def apply_table(self, scope: Scope) -> dict[str, str] | None:
        """Only decompose, for a table whose entries return new tensors. Writes stay as they are."""
        opened = self.expand(scope, writes=False)
        renamed = self.decompose(scope.renewed())
        return renamed if opened is None else {old: (renamed or {}).get(new, new) for old, new in opened.items()} | (renamed or {})

    def _applies(self, node: Node) -> bool:
        return bool(self._active) or self.only(node)

    # Expansion: calls that write, but are not one plain op.

    def expand(self, scope: Scope, *, copies_back: bool = False, writes: bool = True) -> dict[str, str] | None:
        inside = [self.expand(inner, writes=writes) for inner in _inner_scopes(scope)]
        found = scan.suspects(scope.module) if writes else scan.Suspects([], [], [])
        finished = scan.write_backs(scope.module) if copies_back else []
        chosen = {node for node in found.others if scan.call_writes(scope, node)}
        chosen |= _modules_reading_state(scope, found, chosen)
        chosen |= {node for node in found.writes if node not in finished and self._expands(node)}
        if self.table:
            chosen |= {node for node in scope.graph.nodes if self._hides_entry(scope, node)}
        substitution = Substitution(scope) if chosen else None
        renamed = substitution and substitution.run(lambda n: self._expanded(substitution, n) if n in chosen else NotImplemented)
        return {} if renamed is None and any(each is not None for each in inside) else renamed

    def _expands(self, node: Node) -> bool:
        op: Any = _torch.aten_op(node.target)
        return self._entry_for_write(op) is not None or outplace.needs_expansion(op)

    def _entry_for_write(self, op: OpOverload) -> Entry | None:
        entry = self.table.get(op)
        return None if entry and effects.signature(op).metadata and _torch.is_stock_entry(op, entry) else entry

    def _hides_entry(self, scope: Scope, node: Node) -> bool:
        if not node.op.startswith("call") or subgraphs.name_of(node) or not self._applies(node):
            return False
        op = _torch.aten_op(node.target)
        if op is not None and (op in self.table or not (self.look_inside and _torch.is_composite(op))):
            return False
        if "val" not in node.meta or sharing.picks_result(scope, node) or not leaves(scope.info(node), Layout):
            return False
        keep = self.table.__contains__ if self.look_inside else lambda op: True
        try:
            recording = record.inspect(scope, node, keep=keep, purpose=id(self.table))
        except Exception:
            return False  # It stays whole. If its effects matter, the scan has refused it.
        return any(op in self.table for op, _ in recording.calls())

    def _expanded(self, substitution: Substitution, node: Node) -> Any:
        scope = substitution.scope
        call, inputs = substitution.call_of(node)
        op = _torch.aten_op(node.target)
        entry = op and self._entry_for_write(op)
        with _blaming(node):
            fragment = self.fragment(scope.fakes, op, call[0], call[1]) if op and entry else None
            if fragment is None and not (entry and not outplace.needs_expansion(op)):  # type: ignore[arg-type]
                fragment = self._opened(scope, node, call)
            elif fragment and "val" in node.meta:
                self._check(node, scope, fragment)
        return NotImplemented if fragment is None else substitution.inline(node, fragment, inputs)

    def _opened(self, scope: Scope, node: Node, call: Any) -> Fragment | None:
        """The calls that a Python-level or composite call makes."""
        op, mode = _torch.aten_op(node.target), scope.mode_at(node)
        function = record.as_function(scope, node)
        if op is not None and not mode.casts(op):
            function = lambda args, kwargs, _: _torch.run_composite(op, args, kwargs, symbolic=is_symbolic(call))  # noqa: E731

        def keep(inner: OpOverload) -> bool:
            return inner in self.table or not (self.look_inside or (op is not None and not self.keep_composites))

        def build() -> Fragment:
            try:
                with self._guarded(scope.fakes):
                    fragment = Fragment.of(record.record(scope.fakes, function, call, {}, keep=keep, mode=mode))
            except (Unsupported, RefuncError):
                raise
            except Exception as error:
                raise Unsupported(f"It does not run on fake tensors ({brief(error)}). Use the out-of-place op.") from error
            self.expand(fragment.scope)
            return fragment.renewed()

        return self._cached((node.op, node.target, id(scope.module) if node.op == "call_module" else None), (mode, key_of(call), "open"), build)

    # Decomposition: ops in the table, in a graph that is already functional.

    def decompose(self, scope: Scope, *, loose_outputs: bool = False) -> dict[str, str] | None:
        if not self.table:
            return None
        inside = [self.decompose(inner) for inner in _inner_scopes(scope)]
        substitution = Substitution(scope)
        renamed = substitution.run(lambda node: self._decomposed(substitution, node, loose_outputs))
        return {} if renamed is None and any(each is not None for each in inside) else renamed

    def _decomposed(self, substitution: Substitution, node: Node, loose_outputs: bool) -> Any:
        op, scope = _torch.aten_op(node.target), substitution.scope
        if op not in self.table or effects.call_writes(op, node.args, node.kwargs) or not self._applies(node):
            return NotImplemented
        viewed = sharing.sources(scope, node)
        if viewed and sharing.escapes(scope, node) and _is_written_back(scope, node):
            return NotImplemented  # This output must stay a view, to see the final copy.
        (args, kwargs, _), inputs = substitution.call_of(node)
        expected = scope.info(node)
        with _blaming(node):
            fragment = self.fragment(scope.fakes, op, args, kwargs, mode=scope.mode_at(node))
            if fragment is None:
                return NotImplemented
            self._check(node, scope, fragment)
            if _strides_matter(scope, node, fragment.result, loose_outputs):
                fragment = self.fragment(scope.fakes, op, args, kwargs, mode=scope.mode_at(node), like=expected)
            if fragment is None:
                return NotImplemented
        result = substitution.inline(node, fragment, inputs)
        owners = {each.owner for each in inputs}
        if not viewed and any(each.owner in owners for each in leaves(result, Value)) and sharing.escapes(scope, node):
            if op is torch.ops.aten.clone.default:
                return NotImplemented
            copied = functools.partial(emit.copy, substitution.stage)
            return mapped(lambda v: copied(v, v.info.dense) if type(v) is Value and v.owner in owners else v, result)
        return result

    def _check(self, node: Node, scope: Scope, fragment: Fragment) -> None:
        op: Any = _torch.aten_op(node.target)
        picked = [user.args[1] for user in node.users if user.users and sharing.picks_result(scope, user)]
        whole = any(not sharing.picks_result(scope, user) for user in node.users)
        try:
            entries.check_result(
                fragment.result, scope.info(node), None if whole else picked, any_size=bool(node.meta.get("unbacked_bindings"))
            )
        except Unsupported as reason:
            raise entries.failure(op, self.table[op], reason) from None

    def fragment(
        self, fakes: Fakes, op: OpOverload, args: Any, kwargs: Any, *, mode: Mode = Mode(), like: Any = None  # noqa: B008
    ) -> Fragment | None:
        """The entry for `op` on described arguments, with the strides of `like` if given. None keeps the op.

        For an op that writes nothing the fragment is functional. Otherwise it holds the entry's writes.
        """
        mode = Mode(autocast=mode.autocast)
        build = functools.partial(self._traced_entry, fakes, op, args, kwargs, mode, like)
        named = dict(effects.signature(op).defaults) | effects.by_name(op, args, kwargs)
        # The order of the keywords is the order of the fragment's inputs.
        order = tuple(name for name, value in kwargs.items() if leaves(value, record.VARIABLE))
        return self._cached(op, (mode, key_of(named), order, key_of(like)), build)

    def _traced_entry(self, fakes: Fakes, op: OpOverload, args: Any, kwargs: Any, mode: Mode, like: Any) -> Fragment | None:
        entry = self.table[op]
        writes = effects.call_writes(op, args, kwargs)
        # Under autocast the entry sees what the kernel would: the op's own casts come first.
        function = op if mode.casts(op) else entries.as_write(op, entry) if writes else entry
        try:
            with self._guarded(fakes):
                keep = lambda inner: self.keep_composites or inner in self.table  # noqa: E731
                recording = record.record(fakes, function, args, kwargs, keep=keep, mode=mode)
                # Writes to arguments are dropped later, but an expanded tensor cannot be written at all.
                if not writes and recording.writes and any(map(overlaps_itself, recording.written_inputs())):
                    recording = record.record(fakes, _on_copies(function), args, kwargs, keep=keep, mode=mode)
            if recording.result is NotImplemented:
                return None
            fragment = Fragment.of(dataclasses.replace(recording, result=_restrided(recording, like)))
            if writes:
                self.expand(fragment.scope)
            else:
                self.run(fragment.scope, _PRIVATE, loose_outputs=like is None)
        except DecompositionError:
            raise
        except (Unsupported, RefuncError) as reason:
            raise entries.failure(op, entry, reason) from None
        except Exception as error:
            raise entries.failure(op, entry, f"It raised {brief(error)}") from error
        return fragment.renewed()

    def _cached(self, what: Any, signature: Hashable, build: Callable[[], Fragment | None]) -> Fragment | None:
        key = what, signature
        if key in self._cache:
            return self._cache[key]
        if key in self._active:
            raise _Cycle(self._active.index(key))
        if len(self._active) >= _DEEPEST:  # It never repeats a call, but it never ends either.
            ops = [each for each, _ in self._active]
            raise _Cycle(next((depth for depth, each in enumerate(ops) if ops.count(each) > 1), 0))
        self._active.append(key)
        try:
            fragment = build()
        except _Cycle as cycle:
            if cycle.depth < len(self._active) - 1:
                raise
            fragment = None
            message = f"the decomposition table has a cycle: {what} leads back to itself, so it was kept"
            warnings.warn(message, DecompositionCycleWarning, stacklevel=2)
        finally:
            self._active.pop()
        if fragment is None or not fragment.data_dependent:  # Each call needs symbols of its own.
            self._cache[key] = fragment
        return fragment

    def _guarded(self, fakes: Fakes) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.live_trace else no_new_guards(fakes.shape_env)


@contextlib.contextmanager
def _blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except Unsupported as reason:
        raise refusal(node, reason) from reason.__cause__
    except DecompositionError as error:
        raise DecompositionError(f"{error}\n  at {located(node)}") from error.__cause__


def _inner_scopes(scope: Scope) -> list[Scope]:
    owners = {subgraphs.body_of(each): node for node in subgraphs.higher_order_nodes(scope.module) for each in subgraphs.flow_of(node).bodies}
    return [sharing.inner_scope(scope, node, body) for body, node in owners.items()]


def _modules_reading_state(scope: Scope, found: scan.Suspects, writing: set[Node]) -> set[Node]:
    """Module calls whose weights some other node can write, so that their reads must be visible."""
    if not (found.writes or writing):
        return set()

    def memories(node: Node) -> set[Hashable]:
        return {Placement.of(tensor).memory for tensor in record.module_state(scope, node).values()}

    exposed = {placement.memory for node, placement in scope.inputs.items() if node.op == "get_attr"}
    exposed = exposed.union(*map(memories, writing))
    return {node for node in found.others if effects.kind_of(node) is Kind.TRACEABLE and memories(node) & exposed}


def _on_copies(entry: Entry) -> Entry:
    """The entry, on dense copies of the arguments whose elements repeat."""

    def spread(leaf: Any) -> Any:
        return leaf.clone() if torch.is_tensor(leaf) and overlaps_itself(layout_of(leaf)) else leaf

    return lambda *args, **kwargs: entry(*mapped(spread, args), **mapped(spread, kwargs))


def _restrided(recording: record.Recording, like: Any) -> Any:
    def restride(value: Any, wanted: Any) -> Any:
        if isinstance(value, list | tuple) and isinstance(wanted, list | tuple) and len(value) == len(wanted):
            return type(value)(map(restride, value, wanted))
        comparable = type(value) is Value and isinstance(wanted, Layout) and same_shape(value.info.size, wanted.size)
        if not comparable or value.info.same_strides(wanted) or wanted.opaque is not None:
            return value
        return emit.restride(recording.stage, value, wanted.dense)

    return restride(recording.result, like)


def _strides_matter(scope: Scope, node: Node, result: Any, loose_outputs: bool) -> bool:
    """Whether some user can tell the entry's strides from the op's."""
    if isinstance(result, list | tuple):
        picks = [user for user in node.users if sharing.picks_result(scope, user)]
        return len(picks) < len(node.users) or any(_strides_matter(scope, each, result[each.args[1]], loose_outputs) for each in picks)  # type: ignore[index]
    expected = scope.info(node)
    if not node.users or not isinstance(expected, Layout) or result.same_strides(expected):
        return False
    users = (user for user in node.users if not (loose_outputs and user.op == "output"))
    return not all(strides.tolerates(scope, user, {node: result}) for user in users)


def _is_written_back(scope: Scope, node: Node) -> bool:
    targets = {sharing.locate(scope, each.args[0]).memory for each in scan.write_backs(scope.module)}  # type: ignore[arg-type]
    return bool(targets) and any(sharing.locate(scope, each).memory in targets for each in sharing.sources(scope, node))
