"""A flow-insensitive taint analysis of a function's syntax: which names can reach a result.

Variables and attributes are known by name alone. Whatever is not seen to be harmless reaches it:

    n += 1; print(n); log.append(n)    n flows into n and log, and no further
    out[i] = n                         n reaches the result
"""

from __future__ import annotations

import ast
import collections
from collections.abc import Iterable, Iterator, Sequence

# For each name, the names that it flows into, among which may be these two.
Flows = dict[str, set[str]]
RESULT, WRITTEN = "<result>", "<written>"  # The second: something is stored into its object.

_PURE = {
    *("len", "str", "repr", "int", "float", "bool", "abs", "min", "max", "sum", "round", "type"),
    *("tuple", "list", "sorted", "format", "join", "get", "next", "getattr", "perf_counter"),
}
_OUTPUT = {"print", "debug", "info", "warning", "warn", "error", "write"}
_UPDATES = {"append", "extend", "add", "update", "insert", "setdefault", "fill"}
# What the language takes only as a label.
_LABELS = ("name", "idx_name")


def flows_of(function: ast.FunctionDef | ast.Lambda) -> Flows:
    analysis = _Analysis()
    if isinstance(function, ast.Lambda):
        analysis.flow(analysis.sources(function.body), {RESULT})
    else:
        analysis.block(function.body)
    return analysis.flows


def sinks_of(names: Iterable[str], graphs: Sequence[Flows]) -> set[str]:
    """Where the names end up: in RESULT, in WRITTEN, or in calls that look harmless."""
    pending = list(names)
    found = set(pending)
    while pending:
        name = pending.pop()
        new = {target for flows in graphs for target in flows.get(name, ())} - found
        found |= new
        pending += new
    return {name for name in found if name.startswith("<")}


def call_of(function: str) -> str:
    """The sink for a call of this name. It is harmless unless the function is the user's own."""
    return f"<{function}()>"


def _path(node: ast.expr) -> Iterator[str]:
    """The names on the way to an object, as in `self.parts[0].total`."""
    if isinstance(node, ast.Attribute | ast.Subscript):
        yield from _path(node.value)
    if isinstance(node, ast.Name | ast.Attribute):
        yield node.id if isinstance(node, ast.Name) else node.attr


class _Analysis:
    def __init__(self) -> None:
        self.flows: Flows = collections.defaultdict(set)
        self._calls: set[str] = set()  # The sinks of the calls in the statement at hand.

    def flow(self, sources: Iterable[str], targets: set[str]) -> None:
        for name in sources:
            self.flows[name] |= targets

    def sources(self, node: ast.AST) -> set[str]:
        """The names that an expression's value depends on. A call may also keep its arguments."""
        if isinstance(node, ast.keyword) and node.arg in _LABELS:
            return set()
        names = {name for child in ast.iter_child_nodes(node) for name in self.sources(child)}
        if isinstance(node, ast.Name | ast.Attribute):
            names.add(node.id if isinstance(node, ast.Name) else node.attr)
        elif isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom):
            self.flow(names, {RESULT})
        elif isinstance(node, ast.Call):
            sink = call_of(_last(node.func)) if _last(node.func) in _PURE else RESULT
            self.flow(names, {sink})
            self._calls.add(sink)
        return names

    def block(self, block: Sequence[ast.stmt]) -> set[str]:
        """What it writes, so that a condition around it flows there too."""
        written = set()
        for node in block:
            self._calls = calls = set[str]()
            written |= self._statement(node) | calls
        return written

    def _statement(self, node: ast.stmt) -> set[str]:
        match node:
            case ast.Assign(value=value) | ast.AugAssign(value=value):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                sources = self.sources(value)
                return {name for target in targets for name in self._store(target, sources)}
            case ast.Expr(ast.Call(func=function) as call) if _last(function) in _OUTPUT | _UPDATES:
                *owner, verb = _path(function)
                # Nothing that is computed only to be printed counts.
                analysis = _Analysis() if verb in _OUTPUT else self
                given = {name for x in (*call.args, *call.keywords) for name in analysis.sources(x)}
                written = {call_of(verb), *(() if verb in _OUTPUT else owner[-1:] or [RESULT])}
                self.flow(owner, {call_of(verb)})
                self.flow(given, written)
                return written
            case ast.If(test=test):
                written = self.block(node.body) | self.block(node.orelse)
                self.flow(self.sources(test), written)
                return written
            case ast.FunctionDef():
                self.block(node.body)
                self.flow(self.sources(node.args), {RESULT})
                return {node.name}
            case ast.Assert() | ast.Pass() | ast.Global() | ast.Nonlocal() | ast.Delete():
                return set()
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt):
                self.block([child])
            elif not (isinstance(node, ast.For) and child is node.target):
                self.flow(self.sources(child), {RESULT})
        return {RESULT}

    def _store(self, target: ast.expr, sources: set[str]) -> set[str]:
        if isinstance(target, ast.Tuple | ast.List):
            return {name for item in target.elts for name in self._store(item, sources)}
        if isinstance(target, ast.Name | ast.Attribute):
            *owner, name = _path(target)
            self.flow(owner, {WRITTEN})
            self.flow(sources - {*owner}, {name})
            return {name}
        # An item's container may be a tensor, unless its key is a string.
        owner, key = [*_path(target)], getattr(getattr(target, "slice", None), "value", None)
        written = {*owner[-1:]} if owner and isinstance(key, str) else {RESULT}
        self.flow(owner, {WRITTEN} if RESULT in written else set())
        self.flow((sources | self.sources(target)) - {*owner}, written)
        return written


def _last(function: ast.expr) -> str:
    return next(reversed([*_path(function)]), "")
