"""Refuse calls in a child that was forked after a first call, where JAX would hang."""

from __future__ import annotations

import os
import weakref
from typing import Any

from ..tracing.ir.errors import KernelError

_kernels: weakref.WeakSet[Any] = weakref.WeakSet()
_has_called = False
_is_stranded = False


def note_call() -> None:
    global _has_called
    _has_called = True


def forget_in_child(kernel: Any) -> None:
    """A warm call skips every test, so a child must start without shortcuts."""
    _kernels.add(kernel)


def require_working_jax(name: str) -> None:
    if _is_stranded:
        raise KernelError(
            f"{name} cannot run in a process that was forked after a kernel had run, because "
            "JAX's threads do not survive a fork.",
            'Start workers with spawn: `multiprocessing.get_context("spawn")`, or '
            '`DataLoader(..., multiprocessing_context="spawn")`.',
        )


def _after_fork() -> None:
    global _is_stranded
    _is_stranded = _has_called
    for kernel in _kernels if _is_stranded else ():
        kernel._forget_shortcuts()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
