"""Refuse work in a child that was forked after JAX started, where JAX would hang."""

from __future__ import annotations

import os

from ..ir.errors import KernelError
from ..jaxprs.compat import backends_are_initialized

_is_stranded = False


def require_working_jax() -> None:
    if _is_stranded:
        raise KernelError(
            "Kernels cannot run in a process that was forked after JAX had started, because JAX's "
            "threads do not survive a fork.",
            'Start workers with spawn: `multiprocessing.get_context("spawn")`, or '
            '`DataLoader(..., multiprocessing_context="spawn")`.',
        )


def _after_fork() -> None:
    global _is_stranded
    _is_stranded = backends_are_initialized()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
