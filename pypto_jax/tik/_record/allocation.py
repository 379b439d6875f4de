"""Declaring a Tensor: its rules, its name, and the space that it takes."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from ..._ascend.chips import GM, ITEMSIZE, MEMORIES, UB, capacity
from ...tracing.ir.errors import (
    KernelError,
    KernelTypeError,
    KernelValueError,
    Location,
    user_location,
    warn,
)
from .._tree import Allocate, Assign, TensorStorage, Variable
from .builder import Builder
from .expr import Expr, Integer, dtype_name, round_up, term_of, whole
from .tensor import Tensor, checked_shape


def checked_name(name: Any) -> str:
    if not isinstance(name, str):
        raise KernelTypeError(f"A name must be a string, not {name!r}.")
    if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name):
        raise KernelValueError(
            f"{name!r} is not a valid name.",
            "Use A-Z, a-z, 0-9 and underscores, and do not start with a digit.",
        )
    return name


def out_of_space(storage: TensorStorage, size: int, room: int, where: Location) -> KernelError:
    """The manual's message for a tensor that does not fit in what is left."""
    return KernelError(
        f"Tensor {storage.name} applies buffer size({size}B) more than available buffer "
        f"size({room}B).",
        f"Make it smaller, or free {storage.memory.label} space by declaring earlier tensors in a "
        "new_stmt_scope. Sizes are rounded up to "
        f"{storage.memory.alignment_for(storage.dtype)} bytes, and thread_num multiplies them.",
        where,
        exact=True,
    )


def declare_tensor(
    builder: Builder,
    dtype: Any,
    shape: Any,
    scope: Any,
    name: Any,
    max_mem_size: Any,
    init_value: Any,
    **flags: Any,
) -> Tensor:
    # The flags of h_cmpv and h_sel are declared as "bool", and take a byte each.
    dtype = "uint8" if (str(dtype), scope) == ("bool", UB.tik_scope) else dtype
    dtype, dims, name = dtype_name(dtype), checked_shape(shape), checked_name(name)
    if not isinstance(scope, str) or scope not in MEMORIES:
        raise KernelValueError(
            f"{scope!r} is not a scope.",
            "Use tik.scope_gm, tik.scope_ubuf, tik.scope_cbuf or tik.scope_cbuf_out.",
        )
    memory = MEMORIES[scope]
    for flag, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise KernelTypeError(f"{flag} must be True or False, not {value!r}.")
        if value and flag != "enable_buffer_reuse" and memory is not GM:
            raise KernelValueError(f"{name} is in {memory.label}, but {flag} needs tik.scope_gm.")
    if init_value is not None:
        raise KernelValueError(
            "A Tensor's init_value is reserved, and not supported.",
            "Fill the tensor with vec_dup, or zero a GM output with is_atomic_add=True.",
        )
    size = whole(math.prod(dims), "A size")
    storage = TensorStorage(
        name, dtype, memory, size if isinstance(size, int) else None, user_location()
    )
    storage.lifetime = builder.frame.lifetime
    storage.is_workspace, storage.is_atomic_add = flags["is_workspace"], flags["is_atomic_add"]
    storage.max_bytes = _checked_max_mem_size(storage, max_mem_size)
    builder.require_usable(term_of(size))
    _claim_name(builder, storage)
    if memory is GM:
        builder.add(Allocate(storage.where, storage, _size_field(size)))
        builder.gm[name] = storage
    else:
        _allocate(builder, storage, size)
        builder.frame.tensors[name] = storage
    return Tensor(builder, storage, dtype, list(dims) if isinstance(shape, list) else dims)


def _size_field(size: Integer) -> Any:
    return size if isinstance(size, int) else size._term


def _checked_max_mem_size(storage: TensorStorage, given: Any) -> int | None:
    name, itemsize = storage.name, ITEMSIZE[storage.dtype]
    if given is None:
        if storage.is_workspace and storage.size is None:
            raise KernelValueError(
                f"The workspace {name} has a variable shape, so it needs max_mem_size.",
                "Give the most bytes that it can take.",
            )
        return None
    limit = whole(given, "max_mem_size")
    if isinstance(limit, Expr):
        raise KernelTypeError("max_mem_size must be a Python number, not a Scalar or Expr.")
    if storage.size is not None and limit != storage.size * itemsize:
        raise KernelValueError(
            f"{name} takes {storage.size * itemsize} bytes, but max_mem_size is {limit}.",
            "For a constant shape, give exactly its size or leave max_mem_size out.",
        )
    if limit < 1 or limit % itemsize:
        raise KernelValueError(
            f"max_mem_size is {limit}; for {name} it must be a positive multiple of {itemsize}."
        )
    return limit


def _claim_name(builder: Builder, storage: TensorStorage) -> None:
    name = storage.name
    live = (frame.tensors[name] for frame in builder.frames if name in frame.tensors)
    other = builder.gm.get(name) or next(live, None)
    cause = f"The name {name} is still in use by the tensor declared at {other and other.where}."
    if storage.memory is GM and name == "__fake_tensor":
        raise KernelValueError("A GM tensor may not be named __fake_tensor.", "Rename it.")
    if storage.memory is GM and builder.frame.loops:
        raise KernelValueError(
            f"The GM tensor {name} is declared inside a for_range.", "Declare it before the loop."
        )
    if other and name not in builder.repeated_names:
        builder.repeated_names.add(name)
        warn(f"{cause} This is a new tensor; give it a name of its own.")


def _allocate(builder: Builder, storage: TensorStorage, size: Integer) -> None:
    memory, where, copies = storage.memory, storage.where, builder.frame.copies
    total, used = capacity(memory, builder.profile), builder.used_bytes(memory)
    storage.copies, storage.capacity = copies, total
    storage.scopes = tuple(frame.lifetime for frame in builder.frames)
    wanted = storage.max_bytes or size * ITEMSIZE[storage.dtype]
    taken = round_up(wanted, memory.alignment_for(storage.dtype)) * copies
    if isinstance(wanted, int) and wanted > total:
        raise KernelError(
            f"Applied buffer size({wanted}B) more than available buffer size({total}B).",
            f"{storage.name} is larger than the whole of {memory.label}. Work on it in tiles.",
            exact=True,
        )
    if isinstance(taken, int) and isinstance(used, int):
        if taken > total - used:
            raise out_of_space(storage, taken, total - used, where)
        builder.add(Allocate(where, storage, _size_field(size)))
    else:
        room = term_of((total - used) // copies)
        builder.add(Allocate(where, storage, _size_field(size), room))
    if isinstance(taken, Expr):
        # The shape's Scalars may change later, but the space taken does not.
        kept = Variable(f"{storage.name}_bytes", "int64", builder.frame.lifetime)
        builder.add(Assign(where, kept, taken._term, declares=True))
        taken = Expr(kept, "int64")
    builder.frame.used[memory] = builder.frame.used.get(memory, 0) + taken
