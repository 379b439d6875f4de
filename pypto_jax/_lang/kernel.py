"""`pypto.jit`: a Python function as a kernel."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._call.kernel import Argument, Call, Kernel, Recording, Slot
from .._call.sources import Fresh, Immutable, Mutable, Source, source_of
from ..tracing.eager import Eager
from ..tracing.errors import KernelError, KernelTypeError, user_frame, warn
from ..tracing.evaluate import width_for
from ..tracing.numerics import is_float
from ..tracing.recorder import Recorder
from . import access, hooks, interop, options, rules
from .arguments import Flattener
from .branches import unfinished
from .contents import Memory, Storage
from .enums import Size, TileOpFormat, data_type
from .state import Body, emitter, kernel_body, state, vec_tile
from .symbolic import FloatScalar, SymbolicScalar, scalar_operand, symbolic
from .tensor import Tensor, content_of, tensor_of
from .trace_counts import trace_counter


class Binding:
    """One call's arguments, as arrays and the constants around them."""

    def __init__(self, kernel: PyptoKernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            self.bound = kernel.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise KernelTypeError(
                f"{kernel.name}(): {error}.",
                f"It takes ({', '.join(kernel.__signature__.parameters)}).",
            ) from None
        self.bound.apply_defaults()
        flattener = Flattener()
        self.parts = {n: flattener.flatten(v, n) for n, v in self.bound.arguments.items()}
        self.names = [name for name, _ in flattener.arrays]
        self.values = [value for _, value in flattener.arrays]
        self.annotations = [kernel.annotations.get(name) for name in self.names]
        self.is_scalar = [
            not isinstance(value, Tensor) and not value.shape and annotation is None
            for value, annotation in zip(self.values, self.annotations, strict=True)
        ]

    def source(self, k: int) -> Source:
        name, value = self.names[k], self.values[k]
        if isinstance(value, Tensor):
            return interop.source_of_tensor(name, value)
        if self.is_scalar[k] and isinstance(value, np.ndarray) and value.dtype == np.float64:
            value = value.astype(np.float32)
        return source_of(name, value)

    def traits(self, k: int) -> Any:
        """What a Tensor argument brings, beyond its buffer."""
        value = self.values[k]
        if not isinstance(value, Tensor):
            return None
        content = content_of(value)
        return content.shape, content.valid(), value.format, value._dynamic_axes

    def annotate(self, k: int, tensor: Tensor) -> Tensor:
        given, annotation = self.values[k], self.annotations[k]
        tensor.name = self.names[k]
        if isinstance(given, Tensor):
            tensor.format, tensor._dynamic_axes = given.format, given._dynamic_axes
        if annotation is not None:
            rules.expect_as_annotated(tensor, annotation)
            sizes = enumerate(annotation._dims)
            tensor._dynamic_axes |= {axis for axis, size in sizes if size is Size.DYNAMIC}
            if annotation.format != TileOpFormat.TILEOP_ND:
                tensor.format = annotation.format
        return tensor

    def call(self, function: Callable[..., Any], items: Sequence[Any]) -> Any:
        """Call the function with `items` in place of the arrays."""
        remaining = iter(items)
        arguments = {
            name: self.bound.arguments[name] if rebuild is None else rebuild(remaining)
            for name, (_, rebuild) in self.parts.items()
        }
        bound = inspect.BoundArguments(self.bound.signature, arguments)
        return hooks.callee(function)(*bound.args, **bound.kwargs)


def _run_time_scalar(tensor: Tensor) -> SymbolicScalar | FloatScalar:
    value = access.read(tensor).value
    if not is_float(value.dtype):
        return symbolic(emitter().as_index(value))
    operand: Any = scalar_operand(FloatScalar(value), np.dtype(np.float32))
    return FloatScalar(operand)


def _was_written(tensor: Tensor) -> bool:
    return any(memory.was_written for memory in content_of(tensor).memories)


class PyptoKernel(Kernel):
    def __init__(self, function: Callable[..., Any], donate: bool, groups: dict[str, Any]) -> None:
        if not callable(function):
            raise KernelTypeError(
                f"pypto.jit decorates a function, not {function!r}.", "Give options by keyword."
            )
        super().__init__(getattr(function, "__name__", type(function).__name__), donate)
        functools.update_wrapper(self, function, updated=())
        self._function, self._groups = function, groups
        self._count_trace = trace_counter(function)
        self.__signature__ = inspect.signature(function)
        self.annotations = _tensor_annotations(self.__signature__, function)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _BoundKernel(self, instance)

    def __repr__(self) -> str:
        return f"<pypto kernel {self.name}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if state.in_kernel:
            return hooks.callee(self._function)(*args, **kwargs)
        return self._call(args, kwargs, self._context() if self._groups else state.ambient)

    def _launch(self, *args: Any) -> Any:
        """Call the compiled kernel, even from the eager body of another."""
        return self._call(args, {}, self._context())

    def _context(self) -> Any:
        # The options dict may have changed since decoration.
        host = self._groups.get("host_options")
        return (state.ambient, host.get("compile_stage")) if host else state.ambient

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        binding = Binding(self, args, kwargs)
        positions = range(len(binding.values))
        arguments = [Argument(binding.names[k], binding.source(k)) for k in positions]
        constants = tuple(key for key, _ in binding.parts.values())
        key = (constants, tuple(map(binding.traits, positions)), self._context())
        return Call(arguments, key, functools.partial(self._record_body, binding))

    def _record_body(self, binding: Binding, slots: Sequence[Slot]) -> Recording:
        self._count_trace()
        active = Recorder(vec_tile)
        with kernel_body(active) as body, options.options(**self._groups):
            tensors = []
            for k, slot in enumerate(slots):
                shape, valid, *_ = binding.traits(k) or (slot.shape, slot.shape)
                data_type(slot.buffer.dtype, binding.names[k])
                memory = Memory(slot.buffer, active, is_parameter=True)
                tensors.append(binding.annotate(k, tensor_of(Storage(memory, shape, valid))))
            result = self._run_body(binding, tensors, body)
            own = dict(zip(tensors, slots, strict=True))
            returned = jax.tree.map(lambda leaf: _as_slot(leaf, own), result)
            runs = not state.ambient.stops_early
        if not runs:
            warn(f"`compile_stage` stops {self.name} before it runs, so it writes nothing.")
        return Recording(active, returned, runs)

    def _run_body(self, binding: Binding, tensors: list[Tensor], body: Body) -> Any:
        """What the body returns, or else the parameters that it wrote."""
        pairs = zip(tensors, binding.is_scalar, strict=True)
        items = [_run_time_scalar(tensor) if is_scalar else tensor for tensor, is_scalar in pairs]
        result = binding.call(self._function, items)
        if body.scopes:
            raise unfinished(body.scopes[-1].where, "loop or run-time branch")
        if body.failure is not None:
            raise body.failure
        written = [tensor for tensor in tensors if _was_written(tensor)]
        for tensor, name, where in dict.fromkeys(body.rebound):
            if tensor not in tensors or tensor in written or result is not None:
                continue
            if not written or content_of(tensor).memories[0].read_in is None:
                warn(
                    f"`{name} = ...` only rebinds the name, so the caller's `{tensor.name}` does "
                    f"not change. To write it, use `{name}[:] = ...`.",
                    where,
                )
        if result is not None or not written:
            return result
        return written[0] if len(written) == 1 else tuple(written)

    def eager(self, *args: Any, **kwargs: Any) -> Any:
        """Run the body op by op on real data, for `print` and `pdb`. Nothing is donated."""
        binding = Binding(self, args, kwargs)
        sources = [binding.source(k) for k in range(len(binding.values))]
        with kernel_body(Eager(vec_tile)) as body, options.options(**self._groups):
            tensors = _working_copies(binding, sources)
            result = self._run_body(binding, tensors, body)
        pairs = [(t, s) for t, s in zip(tensors, sources, strict=True) if _was_written(t)]
        for _, source in pairs:
            source.require_writable()
        given = {tensor: source.original for tensor, source in zip(tensors, sources, strict=True)}
        for tensor, source in pairs:
            with width_for(source.dtype):
                given[tensor] = source.deliver(tensor.to_jax())

        def returned(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return given[leaf] if leaf in given else _valid_part(leaf).to_jax()
            return _scalar_tensor(leaf).to_jax() if _is_run_time(leaf) else leaf

        return jax.tree.map(returned, result)


def _working_copies(binding: Binding, sources: Sequence[Source]) -> list[Tensor]:
    """Eager tensors on copies of the arguments, so that an error leaves them untouched."""
    buffers: dict[Any, Any] = {}
    tensors = []
    for k, source in enumerate(sources):
        if source.identity not in buffers:
            with width_for(source.dtype):
                data = source.array[...] if isinstance(source, Mutable) else source.array
                data = jnp.zeros_like(data) if isinstance(source, Fresh) else jnp.array(data)
            copy = interop.wrap_source(Immutable(source.name, data, data))
            buffers[source.identity] = content_of(copy).memories[0].buffer
        shape, valid, *_ = binding.traits(k) or (source.shape, source.shape)
        memory = Memory(buffers[source.identity], None, is_parameter=True)
        tensors.append(binding.annotate(k, tensor_of(Storage(memory, shape, valid))))
    return tensors


def _is_run_time(leaf: Any) -> bool:
    return isinstance(leaf, SymbolicScalar | FloatScalar)


def _scalar_tensor(scalar: SymbolicScalar | FloatScalar) -> Tensor:
    operand = scalar._value if isinstance(scalar, FloatScalar) else scalar._index
    return access.wrap(emitter().compute("scalar", jnp.asarray, operand))


def _valid_part(tensor: Tensor) -> Tensor:
    """Padding is never handed out: it is cut off, or zeroed if its extent is not constant."""
    tile = access.read(tensor)
    shape = [
        n if isinstance(n, int) else size for n, size in zip(tile.valid, tile.shape, strict=True)
    ]
    zeroed = access.wrap(emitter().mask(tile.value, tile.valid, 0))
    return access.view(zeroed, shape, [0] * len(shape))


def _as_slot(leaf: Any, parameters: Mapping[Tensor, Slot]) -> Any:
    if isinstance(leaf, Tensor) and leaf in parameters:
        return parameters[leaf]
    if not isinstance(leaf, Tensor) and not _is_run_time(leaf):
        if any(isinstance(value, Tensor) for _, value in _arrays_in(leaf)):
            raise KernelError(
                f"The kernel returns Tensors inside a {type(leaf).__name__}.",
                "Return them in a tuple, a list or a dict.",
            )
        return leaf
    content = content_of(_valid_part(leaf) if isinstance(leaf, Tensor) else _scalar_tensor(leaf))
    return Slot(content.memories[0].buffer, content.shape)


def _arrays_in(value: Any) -> list[tuple[str, Any]]:
    flattener = Flattener()
    flattener.flatten(value, "result")
    return flattener.arrays


def _tensor_annotations(signature: inspect.Signature, function: Any) -> dict[str, Tensor]:
    found = {}
    for name, parameter in signature.parameters.items():
        annotation = parameter.annotation
        if isinstance(annotation, str):
            # Postponed annotations may name a factory's variables, which exist only now.
            namespace = getattr(inspect.unwrap(function), "__globals__", {})
            with contextlib.suppress(NameError, SyntaxError):
                annotation = eval(annotation, namespace, dict(user_frame().f_locals))
        if annotation is Tensor or isinstance(annotation, Tensor):
            found[name] = annotation if isinstance(annotation, Tensor) else Tensor()
    return found


class _BoundKernel:
    """A kernel that is a method, reached through an instance."""

    def __init__(self, kernel: PyptoKernel, instance: Any) -> None:
        self._kernel, self._instance = kernel, instance

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._kernel(self._instance, *args, **kwargs)

    def with_settings(self, **settings: Any) -> _BoundKernel:
        return _BoundKernel(self._kernel.with_settings(**settings), self._instance)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._kernel, name)
        is_method = isinstance(attribute, types.MethodType)
        return functools.partial(attribute, self._instance) if is_method else attribute


def jit(
    function: Callable[..., Any] | None = None,
    *,
    donate: bool = True,
    new_ir: bool | None = None,
    **option_groups: Mapping[str, Any] | None,
) -> Any:
    """Make a function a kernel, as `@jit` or `@jit(runtime_options={...}, ...)`.

    A call returns the arguments that the kernel wrote. Written JAX arrays are donated,
    unless `donate=False`; every other kind of array is changed in place.
    """
    options.require_option_groups(option_groups)
    if function is None:
        return functools.partial(PyptoKernel, donate=donate, groups=option_groups)
    return PyptoKernel(function, donate, option_groups)


def subroutine(function: Callable[..., Any] | None = None) -> Any:
    """Mark a function that kernels call. Any Python function is inlined, marked or not."""
    return subroutine if function is None else function


@contextlib.contextmanager
def function(name: str, *tensors: Any, **keywords: Any) -> Iterator[None]:
    """A named graph. Outside a kernel, its body runs in eager mode."""
    yield
