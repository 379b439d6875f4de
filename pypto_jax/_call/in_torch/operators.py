"""The operators that every kernel shares, and their rules.

`call` is pure. Its `steps` start with what the kernel gives, and go on with the transformations
that were applied to it, so each rule is the same operator with one more step. `call_` is a plain
call, which writes in place and has no derivative.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import torch
from torch import Tensor

from ...tracing.ir.errors import KernelError
from .. import checking, running
from ..functions import ArrayFunction
from ..signatures import Slot
from ..sources import is_torch, source_of
from ..torch_compat import below_autograd, has_dual_level, storage_of
from ..torch_memory import empty_tensor, to_torch
from . import pins
from .abstract import AbstractCall, TensorType, abstract_call, names_of
from .texts import named, put_together, tensor_count

_REQUEST = "str kernel, str arguments, SymInt[] numbers, str steps"
_library = torch.library.Library("pypto_jax", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag,)
_library.define(f"call(Tensor[] tensors, {_REQUEST}) -> Tensor[]", tags=_TAGS)
_library.define(f"call_(Tensor(a!)[] written, Tensor[] read, {_REQUEST}) -> ()", tags=_TAGS)
_library.define(
    "pin(Tensor[] tensors, str kernel, str arguments, SymInt[] numbers) -> Tensor", tags=_TAGS
)
pin = torch.ops.pypto_jax.pin.default
call, call_ = torch.ops.pypto_jax.call.default, torch.ops.pypto_jax.call_.default

_parsed = functools.lru_cache(1024)(json.loads)


def as_text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _types(tensors: Sequence[Tensor]) -> list[TensorType]:
    return [TensorType(tuple(tensor.shape), tensor.dtype) for tensor in tensors]


def _floats(types: Sequence[TensorType | Tensor]) -> tuple[int, ...]:
    return tuple(k for k, kind in enumerate(types) if kind.dtype.is_floating_point)


def _inner(step: list[Any], types: list[TensorType]) -> list[TensorType]:
    """The inputs of the function that a step was applied to."""
    if step[0] != "vmap":
        return types[: len(types) - len(step[-1])]
    return [TensorType(x.shape[flag:], x.dtype) for x, flag in zip(types, step[1], strict=True)]


def _batch_size(step: list[Any], types: list[TensorType]) -> int:
    return types[step[1].index(1)].shape[0]


def _resolved(gives: list[Any], numbers: Sequence[Any]) -> list[Any]:
    """With each length that names one of the numbers replaced by that."""
    return [
        x if isinstance(x, int) else [x[0], *(put_together(n, (), numbers) for n in x[1:])]
        for x in gives
    ]


def result_types(
    steps: list[Any], types: list[TensorType], numbers: Sequence[Any]
) -> list[TensorType]:
    *earlier, step = steps
    if not earlier:
        return [
            types[x] if isinstance(x, int) else TensorType(tuple(x[1:]), getattr(torch, x[0]))
            for x in _resolved(step, numbers)
        ]
    if step[0] == "grad":
        return [types[k] for k in step[1]]
    inner = result_types(earlier, _inner(step, types), numbers)
    if step[0] == "jvp":
        return [inner[k] for k in _floats(inner)]
    return [TensorType((_batch_size(step, types), *x.shape), x.dtype) for x in inner]


def _abstract(
    kernel: str, arguments: str, numbers: list[int], gives: list[Any], types: list[TensorType]
) -> AbstractCall:
    abstract, gives = abstract_call(kernel, arguments, types, numbers), _resolved(gives, numbers)
    if abstract.gives != gives:
        raise KernelError(
            f"{abstract.kernel.name} now gives other results than when torch traced it: "
            f"{abstract.gives} for {gives}.",
            "Compile or export again. If it depends on a size, use torch._dynamo.mark_static.",
        )
    return abstract


def _derived(
    root: ArrayFunction, numbers: list[int], steps: list[Any], types: list[TensorType]
) -> ArrayFunction:
    *earlier, step = steps
    if not earlier:
        return root
    inner = _inner(step, types)
    function = _derived(root, numbers, earlier, inner)
    if step[0] == "vmap":
        return function.vmap(_batch_size(step, types), tuple(map(bool, step[1])))
    if step[0] == "grad":
        return function.vjp(tuple(step[1]), tuple(step[2]))
    return function.jvp(tuple(step[1]), _floats(result_types(earlier, inner, numbers)))


def _run_kernel(
    abstract: AbstractCall, tensors: Sequence[Tensor], numbers: list[int]
) -> list[Tensor]:
    """A plain call. It gives the outputs that the kernel made."""
    args, kwargs = put_together(abstract.form, tensors, numbers)
    leaves = zip(
        abstract.signature.leaves, jax.tree.leaves(abstract.kernel(*args, **kwargs)), strict=True
    )
    made = {slot.buffer: x for slot, x in leaves if isinstance(slot, Slot)}
    arrays = [(made[b], b.shape) for b in abstract.outputs if b not in abstract.parameters]
    return [(x if is_torch(x) else to_torch(x)).reshape(shape) for x, shape in arrays]


def _copy(tensor: Tensor) -> Tensor:
    copy = tensor.clone(memory_format=torch.contiguous_format)
    if checking.checks_every_call:  # The check compares the tensors' devices.
        vars(storage_of(copy)).update(vars(storage_of(tensor)))
    return copy


def _run_derived(function: ArrayFunction, tensors: list[Tensor]) -> list[Tensor]:
    # Autograd hands over gradients in many layouts, and each would be compiled for.
    own = [_copy(x) if k in function.updates else x.contiguous() for k, x in enumerate(tensors)]
    warm: Any = function.wrappers.get(_run_derived)
    if warm and all(x.is_cpu for x in own) and (outputs := warm(own, empty_tensor)) is not None:
        return outputs
    sources = [source_of(b.name, x) for b, x in zip(function.inputs, own, strict=True)]
    if not function.faults and (on_host := running.host_call(function, sources)):
        function.wrappers[_run_derived] = on_host
    written = {id(sources[k].array): own[k] for k in function.updates}

    def as_tensor(output: Any) -> Tensor:
        if id(output) in written:
            return written[id(output)]
        return output if is_torch(output) else to_torch(output)

    return running.run(function, sources, lambda xs: [*map(as_tensor, xs)], running.Use.WRITE)


@torch.compiler.disable
def _call(
    tensors: list[Tensor], kernel: str, arguments: str, numbers: list[int], steps: str
) -> list[Tensor]:
    chain, count = _parsed(steps), tensor_count(arguments)
    types = functools.reduce(lambda outer, step: _inner(step, outer), chain[:0:-1], _types(tensors))
    has_token = len(types) > count and not isinstance(named(kernel), AbstractCall)
    if has_token and len(chain) > 1:
        abstract, captured = pins.pinned_by(tensors[count])
    else:
        abstract, captured = _abstract(kernel, arguments, numbers, chain[0], types[:count]), None
    if len(chain) > 1 or not abstract.signature.guards.hold():
        if has_token or len(types) == count:
            hidden = abstract.captured() if captured is None else captured
            chain = pins.with_hidden(chain, count, has_token, len(hidden))
            tensors = [*tensors[:count], *hidden, *tensors[count + has_token :]]
        return _run_derived(_derived(abstract.function, numbers, chain, _types(tensors)), tensors)
    own = tensors[:count]
    for k in abstract.written:
        own[k] = own[k].new_empty(own[k].shape) if k in abstract.overwritten else _copy(own[k])
    made = iter(_run_kernel(abstract, own, numbers))
    return [own[k] if isinstance(k, int) else next(made) for k in abstract.gives]


@torch.compiler.disable
def _call_in_place(
    written: list[Tensor],
    read: list[Tensor],
    kernel: str,
    arguments: str,
    numbers: list[int],
    steps: str,
) -> None:
    """`written` has a tensor for each output."""
    (gives,), others = _parsed(steps), iter(read)
    given = {k: tensor for k, tensor in zip(gives, written, strict=True) if isinstance(k, int)}
    tensors = [given[k] if k in given else next(others) for k in range(len(given) + len(read))]
    abstract = _abstract(kernel, arguments, numbers, gives, _types(tensors))
    targets = (tensor for k, tensor in zip(gives, written, strict=True) if not isinstance(k, int))
    for target, made in zip(targets, _run_kernel(abstract, tensors, numbers), strict=True):
        target.copy_(made)


@torch.compiler.disable
def _pin(tensors: list[Tensor], kernel: str, arguments: str, numbers: list[int]) -> Tensor:
    return pins.token_for(abstract_call(kernel, arguments, _types(tensors), numbers))


def _shapes(
    tensors: list[Tensor], kernel: str, arguments: str, numbers: list[int], steps: str
) -> list[Tensor]:
    device = next((x.device for x in tensors if x.dim()), tensors[0].device if tensors else "cpu")
    types = result_types(_parsed(steps), _types(tensors), numbers)
    return [torch.empty(kind.shape, dtype=kind.dtype, device=device) for kind in types]


@dataclass(frozen=True)
class _Invocation:
    kernel: str
    arguments: str
    numbers: list[int]
    steps: str

    def run(self, tensors: Sequence[Tensor], *step: Any) -> list[Tensor]:
        steps = as_text([*_parsed(self.steps), step]) if step else self.steps
        return call(list(tensors), self.kernel, self.arguments, self.numbers, steps)


def _present(values: Sequence[Tensor | None]) -> dict[int, Tensor]:
    return {k: x for k, x in enumerate(values) if x is not None and x.is_floating_point()}


class _Rules(torch.autograd.Function):
    @staticmethod
    def forward(request: _Invocation, *tensors: Tensor) -> tuple[Tensor, ...]:
        with below_autograd():
            return tuple(request.run(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.request, *tensors = inputs
        ctx.kept = list(map(named, (ctx.request.kernel, *names_of(ctx.request.arguments))))
        ctx.floats, ctx.count = _floats(output), len(output)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, given, found = ctx.saved_tensors, _present(gradients), {}
        argnums = [k for k, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed]
        if given and argnums:
            results = ctx.request.run([*inputs, *given.values()], "grad", argnums, list(given))
            found = dict(zip(argnums, results, strict=True))
        return None, *map(found.get, range(len(inputs)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        given = _present(tangents)
        results = ctx.request.run([*ctx.saved_tensors, *given.values()], "jvp", list(given))
        return tuple(map(dict(zip(ctx.floats, results, strict=True)).get, range(ctx.count)))

    @staticmethod
    def vmap(_: Any, axes: tuple[int | None, ...], request: _Invocation, *tensors: Tensor) -> Any:
        pairs = list(zip(tensors, axes[1:], strict=True))
        fronted = [tensor if axis is None else tensor.movedim(axis, 0) for tensor, axis in pairs]
        results = request.run(fronted, "vmap", [int(axis is not None) for _, axis in pairs])
        return tuple(results), (0,) * len(results)


def _with_rules(tensors: list[Tensor], *request: Any) -> list[Tensor]:
    return list(_Rules.apply(_Invocation(*request), *tensors))


def _with_autograd(tensors: list[Tensor], *request: Any) -> list[Tensor]:
    is_followed = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if is_followed or has_dual_level():
        return _with_rules(tensors, *request)
    with below_autograd():
        return call(tensors, *request)


_library.impl("call", _call, "CompositeExplicitAutograd")
_library.impl("pin", _pin, "CompositeExplicitAutograd")
torch.library.register_fake(pin, lambda *_: torch.empty(1, dtype=torch.int64), lib=_library)
_library.impl("call_", _call_in_place, "CompositeExplicitAutograd")
torch.library.register_fake(call, _shapes, lib=_library)
torch.library.register_fake(call_, lambda *_: None, lib=_library)
# torch.library.register_autograd has no forward mode, and torch.func refuses what it registers.
_library.impl("call", _with_autograd, "Autograd")
_library.impl("call", _with_rules, "FuncTorchDynamicLayerFrontMode")
