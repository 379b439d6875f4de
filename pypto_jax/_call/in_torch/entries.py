"""Turn a kernel's call into an operator's. `torch.compile` reads the public functions here."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...tracing.ir.errors import KernelError
from ..kernel import Dispatcher
from ..signatures import Arguments, Signature
from ..sources import is_followed_by_autograd, require_unseen_by_autograd, source_of
from ..torch_compat import (
    has_dispatch_mode,
    hint_of,
    is_torch,
    is_watched_by_torch,
    is_wrapped_by_torch_func,
    makes_a_graph,
    may_outlive_its_state,
    pending_writes,
)
from . import operators, texts
from .abstract import AbstractCall, TensorType, abstract_call, bound, names_of
from .operators import as_text
from .symbolic import Shapes, shapes_of, symbolic_shapes
from .texts import Form, name_of, taken_apart

_latest = threading.local()
# An older torch.compile cannot take a kernel for a constant, so its graph breaks at the call.
GRAPHS_HOLD_KERNELS = torch.__version__ >= (2, 11)


class TorchKernel:
    """A kernel as a differentiable torch function, which changes no argument."""

    def __init__(self, kernel: Dispatcher, *leading: Any) -> None:
        self._kernel, self._leading = kernel, leading
        self.__name__ = kernel.name

    def __repr__(self) -> str:
        return f"{self._kernel!r}.as_torch()"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and not GRAPHS_HOLD_KERNELS:
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        opaque: list[Any] = []
        form = taken_apart(((*self._leading, *args), kwargs), opaque)
        kernel, others = name_of(self._kernel), [name_of(x) for x in opaque]
        if torch.compiler.is_dynamo_compiling() and _reads_pending_write(kernel, *others):
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        return _run(kernel, form, others, False)

    def operator(self, *args: Any, **kwargs: Any) -> tuple[Any, tuple[Any, ...]]:
        """The operator that this call makes, and its operands, as `opcheck` takes them."""
        opaque: list[Any] = []
        form = taken_apart(((*self._leading, *args), kwargs), opaque)
        pending = _Pending(name_of(self._kernel), form, list(map(name_of, opaque)))
        pending.keep()
        abstract = pending.abstract()
        return operators.call, (
            pending.tensors,
            *pending.request(abstract, pending.shapes(abstract)),
        )


def call_in_place(kernel: Dispatcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A plain call that torch can follow, or NotImplemented if it has other arrays than torch's."""
    if torch.compiler.is_dynamo_compiling() and not GRAPHS_HOLD_KERNELS:
        return NotImplemented
    opaque: list[Any] = []
    form = taken_apart((args, kwargs), opaque)
    if opaque or not _has_tensors(form):
        return NotImplemented
    if torch.compiler.is_dynamo_compiling() and _reads_pending_write(name_of(kernel)):
        return NotImplemented
    return _run(name_of(kernel), form, [], True)


@torch.compiler.assume_constant_result
def _reads_pending_write(kernel: str, *others: str) -> bool:
    """torch.compile assigns to globals and attributes only after its graph has run."""
    if not (pending := pending_writes()):
        return False
    guards = texts.named(kernel)._guards_for(list(map(texts.named, others))).all
    return any((id(g.owner), key) in pending for g in guards for key in (g.key, None))


def _run(kernel: str, form: Form, opaque: list[str], in_place: bool) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return _result(kernel, form, opaque, in_place)
    tensors = _result_tensors(kernel, form, opaque, in_place)
    return _filled(_latest_frame(), tensors)


def _result(kernel: str, form: Form, opaque: list[str], in_place: bool) -> Any:
    return (_call_in_place if in_place else _call)(_Pending(kernel, form, opaque))


@torch.compiler.allow_in_graph
def _result_tensors(kernel: str, form: Form, opaque: list[str], in_place: bool) -> list[Tensor]:
    """torch.compile runs this on fake tensors. Only tensors may come out, so the rest waits."""
    tensors: list[Tensor] = []
    _latest.frame = _frame(_result(kernel, form, opaque, in_place), tensors)
    return tensors


@torch.compiler.assume_constant_result
def _latest_frame() -> tuple[Any, ...]:
    return _latest.frame


def _frame(result: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """Of plain constants alone, since torch.compile cannot take a class from a constant."""
    if isinstance(result, Tensor):
        tensors.append(result)
        return "tensor", len(tensors) - 1
    if isinstance(result, dict):
        return "dict", tuple((key, _frame(x, tensors)) for key, x in result.items())
    if isinstance(result, list | tuple):
        items, kind = tuple(_frame(x, tensors) for x in result), type(result)
        return (kind.__name__, items) if kind in (list, tuple) else ("record", items, name_of(kind))
    return "constant", result


def _filled(frame: tuple[Any, ...], tensors: list[Tensor]) -> Any:
    if frame[0] == "constant":
        return frame[1]
    if frame[0] == "tensor":
        return tensors[frame[1]]
    if frame[0] == "dict":
        return {key: _filled(x, tensors) for key, x in frame[1]}
    items = [_filled(x, tensors) for x in frame[1]]
    if frame[0] == "record":
        return _record(frame[2], items)
    return items if frame[0] == "list" else tuple(items)


@torch.compiler.allow_in_graph
def _record(kind: str, items: list[Any]) -> Any:
    return texts.named(kind)(*items)


def _has_tensors(form: Form) -> bool:
    return isinstance(form, Tensor) or (type(form) is tuple and any([*map(_has_tensors, form)]))


class _Pending:
    def __init__(self, kernel: str, form: Form, opaque: Sequence[str]) -> None:
        if torch.jit.is_tracing():
            raise KernelError(
                "torch.jit.trace cannot follow a kernel.", "Use torch.export or torch.compile."
            )
        self.kernel, self.tensors, self.numbers = kernel, list[Tensor](), list[Any]()
        self.form = texts.without_operands(form, opaque, self.tensors, self.numbers)
        self.arguments = as_text(self.form)
        if is_watched_by_torch():
            self.keep()

    def keep(self) -> None:
        texts.keep([self.kernel, *names_of(self.arguments)])

    @property
    def _sizes(self) -> list[Any]:
        return [*(n for tensor in self.tensors for n in tensor.shape), *self.numbers]

    def _at(
        self, sizes: Sequence[Any], dtypes: Sequence[torch.dtype] | None = None
    ) -> tuple[list[TensorType], list[int]]:
        """The tensors' types and the numbers, for these values of `_sizes`."""
        given = map(hint_of, sizes)
        pairs = zip(self.tensors, dtypes or [x.dtype for x in self.tensors], strict=True)
        return [TensorType((*itertools.islice(given, x.dim()),), to) for x, to in pairs], [*given]

    def abstract(self, dtypes: Sequence[torch.dtype] | None = None) -> AbstractCall:
        return abstract_call(self.kernel, self.arguments, *self._at(self._sizes, dtypes))

    def shapes(self, abstract: AbstractCall) -> Shapes:
        if not abstract.depends_on_sizes or all(type(size) is int for size in self._sizes):
            return shapes_of(abstract.signature)

        def bound_at(sizes: list[int]) -> Arguments:
            call = bound(abstract.kernel, self.form, *self._at(sizes))[0]
            return Arguments(call, [source_of(x.name, x.value) for x in call.arguments], False)

        def recorded_at(sizes: list[int]) -> Signature:
            return abstract_call(self.kernel, self.arguments, *self._at(sizes)).signature

        return symbolic_shapes(self._sizes, bound_at, recorded_at)

    def request(self, abstract: AbstractCall, shapes: Shapes) -> tuple[Any, ...]:
        """A symbolic length of a result travels as one more of the numbers."""
        numbers = list(self.numbers)
        gives = [
            x if isinstance(x, int) else texts.without_operands((x[0], *shape), (), [], numbers)
            for x, shape in zip(abstract.gives, shapes, strict=False)
        ]
        return self.kernel, self.arguments, numbers, as_text([gives])

    def autocast(self) -> AbstractCall:
        """Cast the tensors to the first dtypes that the kernel takes."""
        errors = []
        for dtypes in dict.fromkeys(self._dtypes_to_try()):
            try:
                abstract = self.abstract(dtypes)
            except KernelError as error:
                errors.append(error)
                continue
            self.tensors = [x.to(dtype) for x, dtype in zip(self.tensors, dtypes, strict=True)]
            return abstract
        raise errors[0]

    def _dtypes_to_try(self) -> Iterator[tuple[torch.dtype, ...]]:
        given, narrow = [tensor.dtype for tensor in self.tensors], torch.get_autocast_dtype("cpu")
        call, positions = bound(texts.named(self.kernel), self.form, *self._at(self._sizes))
        declared = {
            k: dtype
            for k, argument in zip(positions, call.arguments, strict=True)
            if (dtype := getattr(torch, argument.dtype or "", None)) and dtype.is_floating_point
        }
        for others in (None, torch.float32, narrow):
            yield tuple(
                declared.get(k, others or dtype) if dtype in (torch.float32, narrow) else dtype
                for k, dtype in enumerate(given)
            )


def _call(pending: _Pending) -> Any:
    abstract = pending.autocast() if torch.is_autocast_enabled("cpu") else pending.abstract()
    shapes = pending.shapes(abstract)
    kernel, *request = pending.request(abstract, shapes)
    tensors, name = pending.tensors, abstract.kernel.name
    if abstract.writes_captured:
        raise KernelError(
            f"{name} writes an array that it captures, but `as_torch` changes nothing.",
            "Pass that array as an argument.",
        )
    captured = (source.original for source in abstract.signature.captured)
    is_trained = any(is_torch(x) and is_followed_by_autograd(x) for x in captured)
    is_followed = is_trained or any(map(is_followed_by_autograd, tensors))
    if not makes_a_graph():
        if is_followed or is_watched_by_torch():
            kernel, tensors = name_of(abstract), [*tensors, *abstract.captured()]
            texts.keep([kernel] * has_dispatch_mode())
    elif is_trained:
        raise KernelError(
            f"{name} captures a tensor that requires grad, which torch's graph cannot follow.",
            "Pass that tensor as an argument.",
        )
    elif is_followed and may_outlive_its_state():
        token = operators.pin([x.detach() for x in tensors], kernel, *request[:2])
        tensors = [*tensors, token]
    outputs = operators.call(tensors, kernel, *request)
    return abstract.returned(pending.tensors, outputs, shapes, copies=True)


def _call_in_place(pending: _Pending) -> Any:
    abstract, tensors = pending.abstract(), pending.tensors
    if any(map(is_wrapped_by_torch_func, tensors)):
        raise KernelError(
            f"torch.func cannot follow a plain call of {abstract.kernel.name}.",
            f"Call `{abstract.kernel.name}.as_torch()(...)`, and use what it returns.",
        )
    for k in abstract.written:
        require_unseen_by_autograd(abstract.names[k], tensors[k])
    shapes = pending.shapes(abstract)
    written = [
        tensors[x]
        if isinstance(x, int)
        else tensors[0].new_empty(shape, dtype=getattr(torch, x[0]))
        for x, shape in zip(abstract.gives, shapes, strict=False)
    ]
    read = [tensor.detach() for k, tensor in enumerate(tensors) if k not in abstract.written]
    operators.call_(written, read, *pending.request(abstract, shapes))
    return abstract.returned(tensors, written, shapes, copies=False)
