"""What a PyPTO body does that runs here, and not on Ascend.

Each is noted as the body records. A checked run reports the notes only if it has a chip.
"""

from __future__ import annotations

import ast
import difflib
import inspect
import textwrap
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

from ..tracing.analysis.origins import Origins
from ..tracing.checks.findings import Finding, unportable
from ..tracing.ir import program as ir
from ..tracing.ir.errors import Location, user_location
from .state import recorder, state

# Upstream parses the source of these. In any other function, `if` is Python's own.
DECORATED: weakref.WeakSet[CodeType] = weakref.WeakSet()


def note(cause: str, fix: str, where: Location | None = None) -> None:
    if recorder() is not None:
        state.body.unportable.append(unportable(cause, fix, where or user_location()))


def code_of(function: Any) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)


def mark_decorated(function: Callable[..., Any]) -> None:
    if code := code_of(function):
        DECORATED.add(code)


def definition_of(function: Callable[..., Any]) -> Location:
    code = code_of(function)
    return Location(code.co_filename, code.co_firstlineno) if code else user_location()


def _line_of(function: Callable[..., Any], is_wanted: Callable[[ast.AST], bool]) -> Location:
    """That of the last such node in the function's own body, or else of its definition."""
    start = definition_of(function)
    try:
        (tree,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        return start
    nested = (x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef) and x is not tree)
    others = {node for inner in nested for node in ast.walk(inner)}
    found: list[Any] = [x for x in ast.walk(tree) if x not in others and is_wanted(x)]
    return start._replace(line=start.line - 1 + max((x.lineno for x in found), default=1))


def note_return(function: Callable[..., Any]) -> None:
    note(
        "Today's PyPTO refuses a kernel that returns a value, though that of early 2026 took it.",
        "Add a parameter for the result, and write `out[:] = ...`.",
        _line_of(function, lambda node: isinstance(node, ast.Return) and node.value is not None),
    )


def note_parameter(function: Callable[..., Any], name: str, cause: str, fix: str) -> None:
    note(cause, fix, _line_of(function, lambda x: isinstance(x, ast.arg) and x.arg == name))


def note_scalar_store() -> None:
    note("On Ascend, a slice takes no scalar.", "Assign a `pypto.full` tile.")


def note_branch(test: Any) -> None:
    """`test` is the run-time condition of an `if`."""
    where = user_location()

    def holds_it(code: CodeType) -> bool:
        last = max(line or 0 for _, _, line in code.co_lines())
        return code.co_filename == where.file and code.co_firstlineno <= where.line <= last

    ran = (code for code, _ in state.body.ran.values() if code in DECORATED)
    if id(test) not in state.body.conds and not any(map(holds_it, ran)):
        note(
            "On Ascend, a plain `if` on a run-time value works only in a decorated function.",
            "Write `if pypto.cond(...):`.",
        )


def options_block() -> Finding:
    return unportable(
        "On Ascend, `pypto.options` is a decorator, and cannot open a `with` block.",
        "Decorate the host function with it, or call `pypto.set_pass_options` and the like.",
        user_location(),
    )


def unknown_options(
    given: Mapping[tuple[str, str], Location], known: Mapping[str, Collection[str]]
) -> Iterator[Finding]:
    """Both are by group."""
    homes = {key: group for group, keys in known.items() for key in keys}
    for (group, key), where in given.items():
        if group not in known:
            (nearest,) = difflib.get_close_matches(group, known, 1, 0)
            cause = f"PyPTO has no `{group}_options`."
            yield unportable(cause, f"The nearest is `{nearest}_options`.", where)
        elif key in homes and key not in known[group]:
            cause = f"`{key}` is not a {group} option."
            yield unportable(cause, f"Give it among the {homes[key]} options.", where)
        elif key not in homes:
            (nearest,) = difflib.get_close_matches(key, known[group], 1, 0)
            cause = f"PyPTO documents no {group} option `{key}`."
            yield unportable(cause, f"The nearest is `{nearest}`.", where)


def cycles(program: ir.Program, arguments: Sequence[ir.Buffer]) -> Iterator[Finding]:
    """The writes of a tile into the argument that it was computed from, within one body."""
    origins = Origins(ir.walk(program.body))
    # An array that is passed twice is two tensors to the chip's compiler.
    watched = {buffer for buffer in arguments if arguments.count(buffer) == 1}

    def scan(block: ir.Block, made_from: dict[ir.Buffer, set[ir.Buffer]]) -> Iterator[Finding]:
        for statement in block:
            for inner in statement.blocks:
                yield from scan(inner, {} if isinstance(statement, ir.For) else made_from)
            if isinstance(statement, ir.For):
                made_from.clear()  # What follows a loop is another body.
            if not isinstance(statement, ir.Store):
                continue
            window, loads = statement.window, origins.of(statement.value).tiles
            read = {load.window.buffer for load in loads}
            sources = read.union(*(made_from.get(buffer, ()) for buffer in read)) & watched
            is_tile = statement.mode == "set" and not (window.is_whole or window.indices)
            if window.buffer not in watched:
                made_from[window.buffer] = sources
            elif is_tile and window.buffer in sources:
                name = window.buffer.name
                yield unportable(
                    f"On Ascend, to read `{name}` and assemble back into it is a graph cycle.",
                    "Write to a second parameter, for which the caller may pass the same array, "
                    "or through `pypto.reshape(..., inplace=True)`.",
                    statement.site.where,
                )

    return scan(program.body, {})
