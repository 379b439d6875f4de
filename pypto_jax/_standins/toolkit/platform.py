"""Queries about the current chip."""

from __future__ import annotations

import re
from typing import Any

from ... import tik
from ...tik import Dprofile, Tik, get_soc_spec, set_current_compile_soc_info
from ...tik._chips import BLOCK_BYTES, ITEMSIZE, REPEAT_BYTES, current_soc
from ...tik._instructions import INSTRUCTIONS
from ...tik._instructions.convert import CONVERSIONS
from ...tik._instructions.vector import MAX_REPEATS
from ...tracing.errors import KernelValueError

_KEYS = "SOC_VERSION AICORE_TYPE CORE_NUM UB_SIZE L1_SIZE L2_SIZE L0A_SIZE L0B_SIZE L0C_SIZE"
_CONSTANTS = {key: key for key in _KEYS.split()} | {
    "BLOCK_REDUCE_INT8": BLOCK_BYTES,
    "VECTOR_INST_BLOCK_NUM": REPEAT_BYTES // BLOCK_BYTES,
    "VECTOR_INST_BLOCK_WIDTH": REPEAT_BYTES,
    "ELEMENTS_VECTOR_OP_FP16": REPEAT_BYTES // 2,
    "C0_SIZE": 16,
    "VECTOR_INST_MAX_REPEAT_TIMES": MAX_REPEATS,
    "VERSION_MINI": "mini",
    "VERSION_CLOUD": "cloud",
}
_CONSTANTS |= {name: getattr(tik, name) for name in tik.__all__ if name.startswith("scope_")}
globals().update(_CONSTANTS)

__all__ = [
    "CceProductParams",
    "api_check_support",
    "get_bit_len",
    "get_product_version",
    "get_soc_spec",
    "intrinsic_check_support",
    "set_current_compile_soc_info",
]
__all__ += _CONSTANTS

_KINDS = {"f": "float", "s": "int", "u": "uint"}
_ROUNDINGS = {
    "": "none",
    "r": "round",
    "f": "floor",
    "c": "ceil",
    "a": "away-zero",
    "z": "to-zero",
    "o": "odd",
}
_CONVERSION_CODE = re.compile(r"([fsu])(8|16|32|64)2([fsu])(8|16|32|64)([rfcazo]?)")


def api_check_support(name: str, dtype: str = "") -> bool:
    """Whether the current chip has `"tik.<instruction>"`, for a dtype or a conversion code."""
    chip, name = current_soc().chip, name.removeprefix("tik.")
    if name not in INSTRUCTIONS:
        return hasattr(Tik, name)
    if code := _CONVERSION_CODE.fullmatch("s322f16" if dtype == "deq" else dtype):
        pair = _KINDS[code[1]] + code[2], _KINDS[code[3]] + code[4]
        first = CONVERSIONS.get(pair, {}).get(_ROUNDINGS[code[5]])
        return first is not None and chip.has(first)
    support = INSTRUCTIONS[name].support
    return any(chip.has(first) for own, first in support.items() if dtype in ("", own))


def intrinsic_check_support(name: str, dtype: str = "") -> bool:
    """`api_check_support`, for a name such as `"Intrinsic_vdiv"`."""
    return api_check_support(name.removeprefix("Intrinsic_"), dtype)


def get_bit_len(dtype: str) -> int:
    sizes = ITEMSIZE | {"bool": 1, "bfloat16": 2, "float64": 8}
    if dtype.lower() not in sizes:
        raise KernelValueError(f"get_bit_len knows no dtype {dtype!r}.")
    return 8 * sizes[dtype.lower()]


def get_product_version() -> str:
    return Dprofile().get_product_name()


class CceProductParams:
    def getParams(self, key: str) -> Any:
        """The bytes of `"Unified_Buffer"` or `"L1_Buffer"`."""
        return get_soc_spec({"Unified_Buffer": "UB_SIZE", "L1_Buffer": "L1_SIZE"}.get(key, key))
