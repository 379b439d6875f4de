"""Rewrite a function so that both arms of a branch on a run-time value can be recorded.

Only `if`, `for`, `return`, calls, reads of items, attributes and loops' variables, `in` and the
boolean operators change, each into calls of `hooks`, at the same line. On concrete values
 the result behaves as the original does.
"""

from __future__ import annotations

import ast
import copy
import itertools
import types
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from . import source
from .flows import RESULT as SINK
from .flows import WRITTEN, Flows, flows_of, sinks_of

HOOKS, RETURNED, RESULT = "_pypto_hooks_", "_pypto_returned_", "_pypto_result_"

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_COMPARISONS = {
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
}

_IDEMPOTENT = {
    *("cast", "reshape", "clone", "fillpad", "abs", "relu", "clip", "maximum", "minimum"),
    *("min", "max", "int", "float", "list", "tuple"),
}

# Keyed by identity: code objects from different files can compare equal.
_cache: dict[int, tuple[types.CodeType, Flows] | None] = {}


def rewritten(function: types.FunctionType, hooks: types.ModuleType) -> types.FunctionType:
    """The rewritten function, on the same globals and closure; itself if it has no source."""
    original = function.__code__
    if HOOKS in original.co_freevars:
        return function
    if id(original) not in _cache:
        _cache[id(original)] = _rewritten_code(original, function.__globals__)
        weakref.finalize(original, _cache.pop, id(original), None)
    if (found := _cache[id(original)]) is None:
        return function
    code = found[0]
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
    cells[HOOKS] = types.CellType(hooks)
    closure = tuple(cells[name] for name in code.co_freevars)
    new = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def flows_in(code: types.CodeType) -> Flows | None:
    """Of a function that was rewritten."""
    found = _cache.get(id(code))
    return found[1] if found else None


def _rewritten_code(
    code: types.CodeType, namespace: dict[str, Any]
) -> tuple[types.CodeType, Flows] | None:
    found = source.find(code, namespace)
    if found is None:
        return None
    node, owner = found
    flows = flows_of(node)
    return source.compile_like(code, _Rewriter(node, flows).visit(node), owner, (HOOKS,)), flows


def _own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes that run in the function's own scope."""
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES + _COMPREHENSIONS):
            yield from _own_nodes(ast.iter_child_nodes(node))


def _assignments(nodes: Iterable[ast.AST]) -> dict[str, int]:
    """Each name that the code binds or deletes, with the last line that does."""
    lines = {}
    for node in _own_nodes(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            lines[node.id] = node.lineno
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            lines[node.name] = node.lineno
    return lines


def _read_before_assigned(block: Sequence[ast.stmt], assigned: set[str]) -> set[str]:
    """The names that a block may read from before it. Adds what it assigns to `assigned`."""
    early = set()
    for node in block:
        parts: list[Any] = [node]
        if isinstance(node, ast.If | ast.For):
            parts = [node.test if isinstance(node, ast.If) else node.iter]
        names = (n for part in parts for n in ast.walk(part) if isinstance(n, ast.Name))
        updated = node.target if isinstance(node, ast.AugAssign) else None
        early |= {n.id for n in names if isinstance(n.ctx, ast.Load) or n is updated} - assigned
        if isinstance(node, ast.If):
            arms = set(assigned), set(assigned)
            early |= _read_before_assigned(node.body, arms[0])
            early |= _read_before_assigned(node.orelse, arms[1])
            assigned |= arms[0] & arms[1]
        elif isinstance(node, ast.For):
            assigned |= set(_assignments([node.target]))
            early |= _read_before_assigned(node.body, assigned)
        else:
            assigned |= set(_assignments([node]))
    return early


def _settled_at_once(loop: ast.For) -> set[str]:
    """Names that the body first uses in `w = cast(w, DT_FP32)`, which is the same done twice."""
    changing, settled = set(_assignments([loop])), set()
    for k, node in enumerate(loop.body):
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(function, args) as call):
                read = [n for n in ast.walk(call) if isinstance(n, ast.Name) and n.id in changing]
                is_direct = len(read) == 1 and read[0] in (*args, getattr(function, "value", None))
                verb = getattr(function, "attr", None) or getattr(function, "id", None)
                others = [*loop.body[:k], *loop.body[k + 1 :]]
                is_only = name not in {
                    *_read_before_assigned(others[:k], set()),
                    *_assignments(others),
                }
                if verb in _IDEMPOTENT and is_direct and read[0].id == name and is_only:
                    settled.add(name)
    return settled


def _read_outside(loop: ast.For, node: ast.AST) -> set[str]:
    """What `node` reads outside `loop`, less the names that other loops set for themselves."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    children = (child for child in ast.iter_child_nodes(node) if child is not loop)
    names = {name for child in children for name in _read_outside(loop, child)}
    if isinstance(node, ast.For) and not node.lineno <= loop.lineno <= (node.end_lineno or 0):
        names &= _read_before_assigned([node, *node.orelse], set())
    return names


def _template(text: str, at: ast.AST, **holes: Any) -> list[Any]:
    """Statements at the line of `at`, where each name in `holes` stands for given nodes."""

    class Fill(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            return holes.get(node.id, node)

        def visit_Expr(self, node: ast.Expr) -> Any:
            if isinstance(node.value, ast.Name) and node.value.id in holes:
                return holes[node.value.id] or ast.Pass()
            return self.generic_visit(node)

    tree = ast.parse(text)
    for node in ast.walk(tree):
        if hasattr(node, "lineno"):
            ast.copy_location(node, at)
            node.end_lineno, node.end_col_offset = node.lineno, node.col_offset  # type: ignore[attr-defined]
    return Fill().visit(tree).body


def _expression(text: str, at: ast.AST, **holes: Any) -> ast.expr:
    return _template(f"{HOOKS}.{text}", at, **holes)[0].value


def _can_defer(nodes: Iterable[ast.AST]) -> bool:
    """Whether the expressions mean the same inside a lambda."""
    for node in itertools.chain.from_iterable(map(ast.walk, nodes)):
        if isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await):
            return False
        if isinstance(node, ast.Name) and node.id in ("super", "locals", "vars", "eval"):
            return False
    return True


def _plain(key: ast.expr) -> ast.expr:
    """A copy of a key that costs nothing to evaluate twice, or else None."""
    inner = key.operand if isinstance(key, ast.UnaryOp) else None
    is_plain = isinstance(key, ast.Name | ast.Constant) or isinstance(inner, ast.Constant)
    return copy.deepcopy(key) if is_plain else ast.Constant(None)


def _returns_in_branch(node: ast.stmt) -> bool:
    if not isinstance(node, ast.If):
        return False
    return any(isinstance(s, ast.Return) or _returns_in_branch(s) for s in node.body + node.orelse)


class _AfterReturn(ast.If):
    """`if <already returned>: pass`, with the code that follows an early return as its else."""


def _without_returns(block: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Turn `return` under `if` into assignments, so that the other arm is recorded too."""
    lowered: list[ast.stmt] = []
    chunk, may_have_returned = lowered, False
    for node in block:
        if may_have_returned:
            test = _template(RETURNED, node)[0].value
            chunk = []
            lowered.append(ast.copy_location(_AfterReturn(test, [], chunk), node))
        if isinstance(node, ast.Return):
            value = node.value or ast.Constant(None)
            chunk += _template(f"{RESULT} = VALUE; {RETURNED} = True", node, VALUE=value)
            break
        may_have_returned = _returns_in_branch(node)
        if isinstance(node, ast.If) and may_have_returned:
            node.body, node.orelse = _without_returns(node.body), _without_returns(node.orelse)
        chunk.append(node)
    return lowered


class _Rewriter(ast.NodeTransformer):
    def __init__(self, function: ast.AST, flows: Flows) -> None:
        self._numbers, self._flows = itertools.count(), flows
        nodes = list(ast.walk(function))
        loops = [node for node in nodes if isinstance(node, ast.For)]
        shared = (name for node in nodes if isinstance(node, ast.Nonlocal) for name in node.names)
        self._in_loops = {*shared, *(name for loop in loops for name in _assignments(loop.body))}
        inner = [node for node in nodes[1:] if isinstance(node, ast.FunctionDef | ast.Lambda)]
        # Where each name is read by an inner function, which may be called at any time.
        self._enclosed = [(f, n.id) for f in inner for n in ast.walk(f) if isinstance(n, ast.Name)]
        self._discarded = {node.value for node in nodes if isinstance(node, ast.Expr)}
        self._parameters: set[str] = set()
        self._nonlocals: list[str] = []
        self._compared: dict[str, int] = {}  # The last line on which each name is compared.
        self._kept: dict[ast.For, set[str]] = {}  # What code outside each loop may read.
        self._updated: set[ast.AST] = set()  # The targets of `+=` and the like.

    def _block(self, block: Sequence[ast.stmt]) -> list[ast.stmt]:
        return self.generic_visit(ast.Module(list(block), [])).body  # type: ignore[attr-defined]

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        outer = self._parameters, self._nonlocals
        arguments = node.args.posonlyargs + node.args.args + node.args.kwonlyargs
        self._parameters = {argument.arg for argument in arguments}
        # A call of an inner function can assign these from within a branch.
        shared = {name for n in ast.walk(node) if isinstance(n, ast.Nonlocal) for name in n.names}
        self._nonlocals = sorted(shared & {*_assignments(node.body), *self._parameters})
        for test in ast.walk(node):
            if isinstance(test, ast.Compare) and isinstance(test.left, ast.Name):
                self._compared[test.left.id] = max(test.lineno, self._compared.get(test.left.id, 0))
        for loop in _own_nodes(node.body):
            if isinstance(loop, ast.For):
                self._kept[loop] = _read_outside(loop, node) | shared
        # Hoisted, since our own assignments may come before the user's declaration.
        declarations = [
            n for n in _own_nodes(node.body) if isinstance(n, ast.Global | ast.Nonlocal)
        ]
        body = node.body
        if any(map(_returns_in_branch, body)):
            end = _template("return", body[-1])
            start = _template(f"{RETURNED} = False; {RESULT} = {HOOKS}.NO_RESULT", body[0])
            body = start + _without_returns(body + end) + _template(f"return {RESULT}", body[-1])
        docstring = node.body[:1] if ast.get_docstring(node) else []
        node.body = docstring + declarations + self._block(body)
        self._parameters, self._nonlocals = outer
        return node

    def visit_Global(self, node: ast.stmt) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def visit_ClassDef(self, node: ast.stmt) -> ast.stmt:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def _names(self, nodes: Sequence[ast.AST]) -> tuple[str, list[str], str]:
        """A fresh variable, the names that the code may assign, and code to reassign them."""
        variable = f"_pypto_{next(self._numbers)}_"
        names = list(dict.fromkeys([*_assignments(nodes), *self._nonlocals]))
        return variable, names, f"[{', '.join(names)}] = {variable}.bindings"

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        it, names, rebind = self._names(node.body + node.orelse)
        appends = any(getattr(x, "attr", "") in ("append", "extend") for x in ast.walk(node))
        _read_before_assigned([node], assigned := set[str]())
        given = (
            names,
            isinstance(node, _AfterReturn),
            appends,
            sorted(assigned) if node.orelse else None,
        )
        text = (
            f"{it} = {HOOKS}.IfHook(TEST, *{given})\n"
            f"if {it}.then: THEN\n"
            f"if {it}.switch(): {rebind}\n"
            f"if {it}.otherwise: ELSE\n"
            f"if {it}.join(): {rebind}"
        )
        arms = {"THEN": self._block(node.body), "ELSE": self._block(node.orelse)}
        return _template(text, node, TEST=self.visit(node.test), **arms)

    visit__AfterReturn = visit_If

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        it, names, _ = self._names(node.body)
        targets = set(_assignments([node.target]))
        names = [name for name in names if name not in targets]
        early = _read_before_assigned(node.body, set(targets))
        # An inner function may read and assign its nonlocals in any order.
        lines = dict.fromkeys(self._nonlocals, node.lineno) | _assignments(node.body)
        kept = [name for name in names if name in self._kept[node] | early | {*self._nonlocals}]
        inside = set(ast.walk(node))
        early |= {name for function, name in self._enclosed if function not in inside}
        early = (early | {*self._nonlocals}) - _settled_at_once(node)
        matter = {name: (lines[name], found) for name in names if (found := self._sinks(name))}
        own = {name: self._sinks(name) for name in targets}
        tested = [name for name in names if self._compared.get(name, 0) > (node.end_lineno or 0)]
        self.generic_visit(node)
        variable = next(iter(_assignments([node.target])), "")
        over = f"{it}.over(ITERABLE, {variable.strip('_') and variable!r})"
        node.iter = _template(over, node, ITERABLE=node.iter)[0].value
        step = f"if {it}.step({{}}): [{', '.join(names)}] = {it}.bindings"
        node.body = _template(step.format(True), node) + node.body
        node.orelse = _template(step.format(False), node) + node.orelse
        given = names, matter, sorted(early & matter.keys()), kept, tested, own
        return [*_template(f"{it} = {HOOKS}.ForHook{given}", node), node]

    def _sinks(self, name: str) -> list[str]:
        """A store through a variable that is rebound goes to another object, perhaps a result."""
        return sorted(SINK if x == WRITTEN else x for x in sinks_of([name], [self._flows]))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if not (isinstance(node.ctx, ast.Load) and node.id in self._in_loops):
            return node
        return _expression(f"seen({node.id!r}, VALUE)", node, VALUE=node)

    def visit_Assign(self, node: ast.Assign | ast.AugAssign) -> list[ast.stmt]:
        names = sorted(self._parameters.intersection(_assignments([node])))
        notices = "\n".join(f"{HOOKS}.rebinding({name!r})" for name in names)
        if isinstance(node, ast.AugAssign):
            self._updated.add(node.target)
            if (name := getattr(node.target, "id", "")) in self._in_loops:
                notices += f"\n{HOOKS}.seen({name!r}, {name})"
        self.generic_visit(node)
        return [*_template(notices, node), node]

    visit_AugAssign = visit_Assign

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        node.func = _expression("callee(FUNCTION)", node, FUNCTION=node.func)
        return node

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> ast.expr:
        key = ast.Constant(node.attr) if isinstance(node, ast.Attribute) else _plain(node.slice)
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load) or node in self._updated:
            is_attribute = isinstance(node, ast.Attribute)
            text = f"reading(OWNER, KEY, {is_attribute})"
            node.value = _expression(text, node, OWNER=node.value, KEY=key)
        return node

    visit_Subscript = visit_Attribute

    def visit_Match(self, node: ast.Match) -> ast.Match:
        self.generic_visit(node)
        patterns = (part for case in node.cases for part in ast.walk(case.pattern))
        if any(isinstance(pattern, ast.MatchClass) for pattern in patterns):
            node.subject = _expression("subject(VALUE)", node, VALUE=node.subject)
        return node

    def visit_match_case(self, node: ast.match_case) -> ast.match_case:
        node.guard = node.guard and self.visit(node.guard)
        node.body = self._block(node.body)
        return node

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.DictComp) -> ast.expr:
        self.generic_visit(node)
        for clause in () if node in self._discarded else node.generators:
            clause.iter = _expression("collecting(ITERABLE)", node, ITERABLE=clause.iter)
        return node

    visit_SetComp = visit_DictComp = visit_ListComp

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        if not _can_defer(node.values[1:]):
            return node
        hook = "both" if isinstance(node.op, ast.And) else "either"
        result = node.values[-1]
        for left in reversed(node.values[:-1]):
            result = _expression(f"{hook}(LEFT, lambda: RIGHT)", node, LEFT=left, RIGHT=result)
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        is_not = isinstance(node.op, ast.Not)
        return _expression("negate(VALUE)", node, VALUE=node.operand) if is_not else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        if not _can_defer([node.body, node.orelse]):
            return node
        text = "choose(TEST, lambda: THEN, lambda: ELSE)"
        return _expression(text, node, TEST=node.test, THEN=node.body, ELSE=node.orelse)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.In | ast.NotIn):
            test = _expression("contains(ITEM, ALL)", node, ITEM=node.left, ALL=node.comparators[0])
            is_negated = isinstance(node.ops[0], ast.NotIn)
            return _expression("negate(VALUE)", node, VALUE=test) if is_negated else test
        names = [_COMPARISONS.get(type(op)) for op in node.ops]
        if len(names) == 1 or None in names or not _can_defer(node.comparators):
            return node
        links = ", ".join(f"({name!r}, lambda: RIGHT{k})" for k, name in enumerate(names))
        rights = {f"RIGHT{k}": right for k, right in enumerate(node.comparators)}
        return _expression(f"chain(LEFT, {links})", node, LEFT=node.left, **rights)
