"""Roll runs of near-identical statements, which Python loops record, back into loops.

XLA's compile time grows faster than the number of statements. Immediates that differ between
the periods of a run become affine in the new loop variables, or else are read from a table.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...tracing.errors import Location
from .. import _tree as tree
from .._tree import Const, Loop, Node, Nodes, State, Sum, Table, Variable

# Fewer statements than this compile quickly, and stay as they were written.
MIN_STATEMENTS = 24
MIN_PERIODS = 3
MAX_PERIOD = 512


class _Form(NamedTuple):
    """A node taken apart. Nodes with one `outline` differ only in `states` and `numbers`."""

    node: Node
    outline: tuple[Any, ...]
    states: list[State]
    numbers: list[Const]
    weight: int


def _form(node: Node) -> _Form:
    outline: list[Any] = []
    states: list[State] = []
    numbers: list[Const] = []
    inner = list(tree.walk((node,)))
    # What a loop or branch declares is known by its order.
    own = [tree.declared_by(each) for each in inner[not isinstance(node, Loop) :]]
    order = {state: (k, *_traits(state)) for k, state in enumerate(own) if state}
    for part in tree.parts(node):
        if isinstance(part, Const):
            numbers.append(part)
            outline.append(part.kind)
        elif isinstance(part, State):
            outline.append(order.get(part))
            states += [part] * (part not in order)
        elif isinstance(part, Table):
            outline.append(part.values)
        elif isinstance(part, tuple) and not isinstance(part, Location):
            outline += (type(part), len(part))
        else:
            outline.append(part)
    if any(isinstance(each, tree.Barrier) or tree.is_core_loop(each) for each in inner):
        outline.append(object())
    return _Form(node, tuple(outline), states, numbers, len(inner))


def _traits(state: State) -> tuple[Any, ...]:
    if isinstance(state, Variable):
        return (state.dtype,)
    return state.dtype, state.memory, state.size, state.max_bytes


def rolled(nodes: Nodes, pinned: frozenset[State] = frozenset()) -> Nodes:
    """The block with its runs rolled. What is `pinned` is known to the caller by identity."""
    if sum(1 for _ in tree.walk(nodes)) < MIN_STATEMENTS:
        return nodes
    forms = [_form(tree.map_blocks(node, lambda b: rolled(b, pinned))) for node in nodes]
    # Sizes vary only as a last resort, because a run-time size costs speed.
    for sizes_vary in (False, True):
        for redeclares in (False, True):
            while len(shorter := _roll_once(forms, pinned, sizes_vary, redeclares)) < len(forms):
                forms = shorter
    return tuple(form.node for form in forms)


def _short_lived(forms: list[_Form], pinned: frozenset[State]) -> dict[State, tuple[int, int]]:
    """The first and last use of what a line of this block declares again and again."""
    lines = collections.Counter(form.node.where for form in forms)
    spans = {}
    for position, form in enumerate(forms):
        state = None if isinstance(form.node, Loop) else tree.declared_by(form.node)
        is_repeated = lines[form.node.where] >= MIN_PERIODS
        if state and is_repeated and tree.is_private(state) and state not in pinned:
            spans[state] = position, position
        spans.update({used: (spans[used][0], position) for used in form.states if used in spans})
    return {state: span for state, span in spans.items() if span[1] - span[0] < MAX_PERIOD}


def _roll_once(
    forms: list[_Form], pinned: frozenset[State], sizes_vary: bool, redeclares: bool
) -> list[_Form]:
    spans = _short_lived(forms, pinned) if redeclares else {}
    if redeclares and not spans:
        return forms
    codes: dict[Any, int] = {}
    signatures = np.empty(len(forms), np.int64)
    for k, form in enumerate(forms):
        states = [(k - spans[s][0], *_traits(s)) if s in spans else s for s in form.states]
        sizes = () if sizes_vary else [n.value for n in form.numbers if n.kind == "size"]
        signatures[k] = codes.setdefault((form.outline, *states, *sizes), len(codes))
    # A period may start only where nothing short-lived is alive.
    alive = np.zeros(len(forms) + 2, np.int64)
    for first, last in spans.values():
        alive[first + 1] += 1
        alive[last + 1] -= 1
    is_cut = np.cumsum(alive) == 0
    weights = np.cumsum([0, *(form.weight for form in forms)])

    free = np.ones(len(forms), bool)
    loops: dict[int, tuple[int, _Form]] = {}
    for start, stop, period in sorted(_runs(signatures), key=lambda run: (run[0] - run[1], run[2])):
        start, stop = _usable(start, stop, period, is_cut, free)
        if stop - start < MIN_PERIODS * period or weights[stop] - weights[start] < MIN_STATEMENTS:
            continue
        if loop := _loop(forms[start:stop], period, pinned):
            free[start:stop] = False
            loops[start] = stop, _form(loop)
    return [loops[k][1] if k in loops else f for k, f in enumerate(forms) if free[k] or k in loops]


def _runs(signatures: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """The start, stop and period of each longest stretch that repeats."""
    for period in range(1, min(MAX_PERIOD, len(signatures) // MIN_PERIODS) + 1):
        same = np.concatenate([[False], signatures[period:] == signatures[:-period], [False]])
        starts, stops = np.flatnonzero(same[1:] != same[:-1]).reshape(-1, 2).T
        long = stops - starts >= (MIN_PERIODS - 1) * period
        for start, stop in zip(starts[long].tolist(), stops[long].tolist(), strict=True):
            yield start, stop + period, period


def _usable(
    start: int, stop: int, period: int, is_cut: np.ndarray, free: np.ndarray
) -> tuple[int, int]:
    """The whole periods of a run that no other loop has taken."""
    starts = np.flatnonzero(is_cut[start:stop] & free[start:stop])
    if not len(starts):
        return start, start
    start += int(starts[0])
    stop = start + int(np.argmin(np.append(free[start:stop], False)))
    cuts = np.append(is_cut[start : stop + 1 : period], False)
    return start, start + (int(np.argmin(cuts)) - 1) * period


def _digits(columns: list[tuple[Any, ...]], periods: int) -> list[int]:
    """Trip counts, innermost first, of a nest in which as many columns as can be are affine."""
    counts, step = [], 1
    while step < periods:
        left = periods // step
        for column in columns:
            starts = column[::step]
            rise = starts[1] - starts[0]
            straight = next((k for k, x in enumerate(starts) if x != starts[0] + k * rise), left)
            if straight < left and periods // step % straight == 0:
                left = straight
        counts.append(left)
        step *= left
    return counts if len(counts) <= 3 else [periods]


def _loop(forms: list[_Form], period: int, pinned: frozenset[State]) -> Loop | None:
    periods = len(forms) // period
    rows = [
        [number.value for form in forms[start : start + period] for number in form.numbers]
        for start in range(0, len(forms), period)
    ]
    columns = list(zip(*rows, strict=True))
    integers = [c for c in set(columns) if isinstance(c[0], int) and min(c) != max(c)]
    if any(min(c) < -(2**63) or max(c) >= 2 ** (63 + (min(c) >= 0)) for c in integers):
        return None
    counts = _digits(sorted(integers), periods)
    if not all(_steps(column, counts) for column in integers):
        counts = [periods]
    variables = [Variable("unrolled", "int32") for _ in counts]
    places = np.cumprod([1, *counts[:-1]]).tolist()
    position = Sum(tuple(zip(variables, places, strict=True)), tree.ZERO, "int64")
    remaining = iter(columns)

    def generalised(number: Const) -> tree.Term:
        column = next(remaining)
        if len(set(map(repr, column))) == 1:
            return number
        steps = None if number.kind == "float" else _steps(column, counts)
        if steps is None:
            return Table(column, position)
        return Sum(tuple(zip(variables, steps, strict=True)), number, "int64")

    body = rolled(tuple(_rebuilt(form.node, generalised) for form in forms[:period]), pinned)
    for variable, count in zip(variables, counts, strict=True):
        loop = Loop(body[0].where, variable, tree.ZERO, Const(count, "size"), body, "rolled")
        body = (loop,)
    return loop


def _steps(column: tuple[int, ...], counts: list[int]) -> list[int] | None:
    """What each loop of the nest adds to the column, if it is affine in them."""
    expected, steps = [column[0]], []
    for count in counts:
        steps.append(column[len(expected)] - column[0])
        expected = [x + k * steps[-1] for k in range(count) for x in expected]
    return steps if tuple(expected) == column else None


def _rebuilt(part: Any, change: Any) -> Any:
    """A copy with `change` applied to each Const, in the order of `parts`."""
    if isinstance(part, Const):
        return change(part)
    if isinstance(part, Table):
        return part._replace(position=_rebuilt(part.position, change))
    if not isinstance(part, tuple) or isinstance(part, Location):
        return part
    changed = [_rebuilt(each, change) for each in part]
    return tuple(changed) if type(part) is tuple else type(part)(*changed)
