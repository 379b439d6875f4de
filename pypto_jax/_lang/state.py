"""What each thread has in force: the emitter, tile shapes, options and open control flow."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..tracing.checks.findings import Finding
from ..tracing.ir.errors import KernelError, Location
from ..tracing.ir.program import Buffer
from ..tracing.record.eager import Eager
from ..tracing.record.emitter import Emitter
from ..tracing.record.recorder import Recorder
from ..tracing.record.sizes import Sizes


class Ambient(NamedTuple):
    """The sticky settings that a recording inherits from its caller."""

    vec_tile: tuple[int, ...] = ()
    cube_tile: tuple[Any, ...] = ()
    conv_tile: tuple[Any, ...] = ()
    stops_early: bool = False  # `compile_stage` asks for no run.
    saves_to: str | None = None  # With `enable_pass_verify`, the folder for `pass_verify_save`.


@dataclass
class BodyState:
    """What is known while one kernel's body runs, recorded or eagerly."""

    # Open loops and branches, outermost first.
    scopes: list[Any] = field(default_factory=list)
    # Parameters whose names were assigned to, as (tensor, name, location).
    rebound: list[Any] = field(default_factory=list)
    # What a checked run will already warn of.
    warned: set[str] = field(default_factory=set)
    # What runs here and not on Ascend, and where each option was set, by its group and key.
    unportable: list[Finding] = field(default_factory=list)
    options: dict[tuple[str, str], Location] = field(default_factory=dict)
    # By id: the conditions that `pypto.cond` has marked.
    conds: dict[int, Any] = field(default_factory=dict)
    # The variable of the `for` statement that is about to take its first step.
    loop_variable: str = ""
    # Buffers that a second tensor reads, in place of the copy that it should hold.
    borrowed: set[Buffer] = field(default_factory=set)
    # How `/` of sizes has been read so far: see SizeFloat.
    quotient_readings: set[str] = field(default_factory=set)
    # The code and the globals of each of the user's functions that has been called.
    ran: dict[int, tuple[Any, dict[str, Any]]] = field(default_factory=dict)
    # Makes an operand of an array that the body wraps, or gives None if it should be a constant.
    capture: Callable[[Any], Buffer | None] = lambda _: None
    # Changes to Python objects that a loop or branch made once. Each has the names by which the
    # object is known, and the error to raise if one of those can reach a result.
    suspects: list[tuple[set[str], KernelError]] = field(default_factory=list)
    # By id: what branches merged, with the value from before them, and when it is still that.
    merged: dict[int, tuple[Any, Any, Any]] = field(default_factory=dict)
    # By name: what a loop left in a variable, with its sinks and the error if it is read.
    stale: dict[str, tuple[Any, list[str], KernelError]] = field(default_factory=dict)
    # An error met where it could not be raised, such as in a generator's clean-up.
    failure: KernelError | None = None


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.ambient = Ambient()
        self.options: dict[str, dict[Any, Any]] = {}
        self.emitter: Emitter = Eager(vec_tile)
        self.body = BodyState()
        self.in_kernel = False
        self.goldens: tuple[Any, ...] | None = None  # For the next call.


def vec_tile() -> tuple[int, ...]:
    return state.ambient.vec_tile


state = ThreadState()


def emitter() -> Emitter:
    """Where ops send their statements: a Recorder inside a kernel, else straight to JAX."""
    return state.emitter


def sizes() -> Sizes:
    return state.emitter.sizes


def recorder() -> Recorder | None:
    return state.emitter if isinstance(state.emitter, Recorder) else None


@contextlib.contextmanager
def kernel_body(target: Emitter) -> Iterator[BodyState]:
    """Run a kernel's body. Whatever it sets or leaves open ends with it."""
    saved = dict(vars(state))
    state.emitter, state.body, state.in_kernel = target, BodyState(), True
    try:
        yield state.body
    finally:
        vars(state).update(saved)
