"""`pypto.jit`: a Python function as a kernel."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, overload

import jax
import jax.numpy as jnp
import numpy as np

from .._ascend.timing.groups import Tiling
from .._call.discarded import is_result_discarded
from .._call.guards import Guards, while_a_body_runs
from .._call.import_paths import found_at, import_path_of
from .._call.kernel import Dispatcher
from .._call.signatures import Argument, Call, Recording, Remarks, Signature, Slot
from .._call.sources import (
    Fresh,
    Immutable,
    Mutable,
    Source,
    lost_write,
    require_writable,
    result_converter,
    thawed,
)
from .._kernel import Kernel
from .._tuning.candidates import Tuning
from ..tracing.checks.findings import Finding
from ..tracing.ir.effects import writes
from ..tracing.ir.errors import KernelTypeError, Location, api_boundary, warn
from ..tracing.ir.program import Buffer
from ..tracing.jaxprs.dtypes import is_float, width_for
from ..tracing.record.eager import Eager
from ..tracing.record.forks import require_working_jax
from ..tracing.record.recorder import Recorder
from ..tracing.record.sizes import SizeNeeded, Sizes
from . import access, hooks, interop, options, portability, verification
from .arguments import is_constant
from .binding import Binding, tensor_annotations
from .branches import unfinished
from .captures import Captures
from .contents import Backing, Storage
from .enums import data_type
from .reachable import Reachable
from .results import as_slot, is_run_time, scalar_tensor, valid_part
from .signatures import Function, public
from .state import BodyState, emitter, kernel_body, state, vec_tile
from .symbolic import FloatScalar, SymbolicScalar, scalar_operand, symbolic
from .tensor import Tensor, content_of, tensor_of
from .trace_counts import trace_counter


def _run_time_scalar(tensor: Tensor) -> SymbolicScalar | FloatScalar:
    value = access.read(tensor).value
    if not is_float(value.dtype):
        return symbolic(emitter().as_index(value))
    operand: Any = scalar_operand(FloatScalar(value), np.dtype(np.float32))
    return FloatScalar(operand)


def _was_written(tensor: Tensor) -> bool:
    return any(memory.was_written for memory in content_of(tensor).memories)


def _buffer(tensor: Tensor) -> Buffer:
    return content_of(tensor).memories[0].buffer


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
        defaults = [p.default for p in self.__signature__.parameters.values()]
        self._takes_shortcuts = all(map(is_constant, defaults))
        self.annotations, self._annotated = tensor_annotations(self.__signature__, function)
        portability.mark_decorated(function)
        _join_autoreload()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _BoundKernel(self, instance)

    def _can_be_remade(self) -> bool:
        return import_path_of(self._function) is not None

    def _remade(self) -> tuple[Any, ...]:
        """A decorated function is no longer found under its name, but its kernel is."""
        function, state = self._function, {"_settings": self._settings}
        named = found_at(f"{self.__module__}:{getattr(self, '__qualname__', '')}")
        if isinstance(named, PyptoKernel) and named is not self and named._function is function:
            return copy.copy, (named,), state | {"_groups": self._groups}
        return type(self), (function, self._settings.donate, self._groups), state

    def __repr__(self) -> str:
        return f"<pypto kernel {self.name}>"

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Hashable = None) -> Any:
        if state.in_kernel:
            return hooks.callee(self._function)(*args, **self._with_presets(args, kwargs))
        if state.goldens is not None:
            return self._call_verified(args, kwargs)
        return super()._call(args, kwargs, key)

    def _call_verified(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        goldens, state.goldens = state.goldens or (), None
        with options.applied(self._groups):
            chosen = options.get_verify_options()
        if not chosen["enable_pass_verify"]:
            return super()._call(args, kwargs)
        signature, sources = Dispatcher._prepare(self, self._bind(args, kwargs), to_read=True)
        verification.require_verifiable(self.name, goldens, sources)
        result = super()._call(args, kwargs)
        verification.verify(signature, sources, result, goldens, chosen["pass_verify_error_tol"])
        return result

    def _launch(self, *args: Any) -> Any:
        """Call the compiled kernel, even from the eager body of another."""
        return super()._call(args, {})

    def _context(self) -> Hashable:
        return state.ambient, state.in_kernel, state.goldens is None

    def _parameters(self) -> tuple[list[str], list[str] | None]:
        kinds = {name: each.kind for name, each in self.__signature__.parameters.items()}
        positional = [
            name for name, kind in kinds.items() if kind < inspect.Parameter.VAR_POSITIONAL
        ]
        named = [name for name, kind in kinds.items() if kind is inspect.Parameter.KEYWORD_ONLY]
        return positional, None if inspect.Parameter.VAR_KEYWORD in kinds.values() else named

    def _preset(self, values: Mapping[str, Any]) -> Self:
        other = super()._preset(values)
        other._takes_shortcuts &= all(map(is_constant, values.values()))
        return other

    def _retiled(self, tiling: Tiling) -> Self:
        other = self.with_settings()
        tiles = {**self._groups.get("tile_options", {}), **tiling}
        other._groups = self._groups | {"tile_options": tiles}
        return other

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        binding = Binding(self, args, self._with_presets(args, kwargs))
        positions = range(len(binding.values))
        arguments = [
            Argument(
                binding.names[k], binding.source(k), False, binding.free_axes(k), binding.dtype(k)
            )
            for k in positions
        ]
        constants = tuple(key for key, _ in binding.parts.values())
        key = (constants, tuple(map(binding.traits, positions)), self._context())
        return Call(
            arguments, key, functools.partial(self._record_body, binding), (), self._count_trace
        )

    def _record_body(self, binding: Binding, slots: Sequence[Slot], sizes: Sizes) -> Recording:
        active, reachable = Recorder(vec_tile, sizes), functools.partial(self._reachable, binding)
        before = reachable()
        captures, unchanged = Captures(before, self._settings.embeds_captures), before.guards()
        with while_a_body_runs(), kernel_body(active) as body, options.applied(self._groups):
            body.capture = captures
            body.options = dict.fromkeys(body.options, portability.definition_of(self._function))
            tensors = []
            for k, slot in enumerate(slots):
                shape, valid = binding.extents(k, slot.shape)
                data_type(slot.buffer.dtype, binding.names[k])
                memory = Backing(slot.buffer, active, is_parameter=True)
                tensors.append(binding.annotate(k, tensor_of(Storage(memory, shape, valid))))
            result = self._run_body(binding, tensors, body)
            self._note_parameters(binding, [each.name for each in captures.operands.values()])
            own = dict(zip(tensors, slots, strict=True))
            returned = jax.tree.map(lambda leaf: as_slot(leaf, own), result)
            runs = not state.ambient.stops_early
        if body.borrowed and body.borrowed.intersection(writes(active.finish("", (), ()).body)):
            raise SizeNeeded
        if not runs:
            warn(f"`compile_stage` stops {self.name} before it runs, so it writes nothing.")
        guards = reachable(body.ran.values()).guards(captures.memory)
        guards.excuse_changes_since(unchanged)
        renamed = [k for k, x in enumerate(tensors) if content_of(x).memories[0].is_shared]
        remarks = Remarks(body.unportable, body.options, renamed)
        return Recording(active, returned, runs, guards, captures.operands, remarks)

    def _note_parameters(self, binding: Binding, captured: Iterable[str]) -> None:
        note = functools.partial(portability.note_parameter, self._function)
        scalars = [
            name for name, flag in zip(binding.names, binding.is_scalar, strict=True) if flag
        ]
        for name in sorted(self._annotated):
            fix = "Write `pypto.Tensor([...], dtype)`."
            note(name, f"On Ascend, `{name}` cannot be annotated with `Annotated`.", fix)
        for name in scalars:
            fix = "Pass a Python number, or a tensor of shape [1]."
            note(name, f"On Ascend, `{name}` cannot be an array with no axes.", fix)
        for name in captured:
            note(name, f"On Ascend, a kernel cannot capture the array `{name}`.", "Pass it in.")

    def _options(self, signature: Signature) -> Mapping[tuple[str, str], Location]:
        return {**state.options.get(options.PLACES, {}), **signature.remarks.options}

    def _unportable(self, signature: Signature, chip: str) -> Iterator[Finding]:
        yield from signature.remarks.unportable
        yield from state.options.get(options.BLOCKS, ())
        yield from portability.unknown_options(self._options(signature), options.KNOWN)
        slots = (s for k, s in enumerate(signature.slots) if k not in signature.remarks.renamed)
        yield from portability.cycles(signature.program, [slot.buffer for slot in slots])

    def _guards_for(self, arguments: list[Any]) -> Guards:
        return Reachable([("self", value) for value in (self._function, *arguments)]).guards()

    def _reachable(self, binding: Binding, ran: Iterable[Any] = ()) -> Reachable:
        # The options may be changed after decoration.
        roots = [("self", self._function), *binding.opaque, ("", (*self._groups.values(),))]
        return Reachable(roots, binding.classes, ran)

    def _run_body(self, binding: Binding, tensors: list[Tensor], body: BodyState) -> Any:
        """What the body returns, or else the parameters that it wrote."""
        pairs = zip(tensors, binding.is_scalar, strict=True)
        items = [_run_time_scalar(tensor) if is_scalar else tensor for tensor, is_scalar in pairs]
        result = binding.call(self._function, items)
        if body.scopes:
            raise unfinished(body.scopes[-1].where, "loop or run-time branch")
        if body.failure is not None:
            raise body.failure
        hooks.refuse_suspects()
        if result is not None:
            portability.note_return(self._function)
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

    @api_boundary
    def eager(self, *args: Any, **kwargs: Any) -> Any:
        """Run the body op by op on real data, for `print` and `pdb`. Nothing is donated."""
        require_working_jax()
        binding = Binding(self, args, self._with_presets(args, kwargs))
        sources = [binding.source(k) for k in range(len(binding.values))]
        with (
            while_a_body_runs(),
            kernel_body(Eager(vec_tile)) as body,
            options.applied(self._groups),
        ):
            tensors = _working_copies(binding, sources)
            result = self._run_body(binding, tensors, body)
        pairs = [(t, s) for t, s in zip(tensors, sources, strict=True) if _was_written(t)]
        handed_back = [_buffer(x) for x in jax.tree.leaves(result) if isinstance(x, Tensor)]
        if pairs and not is_result_discarded():
            pairs = [(t, thawed(s) if _buffer(t) in handed_back else s) for t, s in pairs]
        require_writable([source for _, source in pairs], sources)
        for tensor, source in pairs:
            if type(source) is Immutable and _buffer(tensor) not in handed_back:
                raise lost_write(source.name)
        given = {tensor: source.original for tensor, source in zip(tensors, sources, strict=True)}
        for tensor, source in pairs:
            with width_for(source.dtype):
                given[tensor] = source.deliver(tensor.to_jax())

        convert = result_converter(sources)

        def returned(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                is_given = leaf in given and not isinstance(sources[tensors.index(leaf)], Fresh)
                return given[leaf] if is_given else convert(valid_part(leaf).to_jax())
            return convert(scalar_tensor(leaf).to_jax()) if is_run_time(leaf) else leaf

        return jax.tree.map(returned, result)


def _are_kernels(old: object, new: object) -> bool:
    return isinstance(old, PyptoKernel) and isinstance(new, PyptoKernel)


def _reload(old: PyptoKernel, new: PyptoKernel) -> None:
    old.__setstate__(new.__getstate__())


def _join_autoreload() -> None:
    """IPython's `%autoreload` updates what was imported by name only for types that it knows."""
    rules = getattr(sys.modules.get("IPython.extensions.autoreload"), "UPDATE_RULES", None)
    if rules is not None and (_are_kernels, _reload) not in rules:
        rules.append((_are_kernels, _reload))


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
            buffers[source.identity] = _buffer(copy)
        shape, valid = binding.extents(k, source.shape)
        memory = Backing(buffers[source.identity], None, is_parameter=True)
        tensors.append(binding.annotate(k, tensor_of(Storage(memory, shape, valid))))
    return tensors


class _BoundKernel:
    """A kernel that is a method, reached through an instance."""

    def __init__(self, kernel: PyptoKernel, instance: Any) -> None:
        self._kernel, self._instance = kernel, instance

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._kernel(self._instance, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _BoundKernel, (self._kernel, self._instance)

    def as_torch(self) -> Callable[..., Any]:
        from .._call.in_torch.entries import TorchKernel

        return TorchKernel(self._kernel, self._instance)

    def with_settings(self, **settings: Any) -> _BoundKernel:
        return _BoundKernel(self._kernel.with_settings(**settings), self._instance)

    def tune(self, *args: Any, **kwargs: Any) -> Tuning:
        tuning = self._kernel.tune(self._instance, *args, **kwargs)
        return tuning.with_kernels(lambda kernel: _BoundKernel(kernel, self._instance))

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._kernel, name)
        is_method = isinstance(attribute, types.MethodType)
        return functools.partial(attribute, self._instance) if is_method else attribute


@overload
def jit(
    function: Callable[..., Any],
    *,
    donate: bool = True,
    new_ir: bool | None = None,
    **option_groups: Mapping[str, Any] | None,
) -> PyptoKernel: ...


@overload
def jit(
    function: types.EllipsisType | None = None,
    *,
    donate: bool = True,
    new_ir: bool | None = None,
    **option_groups: Mapping[str, Any] | None,
) -> Callable[[Callable[..., Any]], PyptoKernel]: ...


@public
def jit(
    function: Callable[..., Any] | types.EllipsisType | None = None,
    *,
    donate: bool = True,
    new_ir: bool | None = None,
    **option_groups: Mapping[str, Any] | None,
) -> Any:
    """Make a function a kernel, as `@jit` or `@jit(runtime_options={...}, ...)`.

    A call returns the arguments that the kernel wrote. Written JAX arrays are donated,
    unless `donate=False`; every other kind of array is changed in place.
    """
    # Guides write `...` for options that do not matter.
    option_groups = {name: keys for name, keys in option_groups.items() if keys is not ...}
    options.require_option_groups(option_groups)
    if function is None or function is ...:
        return functools.partial(PyptoKernel, donate=donate, groups=option_groups)
    return PyptoKernel(function, donate, option_groups)


@overload
def subroutine(function: Function) -> Function: ...


@overload
def subroutine(function: None = None) -> Callable[[Function], Function]: ...


@public
def subroutine(function: Callable[..., Any] | None = None) -> Any:
    """Mark a function that kernels call. Any Python function is inlined, marked or not."""
    if function is not None:
        portability.mark_decorated(function)
    return subroutine if function is None else function


@public
@contextlib.contextmanager
def function(name: str, *tensors: Any, **keywords: Any) -> Iterator[None]:
    """A named graph. Outside a kernel, its body runs in eager mode."""
    yield
