"""Python state in a pypto.loop, whose body runs once however often the loop does.

State that one iteration would hand to the next is an error, if it can reach a result:

    for i in pypto.loop(4): total = total + x[i:i+1]    each iteration would read the first total
"""

from __future__ import annotations

import gc
import itertools
import types
from collections.abc import Collection
from typing import Any

from ..tracing.ir import scalars
from ..tracing.ir.errors import KernelError, Location
from ..tracing.ir.scalars import Index
from .branches import merge, origin_of
from .scopes import LoopScope
from .snapshot import Snapshot, Watch, by_key, changed_keys, describe, is_log, is_same_constant
from .state import recorder, sizes, state
from .symbolic import SymbolicScalar
from .tensor import Tensor


def after_loop(
    loop: LoopScope, name: str, before: Any, now: Any, is_kept: bool = True, is_tested: bool = True
) -> Any:
    """What a name or an item holds after the loop: its old value, if the loop does not run.

    `is_kept` says that other code may read it, and `is_tested` that later code may compare it.
    """
    ran = scalars.less(0, loop.count)
    if now is before or _is_reshape_of(now, before):
        return now
    if is_kept:
        ran = sizes().known(ran)
    if ran == 1 or sizes().decide(ran):
        return now
    if ran == 0:
        return before
    is_flag = is_tested and (before is None or isinstance(before, str))
    merged = merge(ran, now, before, f"`{name}`", loop.where)
    # With no common type, the old value was a dead temporary of the same name.
    is_lost = isinstance(merged, Tensor) and merged._problem
    if is_lost and is_flag and (active := recorder()):
        error = KernelError(
            f"This loop did not run, but `{name}` is what its body leaves: it cannot be "
            f"{before!r} for some calls only.",
            f"Test the loop's length, and not `{name}`.",
            loop.where,
        )
        active.fail_unless(ran, error)
    return now if is_lost else merged


def keeps_old_value(loop: LoopScope, value: Any, before: Any, at_end: bool = False) -> bool:
    """Whether branches leave `before` in some iterations, where Python would have a newer value.

    With `at_end`, only the last iteration counts.
    """
    (origin, is_old), active = origin_of(value), recorder()
    if value is before or origin is not origin_of(before)[0] or not (active and loop.body):
        return False
    index = scalars.as_atom(loop.body.counter)
    last: Index = scalars.substitute(is_old, {index: loop.count - 1}) if at_end else is_old
    return last != 0 and active.varies_in(is_old, loop.body)


def settle_objects(loop: LoopScope, snapshot: Snapshot) -> None:
    """Give items and attributes their meaning after the loop, and note what has none."""
    for watch in snapshot.changed():
        now = watch.read()
        if is_log(watch.before, now) and not watch.is_opaque:
            _suspect_once(loop, snapshot, watch)
            continue
        ran = sizes().known(scalars.less(0, loop.count))
        if ran == 0 and watch.write is not None:
            watch.restore(watch.before)
            continue
        old, new = by_key(watch.before), by_key(now)
        is_resized = len(now) != len(old) if isinstance(now, list) else bool(old.keys() - new)
        if watch.is_opaque or is_resized or (ran != 1 and watch.write is None):
            _suspect_once(loop, snapshot, watch)
            continue
        for key in changed_keys(watch) if loop.repeats else ():
            before, after = old.get(key), new[key]
            is_read = _was_read(loop, watch, key, before) and is_carried(before, after)
            if is_read or keeps_old_value(loop, after, before):
                name = key if isinstance(key, str) else f"item {key}"
                error = state_error(name, before, loop.where)
                state.body.suspects.append((snapshot.names_of(watch, [key]), error))
        new |= {key: after_loop(loop, key, old[key], new[key]) for key in new if key in old}
        watch.restore(new if isinstance(now, dict) else list(new.values()))


def _suspect_once(loop: LoopScope, snapshot: Snapshot, watch: Watch) -> None:
    if scalars.bounds(loop.count) != (1, 1):
        what = "A random draw" if watch.is_random else f"The change to {describe(watch)}"
        state.body.suspects.append((snapshot.names_of(watch), once_error(what, loop.where)))


def _was_read(loop: LoopScope, watch: Watch, key: Any, value: Any) -> bool:
    if isinstance(value, Tensor) and value._content:
        return any(loop in (memory.read_in or ()) for memory in value._content.memories)
    return (watch.is_variable and key in watch.before) or key in watch.was_read


def is_carried(before: Any, after: Any) -> bool:
    """Whether the next iteration should see something else than this one did."""
    if is_same_constant(before, after) or _is_reshape_of(after, before):
        return False
    if isinstance(after, SymbolicScalar):
        same = isinstance(before, SymbolicScalar) and before._index == after._index
        return not (same or after._is_valueless)
    return not isinstance(after, types.FunctionType)


def _is_reshape_of(new: Any, old: Any) -> bool:
    if not (isinstance(new, Tensor) and isinstance(old, Tensor) and new._content and old._content):
        return False
    return new._content.memories == old._content.memories


def counts_in_python(iterator: object) -> bool:
    """Whether an iterator around a pypto.loop has state of its own, as `enumerate` has."""
    if isinstance(iterator, types.GeneratorType):
        frame = iterator.gi_frame
        return frame is not None and isinstance(frame.f_locals.get(".0"), enumerate | zip)
    if isinstance(iterator, map):
        sources = next(x for x in gc.get_referents(iterator) if isinstance(x, tuple))
        return len(sources) > 1 or counts_in_python(sources[0])
    return not isinstance(iterator, itertools.chain)


def watch_unrewritten(loop: LoopScope, frame: types.FrameType, stale: Collection[str]) -> Any:
    """For a function with no source: what to call after the body, to refuse any state.

    `stale` are the variables that the body reads before it assigns them.
    """
    before = {name: x for name, x in frame.f_locals.items() if name in stale}
    snapshot = Snapshot.of(frame, stale)
    for watch in snapshot.watches:
        watch.was_read.update(by_key(watch.before))

    def refuse() -> None:
        for name, after in ((name, frame.f_locals.get(name)) for name in before):
            if is_carried(before[name], after):
                raise state_error(name, before[name], loop.where)
        settle_objects(loop, snapshot)

    return refuse


def state_error(name: str, before: Any, where: Location) -> KernelError:
    fix = f"`{name}[:] = ...`" if isinstance(before, Tensor) else "an INT32 tensor"
    return KernelError(
        f"`{name} = ...` in a pypto.loop carries nothing to the next iteration: the body is "
        f"recorded once, so each iteration starts with `{name}` from before the loop.",
        f"To keep state, use {fix}. Or loop with `range`, which records each iteration.",
        where,
    )


def once_error(what: str, where: Location) -> KernelError:
    return KernelError(
        f"{what} in a pypto.loop carries nothing to the next iteration: the body is recorded "
        "once, so it happens once, however often the loop runs.",
        "Use the loop's index, keep state in a tensor, or loop with `range`.",
        where,
    )
