"""Turn what a kernel's body returns into arrays for the caller."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from .._call.signatures import Slot
from ..tracing.ir.errors import KernelError
from ..tracing.ir.program import Role, has_free_size
from ..tracing.ir.scalars import IndexExpr, fits_int32
from . import access
from .arguments import Flattener
from .state import emitter, recorder, sizes
from .symbolic import FloatScalar, SymbolicScalar
from .tensor import Tensor, content_of


def is_run_time(leaf: Any) -> bool:
    return isinstance(leaf, SymbolicScalar | FloatScalar)


def scalar_tensor(scalar: SymbolicScalar | FloatScalar) -> Tensor:
    operand = scalar._value if isinstance(scalar, FloatScalar) else scalar._index
    if isinstance(operand, IndexExpr) and not fits_int32(operand):
        operand = sizes().known(operand)  # The result's dtype follows from the number.
    return access.wrap(emitter().compute(Role.SCALAR, jnp.asarray, operand))


def valid_part(tensor: Tensor) -> Tensor:
    """Padding is never handed out: it is cut off, or zeroed if its extent is not constant."""
    content = content_of(tensor)
    memory, *others = content.memories
    # What the body declared is the result itself: a copy of it would have to fix its sizes.
    is_declared = bool(tensor._dims) or has_free_size(content.frame)
    is_taken = memory.is_parameter or memory.is_returned or bool(others)
    if is_declared and not is_taken and recorder() is not None and access.is_wholly_valid(tensor):
        memory.is_returned = True
        return tensor
    tile = access.read(tensor)
    valid = zip(map(sizes().known, tile.valid), tile.shape, strict=True)
    shape = [n if isinstance(n, int) else size for n, size in valid]
    zeroed = access.wrap(emitter().mask(tile.value, tile.valid, 0))
    return access.view(zeroed, shape, [0] * len(shape))


def as_slot(leaf: Any, parameters: Mapping[Tensor, Slot]) -> Any:
    if isinstance(leaf, Tensor) and leaf in parameters:
        return parameters[leaf]
    if not isinstance(leaf, Tensor) and not is_run_time(leaf):
        if any(isinstance(value, Tensor) for _, value in _arrays_in(leaf)):
            raise KernelError(
                f"The kernel returns Tensors inside a {type(leaf).__name__}.",
                "Return them in a tuple, a list or a dict.",
            )
        return leaf
    content = content_of(valid_part(leaf) if isinstance(leaf, Tensor) else scalar_tensor(leaf))
    return Slot(content.memories[0].buffer, content.frame)


def _arrays_in(value: Any) -> list[tuple[str, Any]]:
    flattener = Flattener()
    flattener.flatten(value, "result")
    return flattener.arrays
