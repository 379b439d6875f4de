"""Whether the caller throws a kernel's result away, as its bytecode shows."""

from __future__ import annotations

import dis
import sys
from types import FrameType

from ..tracing.ir.libraries import is_library

_OURS = ("pypto_jax._", "pypto_jax.tracing.")


def is_result_discarded() -> bool:
    """As in `kernel(x, out)` or `unused = kernel(x, out)`, through helpers that return it."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(_OURS):
        frame = frame.f_back
    while frame and not is_library(frame.f_globals.get("__name__")):
        ops = list(dis.get_instructions(frame.f_code))
        following = next(op for op in ops if op.offset > frame.f_lasti and op.opname != "CALL")
        if following.opname != "RETURN_VALUE":
            names = (x.argval for x in ops if "LOAD_FAST" in x.opname)
            loaded = {name for x in names for name in (x if isinstance(x, tuple) else (x,))}
            is_unused = following.opname == "STORE_FAST" and following.argval not in loaded
            return is_unused or following.opname == "POP_TOP"
        frame = frame.f_back
    return False
