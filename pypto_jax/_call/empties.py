"""Fill what `torch.empty` returns with a pattern, so that a checked run can tell it from data.

The pattern lies in the elements themselves, so it follows views and copies, and a write ends it.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..tracing.jaxprs.dtypes import is_half
from .sources import Source
from .torch_memory import host_view

# Every two bytes are a NaN in fp16 and bf16, and every four in fp32, that no arithmetic makes.
_PATTERN = b"\xe5\x7f" * 4
_MAKERS = ("empty", "empty_like", "empty_strided")
_FEWEST_TELLING_BYTES = 4


def _bits(array: np.ndarray) -> tuple[np.ndarray, np.generic]:
    kind = np.dtype(f"u{array.itemsize}")
    return array.view(kind), np.frombuffer(_PATTERN, kind)[0]


def _marking(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def call(*args: Any, **kwargs: Any) -> Any:
        tensor, torch = make(*args, **kwargs), sys.modules["torch"]
        if torch.compiler.is_compiling() or type(tensor) is not torch.Tensor or "out" in kwargs:
            return tensor
        if tensor.dtype != torch.bool and tensor.element_size() <= len(_PATTERN):
            with contextlib.suppress(RuntimeError):  # It has no memory that a kernel could take.
                np.copyto(*_bits(host_view("tensor", tensor)))
        return tensor

    return call


def mark_empty() -> contextlib.ExitStack:
    """From now on, or until the result is closed."""
    import torch

    undo = contextlib.ExitStack()
    for owner, name in (*((torch, name) for name in _MAKERS), (torch.Tensor, "new_empty")):
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, _marking(getattr(owner, name)))
        # TorchScript knows its operators by identity.
        torch.jit._builtins._register_builtin(getattr(owner, name), f"aten::{name}")
    return undo


@contextlib.contextmanager
def marking_empty() -> Iterator[None]:
    """Inside it, `torch.empty` marks its memory, so that a checked run finds reads of that."""
    with mark_empty():
        yield


def written_elements(source: Source) -> np.ndarray | None:
    """Which elements something has written. None stands for all."""
    if not isinstance(source.array, np.ndarray) or "torch" not in sys.modules:
        return None
    is_written = np.not_equal(*_bits(source.array))
    if source.dtype.itemsize > 2 or is_half(source.dtype):
        return None if is_written.all() else is_written
    # A narrow integer may have the pattern by chance, but hardly a whole array of them.
    return None if is_written.any() or source.array.nbytes < _FEWEST_TELLING_BYTES else is_written
