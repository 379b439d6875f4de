"""The Ascend chips and their memories, as data."""

from __future__ import annotations

import fnmatch
from typing import Any, Literal, NamedTuple, overload

from ..tracing.ir.errors import KernelValueError
from ..tracing.ir.program import Level, Scope

BLOCK_BYTES = 32
REPEAT_BYTES = 256
FRACTAL_BYTES = 512
FRACTAL_SIDE = 16
# Beside the cube: the buffers for a row of biases, and for a row of scales.
BIAS_BYTES, SCALE_BYTES = 1024, 2048

ITEMSIZE = {
    "uint8": 1,
    "int8": 1,
    "uint16": 2,
    "int16": 2,
    "float16": 2,
    "uint32": 4,
    "int32": 4,
    "float32": 4,
    "uint64": 8,
    "int64": 8,
}
FLOATS = ("float16", "float32")

scope_gm = "global"
scope_ubuf = "local.UB"
scope_cbuf = "local.L1"
scope_cbuf_out = scope_cc = "local.L0C"
scope_ca = "local.L0A"
scope_cb = "local.L0B"


class Memory(NamedTuple):
    """One of a chip's memories. `size_key` is its capacity's key for `get_soc_spec`."""

    label: str
    tik_scope: str
    scope: Scope
    size_key: str
    alignment: int

    def __reduce__(self) -> str:
        """By name, since memories are told apart by identity."""
        return next(name for name, value in globals().items() if value is self)

    def alignment_for(self, dtype: str) -> int:
        """The bytes that an allocation is rounded up to."""
        return self.alignment * (2 if self is L1OUT and ITEMSIZE[dtype] > 2 else 1)


GM = Memory("GM", scope_gm, Scope("gm", Level.GLOBAL), "", 1)
UB = Memory("UB", scope_ubuf, Scope("ubuf", Level.LOCAL), "UB_SIZE", BLOCK_BYTES)
L1 = Memory("L1", scope_cbuf, Scope("cbuf", Level.LOCAL), "L1_SIZE", FRACTAL_BYTES)
L1OUT = Memory("L1OUT", scope_cc, Scope("cbuf_out", Level.LOCAL), "L0C_SIZE", FRACTAL_BYTES)
L0A = Memory("L0A", scope_ca, Scope("ca", Level.LOCAL), "L0A_SIZE", FRACTAL_BYTES)
L0B = Memory("L0B", scope_cb, Scope("cb", Level.LOCAL), "L0B_SIZE", FRACTAL_BYTES)
MEMORIES = {memory.tik_scope: memory for memory in (GM, UB, L1, L1OUT, L0A, L0B)}
# No Tensor can be declared in these two.
SCALARS = Memory("a ScalarArray", "", Scope("scalar", Level.SCALAR), "", 1)
FLAGS = Memory("a flag register", "", Scope("flags", Level.LOCAL), "", 1)

# Each generation has the instructions of those before it.
GENERATIONS = ("310", "910", "310P", "310B")


class Chip(NamedTuple):
    """A name may be a pattern. `also` are instructions that the chip's generation lacks."""

    family: str
    names: tuple[str, ...]
    core_type: str
    product: str
    generation: str
    cores: int
    ub: int
    l1: int
    l0c: int
    l0ab: int
    saturates: bool = True  # float16 overflow gives 65504, and an invalid result gives 0.
    has_float32: bool = True
    fills_masked_blocks: bool = False  # In vcgadd, vcgmax and vcgmin.
    also: tuple[str, ...] = ()

    def has(self, generation: str) -> bool:
        return GENERATIONS.index(self.generation) >= GENERATIONS.index(generation)

    def capacity(self, memory: str) -> int:
        """The bytes of "UB", "L1", "L0A", "L0B", or "L0C", which TIK calls "L1OUT"."""
        sizes = {"UB": self.ub, "L1": self.l1, "L0A": self.l0ab, "L0B": self.l0ab}
        return self.l0c if memory in ("L0C", "L1OUT") else sizes[memory]


def _split_cores(
    family: str, names: tuple[str, ...], cubes: int, ub: int = 196608, l0c: int = 131072
) -> tuple[Chip, Chip]:
    """A chip that has two vector cores for each cube core."""
    cube = Chip(family, names, "AiCore", "cloud", "310B", cubes, ub, 524288, l0c, 65536, False)
    return cube, cube._replace(core_type="VectorCore", cores=2 * cubes)


_310P = ("Ascend310P3", "Ascend310P", "Ascend310P1", "Ascend710", "Ascend610", "BS9SX1AA")
_A2 = "Atlas A2 training, 800I A2"
# fmt: off
CHIPS = (
    Chip("Atlas 200/300/500 inference", ("Ascend310",),
         "AiCore", "mini", "310", 2, 253952, 1048576, 262144, 65536),
    Chip("Atlas training", ("Ascend910", "Ascend910A"),
         "AiCore", "cloud", "910", 32, 262144, 1048576, 262144, 65536),
    Chip("Atlas inference", _310P, "AiCore", "aic", "310P", 8, 262144, 1048576, 262144, 65536),
    Chip("Atlas inference", _310P, "VectorCore", "vec", "310P", 7, 262144, 0, 0, 0),
    *_split_cores(_A2, ("Ascend910B1", "Ascend910B2"), 24),
    *_split_cores(_A2, ("Ascend910B3", "Ascend910B4"), 20),
    Chip("Atlas 200/500 A2 inference", ("Ascend310B1", "Ascend310B"),
         "AiCore", "mini", "310B", 1, 253952, 1048576, 131072, 65536, fills_masked_blocks=True),
    *_split_cores("Atlas A3", ("Ascend910_9362", "Ascend910_9372"), 20),
    *_split_cores("Atlas A3", ("Ascend910_9381", "Ascend910_9382", "Ascend910_9391",
                               "Ascend910_9392", "Ascend910_93"), 24),
    *_split_cores("Ascend 950", ("Ascend950PR_9589",), 32, 253952, 262144),
    *_split_cores("Ascend 950", ("Ascend950PR_957b", "Ascend950", "Ascend950PR_*", "Ascend950DT_*"),
                  28, 253952, 262144),
    Chip("Embedded", ("Hi3796CV300ES",),
         "AiCore", "hisi-es", "310", 1, 196608, 1048576, 262144, 65536, has_float32=False),
    Chip("Embedded", ("Hi3796CV300CS", "SD3403", "OPTG", "TsnsC"),
         "AiCore", "hisi-cs", "310", 1, 196608, 1048576, 262144, 65536, has_float32=False,
         also=("vbi",)),
)
# fmt: on
_PROFILES = {
    ("v100", "mini"): ("Ascend310", "AiCore"),
    ("v100", "cloud"): ("Ascend910", "AiCore"),
    ("v200", "aic"): ("Ascend310P3", "AiCore"),
    ("v200", "vec"): ("Ascend310P3", "VectorCore"),
}


class Soc(NamedTuple):
    """A chip, under the name that the program chose it by."""

    name: str
    chip: Chip

    def spec(self, key: str) -> int | str:
        chip = self.chip
        specs: dict[str, int | str] = {
            "SOC_VERSION": self.name,
            "AICORE_TYPE": chip.core_type,
            "CORE_NUM": chip.cores,
            "UB_SIZE": chip.ub,
            "L1_SIZE": chip.l1,
            "L0A_SIZE": chip.l0ab,
            "L0B_SIZE": chip.l0ab,
            "L0C_SIZE": chip.l0c,
        }
        if key not in specs:
            raise KernelValueError(
                f"get_soc_spec has no figure for {key!r}.", f"Ask for one of {', '.join(specs)}."
            )
        return specs[key]


def find_soc(name: str, core_type: str) -> Soc:
    for chip in CHIPS:
        is_named = any(fnmatch.fnmatchcase(str(name), pattern) for pattern in chip.names)
        if is_named and chip.core_type == core_type:
            return Soc(name, chip)
    known = ", ".join(dict.fromkeys(name for chip in CHIPS for name in chip.names))
    raise KernelValueError(
        f"There are no figures for the SoC {name!r} with the core type {core_type!r}.",
        f"Choose from {known}. The 310P, the A2 and later chips have a 'VectorCore'.",
    )


# Of the chips that run PyPTO, none has a smaller buffer than this one.
A2 = find_soc("Ascend910B1", "AiCore").chip
_current = find_soc("Ascend310", "AiCore")


def current_soc() -> Soc:
    return _current


def set_current_compile_soc_info(soc_version: str, core_type: str | None = "AiCore") -> str:
    """Choose the chip that `get_soc_spec` reports and that capacities are checked against."""
    global _current
    _current = find_soc(soc_version, core_type or "AiCore")
    return "success"


@overload
def get_soc_spec(key: Literal["SOC_VERSION", "AICORE_TYPE"]) -> str: ...
@overload
def get_soc_spec(key: str) -> Any: ...
def get_soc_spec(key: str) -> int | str:
    """A figure of the current chip. Sizes are in bytes."""
    return _current.spec(key)


class Dprofile:
    """A chip's figures. With no arguments, those of whichever chip is current."""

    def __init__(self, ai_core_arch: str | None = None, ai_core_version: str | None = None) -> None:
        self._soc: Soc | None = None
        if ai_core_arch is None and ai_core_version is None:
            return
        key = (str(ai_core_arch).lower(), str(ai_core_version).lower())
        if key not in _PROFILES:
            raise KernelValueError(
                f"There are no figures for Dprofile{key}.",
                f"Choose from {', '.join(map(str, _PROFILES))}, or pass no arguments.",
            )
        self._soc = find_soc(*_PROFILES[key])

    def _chip(self) -> Chip:
        return (self._soc or _current).chip

    def get_aicore_num(self) -> int:
        return self._chip().cores

    def get_unified_buffer_size(self) -> int:
        return self._chip().ub

    def get_l1_buffer_size(self) -> int:
        return self._chip().l1

    def get_product_name(self) -> str:
        return self._chip().product


def capacity(memory: Memory, profile: Dprofile) -> int:
    # An operator may size its tiles from its Dprofile or from get_soc_spec.
    return max(int(soc.spec(memory.size_key)) for soc in (profile._soc or _current, _current))
