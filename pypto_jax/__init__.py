"""Run PyPTO and TIK kernels on CPU, GPU and TPU with JAX.

This package is the PyPTO language: `import pypto_jax as pypto`. TIK is `pypto_jax.tik`.
"""

# Type checkers take `name as name` for an export.
# ruff: noqa: I001

import importlib as _importlib
import typing as _typing
from typing import Any as _Any

from . import (
    _ops,
    data_type as data_type,
    frontend as frontend,
    platform as platform,
    runtime as runtime,
)
from .kernels import devices as _devices
from ._kernel import Kernel as Kernel
from ._lang import indexing as _indexing
from ._lang.axpy import axpy_ as axpy_
from ._lang.branches import cond as cond
from ._lang.enums import (
    CachePolicy as CachePolicy,
    CastMode as CastMode,
    CompStage as CompStage,
    ConvReLuType as ConvReLuType,
    DataType as DataType,
    DequantScaleRoundingMode as DequantScaleRoundingMode,
    LogBaseType as LogBaseType,
    OpType as OpType,
    OutType as OutType,
    PassConfigKey as PassConfigKey,
    PrecisionType as PrecisionType,
    ReduceMode as ReduceMode,
    ReLuType as ReLuType,
    RunMode as RunMode,
    SaturationMode as SaturationMode,
    ScatterMode as ScatterMode,
    TileOpFormat as TileOpFormat,
    TopKAlgo as TopKAlgo,
    TransMode as TransMode,
    bytes_of as bytes_of,
)
from ._lang.enums import Size as _Size
from ._lang.interop import from_jax as from_jax, from_numpy as from_numpy, from_torch as from_torch
from ._lang.kernel import function as function, jit as jit
from ._lang.loops import (
    is_loop_begin as is_loop_begin,
    is_loop_end as is_loop_end,
    loop as loop,
    loop_unroll as loop_unroll,
)
from ._lang.options import (
    get_codegen_options as get_codegen_options,
    get_conv_tile_shapes as get_conv_tile_shapes,
    get_cube_tile_shapes as get_cube_tile_shapes,
    get_debug_options as get_debug_options,
    get_host_options as get_host_options,
    get_operation_options as get_operation_options,
    get_pass_config as get_pass_config,
    get_pass_configs as get_pass_configs,
    get_pass_default_config as get_pass_default_config,
    get_pass_options as get_pass_options,
    get_runtime_options as get_runtime_options,
    get_vec_tile_shapes as get_vec_tile_shapes,
    get_verify_options as get_verify_options,
    options as options,
    reset_options as reset_options,
    set_codegen_options as set_codegen_options,
    set_conv_tile_shapes as set_conv_tile_shapes,
    set_cube_tile_shapes as set_cube_tile_shapes,
    set_debug_options as set_debug_options,
    set_global_config as set_global_config,
    set_host_options as set_host_options,
    set_matrix_size as set_matrix_size,
    set_pass_config as set_pass_config,
    set_pass_default_config as set_pass_default_config,
    set_pass_options as set_pass_options,
    set_runtime_options as set_runtime_options,
    set_semantic_label as set_semantic_label,
    set_vec_tile_shapes as set_vec_tile_shapes,
    set_verify_options as set_verify_options,
)
from ._lang.verification import (
    pass_verify_save as pass_verify_save,
    set_verify_golden_data as set_verify_golden_data,
)
from ._lang.printing import (
    debug_print as debug_print,
    pass_verify_print as pass_verify_print,
)
from ._lang.symbolic import (
    Element as Element,
    SymbolicScalar as SymbolicScalar,
    SymInt as SymInt,
    ceildiv as ceildiv,
)
from ._lang import symbolic as _symbolic
from ._lang.tensor import Tensor as Tensor
from ._ops import *  # noqa: F403
from .data_type import *  # noqa: F403
from .tracing.checks.findings import Finding as Finding
from .tracing.ir.errors import KernelError as KernelError, KernelWarning as KernelWarning
from .tracing.ir.errors import MissingName as _MissingName

__version__ = "0.1.0"

tensor = Tensor
element = Element
symbolic_scalar = SymbolicScalar
min, max = _symbolic.minimum, _symbolic.maximum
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


def _attribute(name: str) -> _Any:
    if name in _ON_DEMAND:
        return _importlib.import_module(f"{__name__}.{name}")
    if name.startswith("_"):
        raise AttributeError(name)
    if name in _ops.MISSING:
        raise _MissingName(f"PyPTO has `{name}`, but pypto_jax does not.", _ops.MISSING[name])
    raise _MissingName(
        f"pypto_jax has no `{name}`.", "docs/pypto-reference.md lists what PyPTO programs can call."
    )


_devices.skip_cuda_checks_without_a_gpu()

if _typing.TYPE_CHECKING:  # The others are built on this package, so are imported by name.
    from . import (
        experimental as experimental,
        operation as operation,
        pypto_impl as pypto_impl,
        tik as tik,
    )
else:
    __getattr__ = _attribute  # Type checkers would accept any misspelling.
