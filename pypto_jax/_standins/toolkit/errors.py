"""`error_manager_vector`: every `raise_err_*` function raises."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from ...tracing.ir.errors import KernelError


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if not name.startswith("raise_err"):
        raise AttributeError(name)

    def raise_error(*args: Any, **kwargs: Any) -> NoReturn:
        details = [*map(str, args), *(f"{key}={value}" for key, value in kwargs.items())]
        reason = name.removeprefix("raise_err").replace("_", " ").strip()
        raise KernelError(f"The operator refused its arguments ({reason}): {', '.join(details)}")

    return raise_error
