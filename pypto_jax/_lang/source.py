"""Find the syntax tree of a live function, and make sure that it is still the right one."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import functools
import inspect
import linecache
import types
import warnings
from collections.abc import Iterator
from typing import Any

Definition = ast.FunctionDef | ast.Lambda


@functools.lru_cache(maxsize=32)
def _functions_in(text: str) -> dict[str, list[tuple[int, Definition, str | None]]]:
    """The functions of each name, with their first lines and the classes that they are in."""
    found: dict[str, list[tuple[int, Definition, str | None]]] = {}
    with warnings.catch_warnings(action="ignore"):
        pending: list[tuple[ast.AST, str | None]] = [(ast.parse(text), None)]
    while pending:
        node, owner = pending.pop()
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            found.setdefault(node.name, []).append((first, node, owner))
        elif isinstance(node, ast.Lambda):
            found.setdefault("<lambda>", []).append((node.lineno, node, owner))
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        pending += [(child, owner) for child in ast.iter_child_nodes(node)]
    return found


def find(code: types.CodeType, namespace: dict[str, Any]) -> tuple[Definition, str | None] | None:
    """A private copy of the tree that `code` was compiled from, and its class, if readable."""
    for text in _texts_of(code, namespace):
        try:
            functions = _functions_in(text).get(code.co_name, [])
        except SyntaxError:
            continue
        # It may have moved, as when the file was edited since or `%autoreload` patched it.
        for first, node, owner in sorted(functions, key=lambda x: x[0] != code.co_firstlineno):
            # pytest compiles its own version of each assert.
            asserts = [n for n in ast.walk(node) if isinstance(n, ast.Assert)]
            skipped = {k for n in asserts for k in range(n.lineno, (n.end_lineno or 0) + 1)}
            skipped = skipped if first == code.co_firstlineno else set()
            compiled = compile_like(code, copy.deepcopy(node), owner)
            if _gist(compiled, skipped) == _gist(code, skipped):
                return copy.deepcopy(node), owner
    return None


def _texts_of(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[str]:
    linecache.checkcache(code.co_filename)
    yield "".join(linecache.getlines(code.co_filename, namespace))
    # A cell magic such as `%%time` compiles the rest of its cell under a name that has no text.
    if code.co_filename.startswith("<") and "get_ipython" in namespace:
        shell = namespace["get_ipython"]()
        for cell in reversed(shell.history_manager.input_hist_raw):
            if cell.lstrip().startswith("%%") and code.co_name.strip("<>") in cell:
                yield shell.transform_cell(cell.lstrip().partition("\n")[2])


def compile_like(
    code: types.CodeType, node: Definition, owner: str | None, extra: tuple[str, ...] = ()
) -> types.CodeType:
    """Compile a function as if where `code` was: with its free variables, and in its class."""
    free = ", ".join((*code.co_freevars, *extra))
    module = ast.parse(f"class {owner or '_'}:\n def _outer({free}): pass")
    outer = module.body[0].body[0]  # type: ignore[attr-defined]
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    if isinstance(node, ast.Lambda):
        outer.body = [ast.Expr(node)]
    else:
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        # Under its own name it would shadow the global that a recursive call means.
        node.name, node.decorator_list, node.returns = "_function", [], None
        outer.body = [node]
    ast.fix_missing_locations(module)
    future = code.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):
        compiled = compile(module, code.co_filename, "exec", future, dont_inherit=True)
    for _ in range(3):
        compiled = next(c for c in compiled.co_consts if isinstance(c, types.CodeType))
    return compiled.replace(co_name=code.co_name, co_qualname=code.co_qualname)


_MEANINGFUL = {*dis.hasconst, *dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hascompare}
_OPERATORS = ("BINARY_OP", "UNARY_", "IS_OP", "CONTAINS_OP", "LOAD_SMALL_INT", "POP_JUMP")


def _gist(code: types.CodeType, skipped_lines: set[int]) -> list[Any]:
    """The names, constants and operators of compiled code, in their order."""
    gist: list[Any] = []
    for instruction in dis.get_instructions(code):
        position, value = instruction.positions, instruction.argval
        line = position.lineno if position else None
        if line is None or line in skipped_lines:
            continue
        if isinstance(value, types.CodeType):
            gist.append(
                _gist(value, skipped_lines) if value.co_flags & inspect.CO_NEWLOCALS else []
            )
        elif instruction.opname.startswith(_OPERATORS):
            is_jump = "JUMP" in instruction.opname
            gist.append((instruction.opname.rpartition("IF")[2], None if is_jump else value))
        elif instruction.opcode in _MEANINGFUL and value is not None:
            gist.append(value)
    return gist
