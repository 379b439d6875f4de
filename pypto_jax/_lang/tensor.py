"""The Tensor: a mutable slot that Python names point at."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from ..tracing.ir.errors import KernelError, KernelTypeError, KernelValueError, MissingName
from ..tracing.ir.program import TEMPORARY, Buffer, Window
from ..tracing.ir.scalars import Index
from ..tracing.jaxprs.dtypes import width_for
from ..tracing.record.eager import Held
from .contents import Backing, Content, Storage
from .enums import CachePolicy, DataType, Size, TileOpFormat, data_type
from .hints import instead_of_method
from .signatures import public_methods
from .state import emitter, recorder, sizes, state
from .symbolic import (
    Scalar,
    SymbolicScalar,
    SymInt,
    as_python_int,
    index_of,
    is_scalar,
    static_int,
    symbolic,
)

if TYPE_CHECKING:
    from .methods import TensorMethods
else:
    TensorMethods = object

MAX_RANK = 8

_ids = itertools.count()
_REFLECTED = {
    np.add: "__radd__",
    np.subtract: "__rsub__",
    np.multiply: "__rmul__",
    np.divide: "__rtruediv__",
    np.floor_divide: "__rfloordiv__",
    np.remainder: "__rmod__",
    np.power: "__rpow__",
    np.less: "__gt__",
    np.less_equal: "__ge__",
    np.greater: "__lt__",
    np.greater_equal: "__le__",
}


class ShapeList(list[Any]):
    """A list that also equals the tuple of the same sizes, as array libraries expect."""

    def __eq__(self, other: object) -> bool:
        return super().__eq__(list(other) if isinstance(other, tuple) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return ShapeList(found) if isinstance(key, slice) else found


class NotKnownWhileRecording:
    """Each element of a recorded Tensor that NumPy has converted. Any use of it is an error."""

    def refuse(self, *_: object) -> NoReturn:
        raise KernelError(
            "A Tensor has no data while its kernel is being recorded.",
            "Print it with pypto.debug_print, or run the kernel with `.eager(...)`.",
        )

    __bool__ = __int__ = __float__ = __repr__ = __abs__ = __neg__ = refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = refuse
    __truediv__ = __rtruediv__ = __pow__ = refuse


class Zeros(Held):
    """Eager contents that take no memory until they are read."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        super().__init__(None)
        self._shape, self._dtype = shape, dtype

    def read(self) -> Any:
        if self.array is None:
            with width_for(self._dtype), jax.ensure_compile_time_eval():
                self.array = jnp.zeros(self._shape, self._dtype)
        return super().read()


def new_storage(
    shape: Sequence[int], dtype: np.dtype, valid: Sequence[Index] | None = None, name: str = ""
) -> Storage:
    if len(shape) > MAX_RANK:
        raise KernelValueError(
            f"A tensor has at most {MAX_RANK} axes, not {len(shape)}.", "Merge axes with reshape."
        )
    buffer = Buffer(name, tuple(shape), dtype, TEMPORARY)
    memory = Backing(buffer, recorder(), tuple(state.body.scopes))
    return Storage(memory, shape, shape if valid is None else valid)


@public_methods
class Tensor(TensorMethods):
    """Zeroed storage of the given shape, or the annotation of a kernel's parameter.

    Outside a kernel it holds real data, and every op on it runs at once.
    """

    __array_priority__ = 100
    _content: Content | None = None
    _problem: KernelError | None = None  # Why there is no content, if a branch lost it.
    _dims: tuple[Any, ...] = ()  # The shape as declared, markers included.
    _dtype: DataType | None = None
    _dynamic_axes: frozenset[int] = frozenset()
    _parent: tuple[Tensor, tuple[Index, ...]] | None = None  # What a view was cut from, and where.

    def __init__(
        self,
        shape: Sequence[Any] | None = None,
        dtype: DataType | EllipsisType | None = None,
        name: str = "",
        format: TileOpFormat = TileOpFormat.TILEOP_ND,
        data_ptr: int | None = None,
        device: Any = None,
        ori_shape: Sequence[int] | None = None,
    ) -> None:
        self.name, self.format, self.id = name, format, next(_ids)
        self._cache_policies: dict[CachePolicy, bool] = {}
        self._dtype = None if dtype is None or dtype is ... else data_type(dtype)
        if data_ptr:
            raise KernelError(
                "A Tensor cannot be made from a raw address.",
                "Wrap the array with pypto.from_torch, from_numpy or from_jax.",
            )
        if shape is None or shape is ...:
            return
        if not isinstance(shape, list | tuple):
            raise KernelTypeError(f"`shape` must be a list, not {shape!r}.", "Write it as [m, n].")
        self._dims = tuple(Size.DYNAMIC if type(n) is int and n == -1 else n for n in shape)
        if any(n is ... or isinstance(n, Size) for n in self._dims):
            return
        lengths = lengths_of(shape, "shape")
        self._dynamic_axes = dynamic_axes(shape)
        self._content = storage = new_storage(lengths, self.dtype.dtype, name=name)
        if recorder() is None:
            storage.memory.buffer.data = Zeros(lengths, storage.dtype)
        else:
            emitter().declare(storage.memory.buffer)

    def __class_getitem__(cls, key: Any) -> Tensor:
        parts = list(key) if isinstance(key, tuple) else [key]
        if parts and not isinstance(parts[0], list | tuple) and parts != [...]:
            # Tensor[(m, n)] arrives as the bare sizes, and Tensor[..., dtype] as two parts.
            count = sum(not isinstance(p, DataType | TileOpFormat | str | dict) for p in parts)
            parts = [parts[:count], *parts[count:]]
        extras = parts.pop() if parts and isinstance(parts[-1], dict) else {}
        if parts and isinstance(parts[-1], TileOpFormat):
            extras = extras | {"format": parts.pop()}
        return cls(*parts, **extras)

    @property
    def shape(self) -> ShapeList:
        """A new list each time. Dynamic axes are SymbolicScalars, the others ints."""
        if self._content is None and self._problem is None:
            return ShapeList(self._dims)
        return ShapeList(
            symbolic(size, 0) if axis in self._dynamic_axes else as_python_int(size)
            for axis, size in enumerate(content_of(self).frame)
        )

    @property
    def valid_shape(self) -> list[SymbolicScalar]:
        return ShapeList(map(symbolic, content_of(self).valid()))

    @property
    def dtype(self) -> DataType:
        if self._content is None:
            return self._dtype or DataType.DT_FP32
        return data_type(self._content.dtype)

    @property
    def dim(self) -> int:
        return len(self.shape)

    ndim = dim

    @property
    def size(self) -> int:
        return math.prod(content_of(self).shape)

    def set_cache_policy(self, policy: CachePolicy, value: bool) -> None:
        self._cache_policies[policy] = value

    def get_cache_policy(self, policy: CachePolicy) -> bool:
        return self._cache_policies.get(policy, False)

    def to_jax(self) -> jax.Array:
        """The data of an eager tensor. A later in-place update may donate this array."""
        content = content_of(self)
        if recorder() is not None:
            NotKnownWhileRecording().refuse()
        data = content.load(window_of(self)).data
        with width_for(data.dtype):
            return jnp.array(data) if isinstance(data, np.ndarray) else data

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if recorder() is not None and dtype is None:
            # chex, for one, converts a tensor just to read its shape, which is known already.
            return np.broadcast_to(np.array(NotKnownWhileRecording()), content_of(self).shape)
        # A view would pin the buffer, and turn the next in-place update into a copy.
        return np.array(self.to_jax(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        # NumPy's operators come here too, as in `np.float32(2) * tensor`.
        is_ours = self is not inputs[0] and (state.in_kernel or is_scalar(inputs[0]))
        if is_ours and ufunc in _REFLECTED and method == "__call__" and not options:
            return getattr(self, _REFLECTED[ufunc])(inputs[0])
        if recorder() is not None:
            raise KernelTypeError(
                "A Tensor has no data while its kernel is being recorded, so "
                f"`np.{ufunc.__name__}` cannot take it.",
                instead_of_method(ufunc.__name__),
            )
        if any(isinstance(out, Tensor) for out in options.get("out", ())):
            return NotImplemented
        arrays = (np.asarray(x) if isinstance(x, Tensor) else x for x in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __repr__(self) -> str:
        if self._problem is not None:
            return f"<{self._problem.cause}>"
        head = f"Tensor({list(self.shape)}, {self.dtype.name}"
        is_eager = isinstance(self._content, Storage) and self._content.memory.owner is None
        if not is_eager or recorder() is not None or _is_untouched(self._content):
            return f"{head})"
        return f"{head},\n{self.to_jax()})"

    def __bool__(self) -> NoReturn:
        content_of(self)
        raise KernelTypeError(
            "A Tensor has no truth value.",
            "Choose elements with pypto.where, or test `is None` for an absent argument.",
        )

    def __iter__(self) -> NoReturn:
        raise KernelTypeError("A Tensor is not iterable.", "Index it inside a pypto.loop.")

    if TYPE_CHECKING:  # Set by the modules that define indexing and the ops.

        def __getitem__(self, key: object) -> Any: ...
        def __setitem__(self, key: object, value: Tensor | Scalar) -> None: ...
        def __matmul__(self, other: Tensor) -> Tensor: ...
        def __neg__(self) -> Tensor: ...
        def __add__(self, other: Tensor | Scalar) -> Tensor: ...
        def __radd__(self, other: Tensor | Scalar) -> Tensor: ...
        def __sub__(self, other: Tensor | Scalar) -> Tensor: ...
        def __rsub__(self, other: Tensor | Scalar) -> Tensor: ...
        def __mul__(self, other: Tensor | Scalar) -> Tensor: ...
        def __rmul__(self, other: Tensor | Scalar) -> Tensor: ...
        def __truediv__(self, other: Tensor | Scalar) -> Tensor: ...
        def __rtruediv__(self, other: Tensor | Scalar) -> Tensor: ...
        def __floordiv__(self, other: Tensor | Scalar) -> Tensor: ...
        def __rfloordiv__(self, other: Tensor | Scalar) -> Tensor: ...
        def __mod__(self, other: Tensor | Scalar) -> Tensor: ...
        def __rmod__(self, other: Tensor | Scalar) -> Tensor: ...
        def __pow__(self, other: Tensor | Scalar) -> Tensor: ...
        def __rpow__(self, other: Tensor | Scalar) -> Tensor: ...
        def __lt__(self, other: Tensor | Scalar) -> Tensor: ...
        def __le__(self, other: Tensor | Scalar) -> Tensor: ...
        def __gt__(self, other: Tensor | Scalar) -> Tensor: ...
        def __ge__(self, other: Tensor | Scalar) -> Tensor: ...
        def assemble(self, input: Tensor, offsets: Sequence[SymInt]) -> None: ...
        def astype(self, dtype: Any) -> Tensor: ...
        def axpy_(self, x: Tensor, alpha: float = 1.0) -> Tensor: ...
        def move(self, src: Tensor) -> None: ...
        def tril_(self, diagonal: SymInt = 0) -> Tensor: ...
        def triu_(self, diagonal: SymInt = 0) -> Tensor: ...
        def where(self, condition: Tensor, y: Tensor | Scalar) -> Tensor: ...

    else:

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            raise MissingName(f"A Tensor has no attribute `{name}`.", instead_of_method(name))


def _is_untouched(storage: Any) -> bool:
    data = storage.memory.buffer.data
    return isinstance(data, Zeros) and data.array is None


def tensor_of(content: Content, format: TileOpFormat = TileOpFormat.TILEOP_ND) -> Tensor:
    tensor = Tensor(format=format)
    tensor._content = content
    return tensor


def content_of(tensor: Tensor) -> Content:
    if tensor._content is not None:
        return tensor._content
    if tensor._problem is not None:
        raise KernelError(tensor._problem.cause, tensor._problem.fix)
    raise KernelValueError(
        f"A Tensor of shape {list(tensor._dims)} is only an annotation, and holds no data.",
        "Give every axis a size, or fill it first with `tensor[:] = ...`.",
    )


def window_of(
    tensor: Tensor,
    offsets: Sequence[Index] | None = None,
    shape: Sequence[int] | None = None,
    valid: Sequence[Index] | None = None,
) -> Window:
    """A box of the tensor; by default, all of it."""
    content = content_of(tensor)
    frame, buffer = content.shape if shape is None else content.frame, content.memories[0].buffer
    offsets = (0,) * len(frame) if offsets is None else offsets
    return Window.box(buffer, offsets, frame if shape is None else shape, valid, frame)


def sizes_of(shape: Sequence[SymInt], what: str) -> tuple[int, ...]:
    """A list of constant, non-negative sizes that the user gave as `what`."""
    if not isinstance(shape, list | tuple):
        raise KernelTypeError(f"`{what}` must be a list, not {shape!r}.", "Write it as [m, n].")
    found = tuple(static_int(size, what) for size in shape)
    if any(size < 0 for size in found):
        raise KernelValueError(f"`{what}` {list(found)} has a negative size.", "Use sizes >= 1.")
    return found


def lengths_of(shape: Sequence[SymInt], what: str) -> tuple[int, ...]:
    """`sizes_of`, where sizes may stay free."""
    indices = [index_of(size, what) for size in shape]
    is_free = any(map(sizes().decide, indices))
    return tuple(map(sizes().length, indices)) if is_free else sizes_of(shape, what)


def dynamic_axes(shape: Sequence[SymInt]) -> frozenset[int]:
    return frozenset(k for k, size in enumerate(shape) if isinstance(size, SymbolicScalar))
