"""`loop` and `loop_unroll`: recorded once inside a kernel, and plain iteration in eager mode."""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ..tracing.ir import scalars
from ..tracing.ir.errors import KernelError, KernelValueError, Location, user_location
from ..tracing.ir.libraries import is_library
from ..tracing.ir.scalars import INT32_MAX, Index
from ..tracing.record.sizes import Freedom
from . import carried
from .branches import conflicted, unfinished
from .bytecode import stale_in_loop
from .options import restore_loop_options
from .rewrite import HOOKS
from .scopes import LoopScope
from .signatures import public
from .state import emitter, recorder, sizes, state
from .symbolic import SymbolicScalar, SymInt, index_of, static_int, symbolic


def loop(*bounds: SymInt, **options: Any) -> Iterator[SymbolicScalar]:
    """`loop(stop)` or `loop(start, stop, step=1)`: like `range`, with a symbolic index.

    `parallel=True` promises independent iterations. No keyword changes a result.
    """
    return _iterate(_LoopBounds.of(bounds, options), [1], options, with_factor=False)


@public
def loop_unroll(*bounds: SymInt, **options: Any) -> Iterator[tuple[SymbolicScalar, int]]:
    """Like `loop`, but yields `(index, k)`, and the body must do `k` steps at once.

    Each `k` in `unroll_list`, and 1, gets a loop of its own, largest first.
    """
    given: Iterable[Any] = options.get("unroll_list") or ()
    factors = sorted({1, *(static_int(k, "unroll_list") for k in given)}, reverse=True)
    if factors[-1] < 1:
        raise KernelValueError(f"`unroll_list` holds {factors[-1]}.", "Use factors of 1 or more.")
    return _iterate(_LoopBounds.of(bounds, options), factors, options, with_factor=True)


@dataclass(frozen=True)
class _LoopBounds:
    start: Index
    step: Index
    trips: Index
    where: Location

    @staticmethod
    def of(bounds: tuple[SymInt, ...], options: dict[str, Any]) -> _LoopBounds:
        names = (
            ("stop",) if len(bounds) == 1 and "stop" not in options else ("start", "stop", "step")
        )
        given = {"start": 0, "step": 1} | options | dict(zip(names, bounds, strict=False))
        if len(bounds) > 3 or "stop" not in given:
            raise KernelValueError("A loop takes `stop`, or `start, stop, step`.", "As range does.")
        start, stop, step = (index_of(given[name], name) for name in ("start", "stop", "step"))
        if sizes().known(scalars.equal(step, 0)) == 1:
            raise KernelValueError(*_zero_step(0))
        if not sizes().decide(step):
            emitter().trap(scalars.nonzero(step), _zero_step, step)
        trips = scalars.maximum(scalars.ceildiv(stop - start, step), 0)
        if scalars.bounds(trips)[0] > INT32_MAX:
            raise KernelValueError(
                f"A loop runs at most INT32_MAX ({INT32_MAX}) times, not {trips}.",
                "Nest two loops.",
            )
        return _LoopBounds(start, step, trips, user_location())


def _iterate(
    whole: _LoopBounds, factors: list[int], options: dict[str, Any], with_factor: bool
) -> Iterator[Any]:
    body, active = state.body, recorder()
    # What `loop_unroll` unrolls is in the Program, so it is no mere option.
    hints = options.keys() - {"unroll_list"} if with_factor else options
    body.options |= {("loop", key): whole.where for key in hints if active}
    done: Index = 0
    name = options.get("idx_name") or body.loop_variable or options.get("name")
    options, body.loop_variable = options | {"idx_name": name}, ""
    for factor in factors:
        count = (whole.trips - done) // factor
        if sizes().freedom is Freedom.LOOPS_ONLY and sizes().decide(count):
            count = scalars.maximum(count, 1) if sizes().at_most(1, count) else 0
        for position in _positions(whole, done, factor, count, options):
            index = symbolic(whole.start + position * whole.step)
            index._loop_ends = (
                scalars.equal(position, 0),
                scalars.less_equal(whole.trips, position + factor),
            )
            scope, saved = (
                LoopScope(whole.where, count, active.region if active else None),
                state.options,
            )
            refuse = active and _watch_without_source(sys._getframe(1), scope)
            body.scopes.append(scope)
            try:
                yield (index, factor) if with_factor else index
            except GeneratorExit:
                if active is not None and count != 1:
                    body.failure = body.failure or unfinished(scope.where, "pypto.loop")
                raise
            finally:
                innermost = body.scopes[-1]
                body.scopes.remove(scope)
            if innermost is not scope:
                raise unfinished(innermost.where, "loop or run-time branch")
            if active is not None:
                _require_for_statement(sys._getframe(1), active.region.items, scope)
            if refuse:
                refuse()
            restore_loop_options(saved)
            _settle_retyped(scope)
        done += count * factor


def _positions(
    whole: _LoopBounds, done: Index, factor: int, count: Index, options: dict[str, Any]
) -> Iterator[Index]:
    """How many steps precede each pass through the body."""
    active = recorder()
    if active is None:
        if not isinstance(count, int):
            raise KernelError(
                "This loop's length is a traced value, and eager mode must know it.",
                "Put the loop in a @pypto.jit kernel.",
                whole.where,
            )
        yield from (done + k * factor for k in range(count))
        return
    name = str(options["idx_name"] or "i")
    first, step = whole.start + done * whole.step, whole.step * factor
    kind: Any = "parallel" if options.get("parallel") else "serial"
    with active.loop(count, name, kind, start=first, step=step):
        yield done + active.region.counter * factor


def _require_for_statement(consumer: FrameType, recorded: list[Any], scope: LoopScope) -> None:
    """`list(loop(n))` and `itertools.product` end the loop before its body begins."""
    direct = consumer
    while consumer.f_code.co_flags & inspect.CO_GENERATOR and not _is_collecting(consumer):
        assert consumer.f_back is not None
        consumer = consumer.f_back
    if not _is_collecting(consumer):
        return
    if not recorded and consumer is direct:
        raise KernelError(
            "A pypto.loop has one symbolic index, so it cannot be turned into a list of indices.",
            "Iterate over it directly with `for`, and nest one `for` in another for a product.",
            scope.where,
        )
    if scope.repeats and not is_library(consumer.f_globals.get("__name__")):
        raise carried.once_error("Collecting items", scope.where)


def _watch_without_source(frame: FrameType, scope: LoopScope) -> Callable[[], None] | None:
    """A rewritten function watches its own state. For any other, what to call after the body."""
    is_users = not is_library(frame.f_globals.get("__name__"))
    if not (is_users and scope.repeats) or HOOKS in frame.f_code.co_freevars:
        return None
    stale = stale_in_loop(frame)
    for counter in {"enumerate", "zip", "for"}.intersection(stale):
        raise carried.once_error(f"The step of `{counter}`", scope.where)
    return carried.watch_unrewritten(scope, frame, stale)


def _is_collecting(frame: FrameType) -> bool:
    opname = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return "CALL" in opname or opname in ("LIST_EXTEND", "UNPACK_SEQUENCE")


def _settle_retyped(scope: LoopScope) -> None:
    for tensor, old in scope.retyped.items():
        ran = sizes().known(scalars.less(0, scope.count))
        if ran == 0:
            tensor._content = old
        elif ran != 1:
            lost = conflicted("A tensor", f"gets another type in the loop at {scope.where}")
            tensor._content, tensor._problem = None, lost._problem


def _loop_end(index: Any, which: int, name: str) -> SymbolicScalar:
    if not isinstance(index, SymbolicScalar) or index._loop_ends is None:
        raise KernelValueError(
            f"{name} takes the index of a loop, not {index!r}.",
            "Pass the variable of `for i in pypto.loop(...)` itself.",
        )
    return symbolic(index._loop_ends[which])


@public
def is_loop_begin(scalar: SymbolicScalar) -> SymbolicScalar:
    """Whether this is the first iteration of the loop that gave this index."""
    return _loop_end(scalar, 0, "is_loop_begin")


@public
def is_loop_end(scalar: SymbolicScalar) -> SymbolicScalar:
    """Whether this is the last iteration of the loop that gave this index."""
    return _loop_end(scalar, 1, "is_loop_end")


def _zero_step(_: int) -> tuple[str, str]:
    return "A loop's step must not be zero.", "Use 1, for example."
