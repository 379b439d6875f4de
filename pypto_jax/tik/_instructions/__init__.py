"""Every TIK instruction, declared once: its checks, its operands' lanes and its function."""

from . import (  # noqa: F401 (importing a module declares its instructions)
    compaction,
    compare,
    convert,
    cube,
    elementwise,
    images,
    moves,
    printing,
    proposals,
    reductions,
    scalar,
    scattered,
    status,
    transposes,
    whole,
)
from .declare import INSTRUCTIONS, UNIMPLEMENTED

__all__ = ["INSTRUCTIONS", "UNIMPLEMENTED"]
