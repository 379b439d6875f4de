"""The instructions of a TIK kernel that run here, and not on a given chip."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .._ascend.chips import find_soc
from ..tracing.checks.findings import Finding, unportable
from ._instructions import INSTRUCTIONS
from ._instructions.convert import has_conversion
from ._record.builder import InstructionUse


def unportable_uses(uses: Sequence[InstructionUse], soc: str) -> Iterator[Finding]:
    chip, is_flag_set = find_soc(soc, "AiCore").chip, False
    converting = {use.where for use in uses if use.mode is not None}
    for name, dtypes, mode, where in uses:
        if (declared := INSTRUCTIONS.get(name)) is None:
            continue
        taken = declared.dtypes_on(chip)
        # Which operand decides differs between instructions, so any one of them will do.
        given = [dtype for dtype in dtypes if dtype in declared.support]
        guard = f'Ask `api_check_support("tik.{name}", dtype)` first, and '
        if not taken:
            fix = guard + f"otherwise use another of the {declared.group!r} instructions."
            yield unportable(f"{soc} has no {name}.", fix, where)
        elif mode is not None and not has_conversion(chip, dtypes, mode):
            cause = f"{soc} does not convert {dtypes[0]} to {dtypes[1]} with the mode {mode!r}."
            yield unportable(cause, guard + "otherwise convert by way of float16.", where)
        elif given and where not in converting and {*given}.isdisjoint(taken):
            fix = f"There it takes {', '.join(taken)}: convert with vec_conv."
            yield unportable(f"{soc} has no {name} for {given[0]}.", fix, where)
        is_flag_set |= name == "set_overflow_status"
        if name == "get_overflow_status" and not is_flag_set:
            cause = "On Ascend, the overflow flag may still be set by an earlier kernel."
            yield unportable(cause, "Call `set_overflow_status(0)` first.", where)
