"""Check every call of a process, as `--check` and `--pypto-jax-check` do."""

from __future__ import annotations

from .._ascend.chips import set_current_compile_soc_info
from .._call import checking
from .._call.empties import mark_empty
from .imports import when_imported


def check_every_call(chip: str | None) -> None:
    if chip is not None:
        # A TIK operator asks which chip it is built for, and picks its tiles and instructions.
        set_current_compile_soc_info(chip)
    checking.checks_every_call, checking.default_chip = True, chip
    when_imported("torch", mark_empty)
