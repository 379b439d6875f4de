"""Queries about the current chip."""

from __future__ import annotations

import re

from ... import tik
from ..._ascend.chips import BLOCK_BYTES, ITEMSIZE, REPEAT_BYTES, current_soc
from ...tik import Dprofile, Tik, get_soc_spec, set_current_compile_soc_info
from ...tik._instructions import INSTRUCTIONS
from ...tik._instructions.convert import has_conversion
from ...tik._instructions.vector import MAX_REPEATS
from ...tracing.ir.errors import KernelValueError, warn

_KEYS = "SOC_VERSION AICORE_TYPE CORE_NUM UB_SIZE L1_SIZE L2_SIZE L0A_SIZE L0B_SIZE L0C_SIZE"
_CONSTANTS = {key: key for key in _KEYS.split()} | {
    "BLOCK_REDUCE_INT8": BLOCK_BYTES,
    "VECTOR_INST_BLOCK_NUM": REPEAT_BYTES // BLOCK_BYTES,
    "VECTOR_INST_BLOCK_WIDTH": REPEAT_BYTES,
    "ELEMENTS_VECTOR_OP_FP16": REPEAT_BYTES // 2,
    **dict.fromkeys(("C0_SIZE", "BLOCK_IN", "BLOCK_OUT", "BLOCK_REDUCE"), 16),
    "BLOCK_VECTOR": 1,
    "VECTOR_INST_MAX_REPEAT_TIMES": MAX_REPEATS,
    "VERSION_MINI": "mini",
    "VERSION_CLOUD": "cloud",
    "VERSION_SHISI": "hisi-es",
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
_LANGUAGES = re.compile(r"^(tik\.|te\.lang\.(cce|dynamic)\.|tbe\.dsl\.|Intrinsic_)")
# The instruction behind each operation that the schedule language spells differently.
_SPELLINGS = {
    "vlog": "vln",
    "vsubs": "vadds",
    "vcmpsel": "vsel",
    "vcmp": "vcmp_eq",
    "vcmpv": "vcmpv_eq",
    "vcmpvs": "vcmpvs_eq",
    "vec_cmpv": "vec_cmpv_eq",
    "broadcast": "vector_dup",
    "reduce_max": "vcmax",
    "reduce_min": "vcmin",
    "reduce_prod": "vmul",
    **dict.fromkeys(("sum", "reduce_sum", "tuple_sum"), "vcadd"),
    **dict.fromkeys(("cast_to", "ceil", "floor", "round", "trunc"), "vconv"),
}


def api_check_support(name: str, dtype: str | None = "") -> bool:
    """Whether the current chip has an operation, for a dtype or a conversion code.

    `"te.lang.cce.vdiv"` is `"tik.vdiv"`. A query that we cannot answer warns, and gets False.
    """
    chip, own, dtype = current_soc().chip, _LANGUAGES.sub("", name), (dtype or "").lower()
    own = _SPELLINGS.get(own, own)
    code = _CONVERSION_CODE.fullmatch("s322f16" if dtype == "deq" else dtype)
    if own not in INSTRUCTIONS and not own.startswith("_") and hasattr(Tik, own):
        return True
    if own not in INSTRUCTIONS or not (code or dtype in ("", *ITEMSIZE)):
        unknown = repr(name) if own not in INSTRUCTIONS else f"the dtype {dtype!r}"
        warn(
            f"pypto_jax does not have {unknown}, so this query of {name!r} gets False. The chip "
            "may answer True, and the operator would then take another branch."
        )
        return False
    if not INSTRUCTIONS[own].is_on(chip):
        return False
    if code:
        pair = _KINDS[code[1]] + code[2], _KINDS[code[3]] + code[4]
        return has_conversion(chip, pair, _ROUNDINGS[code[5]])
    return any(dtype in ("", each) for each in INSTRUCTIONS[own].dtypes_on(chip))


def intrinsic_check_support(name: str, dtype: str | None = "") -> bool:
    """`api_check_support`, for a name such as `"Intrinsic_vdiv"`."""
    return api_check_support(name, dtype)


def get_bit_len(dtype: str) -> int:
    sizes = ITEMSIZE | {"bool": 1, "bfloat16": 2, "float64": 8}
    if dtype.lower() not in sizes:
        raise KernelValueError(f"get_bit_len knows no dtype {dtype!r}.")
    return 8 * sizes[dtype.lower()]


def get_product_version() -> str:
    return Dprofile().get_product_name()


class CceProductParams:
    def getParams(self, key: str) -> int | str:
        """The bytes of `"Unified_Buffer"` or `"L1_Buffer"`."""
        return get_soc_spec({"Unified_Buffer": "UB_SIZE", "L1_Buffer": "L1_SIZE"}.get(key, key))
