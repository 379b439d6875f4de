"""Loop rerolling: runs of near-identical statements, which Python loops record, become loops.

    move(x[0]); move(x[8]); move(x[16])    becomes    for k < 3: move(x[8 * k])

XLA's compile time grows faster than the number of statements. Immediates that differ between
the periods of a run become affine in the new loop variables, or else are read from a table.
A long run with no period becomes a loop that looks up which statement comes next.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...tracing.ir.errors import Location
from .. import _tree as tree
from .._tree import Assignable, Command, Commands, Const, Loop, Sum, Table, Variable

# Fewer statements than this compile quickly, and stay as they were written.
MIN_STATEMENTS = 24
MIN_PERIODS = 3
MAX_PERIOD = 512
# Looking statements up defeats the optimiser, so it must save many.
MIN_LOOKED_UP = 100
MIN_USES = 4
FEW_KINDS = 24
# What findings call the variable of a rolled loop.
PASS = "pass of a Python loop"


class _Form(NamedTuple):
    """A node taken apart. Nodes with one `skeleton` differ only in `states` and `numbers`."""

    node: Command
    skeleton: tuple[Any, ...]
    states: list[Assignable]
    numbers: list[Const]
    weight: int


def _form(node: Command) -> _Form:
    skeleton: list[Any] = []
    states: list[Assignable] = []
    numbers: list[Const] = []
    inner = list(tree.walk((node,)))
    # What a loop or branch declares is known by its order.
    own = [tree.declared_by(each) for each in inner[not isinstance(node, Loop) :]]
    order = {state: (k, *_traits(state)) for k, state in enumerate(own) if state}
    for part in tree.parts(node):
        if isinstance(part, Const):
            numbers.append(part)
            skeleton.append(part.kind)
        elif isinstance(part, Assignable):
            skeleton.append(order.get(part))
            states += [part] * (part not in order)
        elif isinstance(part, Table):
            skeleton.append(part.values)
        elif isinstance(part, tuple) and not isinstance(part, Location):
            skeleton += (type(part), len(part))
        else:
            skeleton.append(part)
    if _orders_cores(node):
        skeleton.append(object())
    return _Form(node, tuple(skeleton), states, numbers, len(inner))


def _traits(state: Assignable) -> tuple[Any, ...]:
    if isinstance(state, Variable):
        return (state.dtype,)
    return state.dtype, state.memory, state.size, state.max_bytes


def rolled(nodes: Commands, external: frozenset[Assignable] = frozenset()) -> Commands:
    """The block with its runs rolled. What is `external` is known to the caller by identity."""
    if sum(1 for _ in tree.walk(nodes)) < MIN_STATEMENTS:
        return nodes
    forms = [_form(tree.map_blocks(node, lambda b: rolled(b, external))) for node in nodes]
    # Sizes vary only as a last resort, because a run-time size costs speed.
    for sizes_vary in (False, True):
        for redeclares in (False, True):
            while len(shorter := _roll_once(forms, external, sizes_vary, redeclares)) < len(forms):
                forms = shorter
    done: list[Command] = []
    for is_movable, group in itertools.groupby(forms, _is_movable):
        run = list(group)
        loop = _looked_up(run) if is_movable and len(run) >= MIN_LOOKED_UP else None
        done += [loop] if loop else [form.node for form in run]
    return tuple(done)


def _is_movable(form: _Form) -> bool:
    declares = not isinstance(form.node, Loop) and tree.declared_by(form.node) is not None
    return not declares and not _orders_cores(form.node)


def _orders_cores(node: Command) -> bool:
    return any(isinstance(n, tree.Barrier) or tree.is_core_loop(n) for n in tree.walk((node,)))


def _signature(form: _Form, states: list[Any], sizes_vary: bool) -> tuple[Any, ...]:
    sizes = () if sizes_vary else [n.value for n in form.numbers if n.kind == "size"]
    return form.skeleton, *states, *sizes


def _looked_up(forms: list[_Form]) -> Loop | None:
    for sizes_vary in (False, True):
        kinds: dict[Any, list[int]] = collections.defaultdict(list)
        for k, form in enumerate(forms):
            kinds[_signature(form, form.states, sizes_vary)].append(k)
        if len(kinds) <= FEW_KINDS:
            break
    if len(kinds) * MIN_USES > len(forms):
        return None
    step, where = Variable(PASS, "int32"), forms[0].node.where
    # For each step: its kind, and its number among the statements of that kind.
    places = {k: (kind, n) for kind, ks in enumerate(kinds.values()) for n, k in enumerate(ks)}
    kind, number = (Table(c, step) for c in zip(*map(places.get, range(len(forms))), strict=True))
    arms: list[Command] = []
    for positions in kinds.values():
        columns = _columns([forms[k] for k in positions], 1)
        if columns is None:
            return None
        arms += _generalised([forms[positions[0]]], columns, lambda c, _: Table(c, number))

    def choice(first: int, last: int) -> Command:
        if first == last:
            return arms[first]
        middle = (first + last) // 2
        test = tree.ScalarOp("le", (kind, Const(middle, "int")), "int32")
        return tree.IfScope(where, test, (choice(first, middle),), (choice(middle + 1, last),))

    body = (choice(0, len(arms) - 1),)
    return Loop(where, step, tree.ZERO, Const(len(forms), "size"), body, "rolled")


def _short_lived(
    forms: list[_Form], external: frozenset[Assignable]
) -> dict[Assignable, tuple[int, int]]:
    """The first and last use of what a line of this block declares again and again."""
    lines = collections.Counter(form.node.where for form in forms)
    spans = {}
    for position, form in enumerate(forms):
        state = None if isinstance(form.node, Loop) else tree.declared_by(form.node)
        is_repeated = lines[form.node.where] >= MIN_PERIODS
        if state and is_repeated and tree.is_private(state) and state not in external:
            spans[state] = position, position
        spans.update({used: (spans[used][0], position) for used in form.states if used in spans})
    return {state: span for state, span in spans.items() if span[1] - span[0] < MAX_PERIOD}


def _roll_once(
    forms: list[_Form], external: frozenset[Assignable], sizes_vary: bool, redeclares: bool
) -> list[_Form]:
    spans = _short_lived(forms, external) if redeclares else {}
    if redeclares and not spans:
        return forms
    codes: dict[Any, int] = {}
    signatures = np.empty(len(forms), np.int64)
    for k, form in enumerate(forms):
        states = [(k - spans[s][0], *_traits(s)) if s in spans else s for s in form.states]
        signatures[k] = codes.setdefault(_signature(form, states, sizes_vary), len(codes))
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
        if loop := _loop(forms[start:stop], period, external):
            free[start:stop] = False
            loops[start] = stop, _form(loop)
    return [loops[k][1] if k in loops else f for k, f in enumerate(forms) if free[k] or k in loops]


def _runs(signatures: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """The start, stop and period of each longest run that repeats."""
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


def _columns(forms: list[_Form], period: int) -> list[tuple[Any, ...]] | None:
    """What each immediate of a period is in each period; None if no table could hold that."""
    rows = [
        [number.value for form in forms[start : start + period] for number in form.numbers]
        for start in range(0, len(forms), period)
    ]
    columns = list(zip(*rows, strict=True))
    ranges = [(min(c), max(c)) for c in columns if isinstance(c[0], int)]
    is_wide = any(lo < hi and (lo < -(2**63) or hi >= 2 ** (63 + (lo >= 0))) for lo, hi in ranges)
    return None if is_wide else columns


def _generalised(
    forms: list[_Form], columns: list[tuple[Any, ...]], varying: Callable[..., tree.Term]
) -> Commands:
    """The nodes, with `varying(column, immediate)` for each immediate whose column varies."""
    remaining = iter(columns)

    def change(number: Const) -> tree.Term:
        column = next(remaining)
        return number if len(set(map(repr, column))) == 1 else varying(column, number)

    return tuple(_rebuilt(form.node, change) for form in forms)


def _loop(forms: list[_Form], period: int, external: frozenset[Assignable]) -> Loop | None:
    periods, columns = len(forms) // period, _columns(forms, period)
    if columns is None:
        return None
    integers = [c for c in set(columns) if isinstance(c[0], int) and min(c) != max(c)]
    counts = _digits(sorted(integers), periods)
    if not all(_steps(column, counts) for column in integers):
        counts = [periods]
    variables = [Variable(PASS, "int32") for _ in counts]
    places = np.cumprod([1, *counts[:-1]]).tolist()
    position = Sum(tuple(zip(variables, places, strict=True)), tree.ZERO, "int64")

    def varying(column: tuple[Any, ...], first: Const) -> tree.Term:
        steps = None if first.kind == "float" else _steps(column, counts)
        if steps is None:
            return Table(column, position)
        return Sum(tuple(zip(variables, steps, strict=True)), first, "int64")

    body = rolled(_generalised(forms[:period], columns, varying), external)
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
