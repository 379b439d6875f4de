"""The TIK language: `from pypto_jax import tik`."""

from .._ascend.chips import (
    Dprofile,
    get_soc_spec,
    scope_ca,
    scope_cb,
    scope_cbuf,
    scope_cbuf_out,
    scope_cc,
    scope_gm,
    scope_ubuf,
    set_current_compile_soc_info,
)
from ._kernel import last_kernel
from ._record.addresses import TensorAddrList
from ._record.expr import Expr, negate
from ._record.expr import all_of as all
from ._record.expr import any_of as any
from ._record.scalar import InputScalar, Scalar, ScalarArray
from ._record.tensor import Tensor
from ._tik import Tik

__all__ = [
    "Dprofile",
    "Expr",
    "InputScalar",
    "Scalar",
    "ScalarArray",
    "Tensor",
    "TensorAddrList",
    "Tik",
    "all",
    "any",
    "get_soc_spec",
    "last_kernel",
    "negate",
    "scope_ca",
    "scope_cb",
    "scope_cbuf",
    "scope_cbuf_out",
    "scope_cc",
    "scope_gm",
    "scope_ubuf",
    "set_current_compile_soc_info",
]
