"""Python state in a pypto.loop, whose body runs once however often the loop does."""

from __future__ import annotations

import gc
import itertools
import types
from typing import Any

from ..tracing.ir import scalars
from ..tracing.ir.errors import Location, warn
from .branches import merge
from .loops import LoopScope
from .snapshot import Snapshot, Watch, by_key, describe, is_log, is_same_constant
from .state import recorder, sizes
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
    if is_lost and is_flag:
        warn(
            f"After this loop `{name}` is what the body left, even if the loop does not run: it "
            f"cannot be {before!r} only then. Test the loop's length instead.",
            loop.where,
        )
    return now if is_lost else merged


def settle_objects(loop: LoopScope, snapshot: Snapshot) -> None:
    """Give items and attributes their meaning after the loop, and report what has none."""
    for watch in snapshot.changed():
        now = watch.read()
        if is_log(watch.before, now) and not watch.is_opaque:
            continue
        ran = sizes().known(scalars.less(0, loop.count))
        if ran == 0 and watch.write is not None:
            watch.restore(watch.before)
            continue
        old, new = by_key(watch.before), by_key(now)
        is_resized = len(now) != len(old) if isinstance(now, list) else bool(old.keys() - new)
        if watch.is_opaque or is_resized or (ran != 1 and watch.write is None):
            if loop.repeats or ran != 1:
                warn_of_once(f"The change to {describe(watch)}", loop.where)
            continue
        for key, after in new.items():
            before = old.get(key)
            if loop.repeats and _was_read(loop, watch, key, before) and is_carried(before, after):
                warn_of_state(key if isinstance(key, str) else f"item {key}", before, loop.where)
            if key in old:
                new[key] = after_loop(loop, key, before, after)
        watch.restore(new if isinstance(now, dict) else list(new.values()))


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


def _warn(message: str, where: Location) -> None:
    if recorder() is None:
        message += " Eager mode does accumulate here, so its result differs."
    warn(message, where)


def warn_of_state(name: str, before: Any, where: Location) -> None:
    fix = f"`{name}[:] = ...`" if isinstance(before, Tensor) else "an INT32 tensor"
    _warn(
        f"`{name} = ...` in a pypto.loop carries nothing to the next iteration: the body is "
        f"recorded once, so each iteration reads `{name}` from before the loop. To accumulate, "
        f"use {fix}.",
        where,
    )


def warn_of_once(what: str, where: Location) -> None:
    _warn(
        f"{what} in a pypto.loop carries nothing to the next iteration: the body is recorded "
        "once, so it happens once, however often the loop runs. Use the loop's index, keep state "
        "in a tensor, or loop with `range`.",
        where,
    )
