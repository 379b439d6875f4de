"""Names of the schedule language, which a file imports for its paths that are not TIK."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from types import SimpleNamespace

_MOVES = "DMA_COPY DMA_PADDING DUP PHONY_INSN CAST CAST_CEIL CAST_FLOOR CAST_RINT CAST_ROUND"
_ARITHMETIC = "ABS ADD ADDVS AND DIV EXP LOG MAX MIN MUL MULVS NOT OR REC RELU RSQRT SQRT SUB"
_COMMANDS = f"{_MOVES} {_ARITHMETIC} CAST_TRUNC SELECT REDUCE_MAX REDUCE_MIN REDUCE_SUM".split()
globals().update({name: name.lower() for name in _COMMANDS})

__all__ = ["build_config", "build_config_update", "placeholder"]
__all__ += _COMMANDS

build_config = contextlib.nullcontext()


def build_config_update(config: object, *args: object, **kwargs: object) -> object:
    return config


def placeholder(shape: Sequence[int], dtype: str = "float32", name: str = "") -> SimpleNamespace:
    """Operators make these before they choose between TIK and a schedule."""
    return SimpleNamespace(shape=shape, dtype=dtype, name=name)
