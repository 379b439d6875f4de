"""Importing this lets a program that was written for CUDA say "cuda" for "npu"."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._device import _device_constructors

from .. import _moves, _placement, npu

_FACTORIES = (
    "empty empty_strided zeros ones full rand randn randint randperm normal arange linspace "
    "logspace eye tensor as_tensor asarray scalar_tensor tril_indices triu_indices empty_like "
    "zeros_like ones_like full_like rand_like randn_like randint_like"
)
_METHODS = "to new_empty new_zeros new_ones new_full new_tensor"


def _renamed(value: Any) -> Any:
    if isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda":
        return str(value).replace("cuda", "npu")
    return value


def _rename_arguments(owner: object, name: str) -> None:
    function = getattr(owner, name)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_renamed, args), **{k: _renamed(v) for k, v in kwargs.items()})

    setattr(owner, name, call)


def _for_programs(ours: Callable[..., Any], torchs: Callable[..., Any]) -> Callable[..., Any]:
    """torch itself must go on knowing that there is no CUDA."""

    @functools.wraps(torchs, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return (ours if _placement.is_program(1) else torchs)(*args, **kwargs)

    return call


def _transfer() -> None:
    _device_constructors()  # `with torch.device(...)` remembers the factories at its first use.
    _moves.watch()
    for name in (*_FACTORIES.split(), "set_default_device"):
        _rename_arguments(torch, name)
    for name in _METHODS.split():
        _rename_arguments(torch.Tensor, name)
    for owner, name in ((torch.nn.Module, "to"), (torch.autocast, "__init__")):
        _rename_arguments(owner, name)
    _rename_arguments(torch.Generator, "__new__")
    torch.Tensor.cuda, torch.nn.Module.cuda = torch.Tensor.npu, torch.nn.Module.npu
    torch.Tensor.is_cuda = property(
        _for_programs(lambda tensor: tensor.is_npu, torch._C.TensorBase.is_cuda.__get__)
    )
    for name, ours in vars(npu).items():
        torchs = getattr(torch.cuda, name, None)
        if callable(torchs) and getattr(ours, "__module__", "") == npu.__name__ and name[0] != "_":
            setattr(torch.cuda, name, _for_programs(ours, torchs))


_transfer()
