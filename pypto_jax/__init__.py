"""Run PyPTO and TIK kernels on CPU, GPU and TPU with JAX.

This package is the PyPTO language: `import pypto_jax as pypto`. TIK is `pypto_jax.tik`.
"""

import importlib as _importlib
from typing import Any as _Any

from . import _ops, data_type, frontend, platform, runtime
from ._call.kernel import Kernel
from ._lang import indexing as _indexing
from ._lang.axpy import axpy_
from ._lang.branches import cond
from ._lang.enums import (
    CachePolicy,
    CastMode,
    CompStage,
    ConvReLuType,
    DataType,
    DequantScaleRoundingMode,
    LogBaseType,
    OpType,
    OutType,
    PassConfigKey,
    PrecisionType,
    ReduceMode,
    ReLuType,
    RunMode,
    SaturationMode,
    ScatterMode,
    TileOpFormat,
    TopKAlgo,
    TransMode,
    bytes_of,
)
from ._lang.enums import Size as _Size
from ._lang.interop import from_jax, from_numpy, from_torch
from ._lang.kernel import function, jit
from ._lang.loops import is_loop_begin, is_loop_end, loop, loop_unroll
from ._lang.options import (
    get_codegen_options,
    get_conv_tile_shapes,
    get_cube_tile_shapes,
    get_debug_options,
    get_host_options,
    get_operation_options,
    get_pass_config,
    get_pass_configs,
    get_pass_default_config,
    get_pass_options,
    get_runtime_options,
    get_vec_tile_shapes,
    get_verify_options,
    options,
    reset_options,
    set_codegen_options,
    set_conv_tile_shapes,
    set_cube_tile_shapes,
    set_debug_options,
    set_global_config,
    set_host_options,
    set_matrix_size,
    set_pass_config,
    set_pass_default_config,
    set_pass_options,
    set_runtime_options,
    set_semantic_label,
    set_vec_tile_shapes,
    set_verify_options,
)
from ._lang.printing import debug_print, pass_verify_print, pass_verify_save, set_verify_golden_data
from ._lang.symbolic import Element, SymbolicScalar, SymInt, ceildiv
from ._lang.symbolic import maximum as max
from ._lang.symbolic import minimum as min
from ._lang.tensor import Tensor
from ._ops import *  # noqa: F403
from .data_type import *  # noqa: F403
from .tracing.checks.findings import Finding
from .tracing.errors import KernelError, KernelWarning
from .tracing.errors import MissingName as _MissingName

__version__ = "0.1.0"

tensor, element, symbolic_scalar = Tensor, Element, SymbolicScalar
DYNAMIC = DYN = _Size.DYNAMIC
STATIC = _Size.STATIC
ROUND_DOWN, ROUND_UP = DequantScaleRoundingMode.ROUND_DOWN, DequantScaleRoundingMode.ROUND_UP

_ON_DEMAND = ("experimental", "library", "models", "operation", "pypto_impl", "testing", "tik")


def alias_imports() -> None:
    """Let unchanged programs `import pypto`, `from tbe import tik` and the like."""
    from ._standins.aliases import alias_imports

    alias_imports()


def load_ipython_extension(ipython: _Any) -> None:
    """`%load_ext pypto_jax` calls `alias_imports`."""
    alias_imports()


def __getattr__(name: str) -> _Any:
    if name in _ON_DEMAND:
        return _importlib.import_module(f"{__name__}.{name}")
    if name.startswith("_"):
        raise AttributeError(name)
    if name in _ops.MISSING:
        raise _MissingName(f"PyPTO has `{name}`, but pypto_jax does not.", _ops.MISSING[name])
    raise _MissingName(
        f"pypto_jax has no `{name}`.", "docs/pypto-reference.md lists what PyPTO programs can call."
    )
