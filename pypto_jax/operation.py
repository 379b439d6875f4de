"""Support for ops that programs define themselves."""

from ._lang.signatures import public as _public
from ._ops.declare import Function as _Function

__all__ = ["op_wrapper"]


@_public
def op_wrapper(function: _Function) -> _Function:
    """Mark a function that calls `pypto_impl`. Tensors need no unwrapping here."""
    return function
