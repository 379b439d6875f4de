"""Registration with a framework, which has no effect on a kernel."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

__all__ = [
    "DataType",
    "TBERegOp",
    "add_compile_info",
    "fusion_manager",
    "get_compile_info",
    "get_context",
    "op_info_register",
    "register_op_compute",
    "register_operator",
]

_compile_info: dict[str, Any] = {}


def register_operator(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    """A decorator that leaves the function as it is."""
    return lambda function: function


op_info_register = register_op_compute = register_operator


def add_compile_info(key: str, value: Any) -> None:
    _compile_info[key] = value


def get_compile_info() -> dict[str, Any]:
    return dict(_compile_info)


def get_context() -> SimpleNamespace:
    """The operator's build context, which holds only its compile info."""
    return SimpleNamespace(add_compile_info=add_compile_info, get_compile_info=get_compile_info)


class _FusionManager:
    register = staticmethod(register_operator)


fusion_manager = _FusionManager()


class TBERegOp:
    """Collects an operator's description from chained calls."""

    def __init__(self, op_name: str = "") -> None:
        self._info: dict[str, Any] = {"op_name": op_name}

    def __getattr__(self, field: str) -> Callable[..., TBERegOp]:
        if field.startswith("_"):
            raise AttributeError(field)

        def record(*args: Any, **kwargs: Any) -> TBERegOp:
            self._info.setdefault(field, []).append((*args, *kwargs.values()))
            return self

        return record

    def get_op_info(self) -> dict[str, Any]:
        return self._info


class _DataTypes:
    """`DataType.F32_Default` and the like: a dtype's code and a format."""

    def __getattr__(self, name: str) -> tuple[str, str]:
        code, _, layout = name.partition("_")
        if not (code and layout):
            raise AttributeError(name)
        return code, layout


DataType = _DataTypes()
