"""The checks that operators make on their own arguments."""

from __future__ import annotations

import functools
import inspect
import math
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any

from ...tracing.ir.errors import KernelTypeError, KernelValueError

_LISTS = (list, tuple)
_ATTRIBUTES = {
    "INT": numbers.Integral,
    "FLOAT": numbers.Real,
    "STR": str,
    "BOOL": (bool, numbers.Integral),
    "LIST_INT": _LISTS,
    "LIST_FLOAT": _LISTS,
    "LIST_BOOL": _LISTS,
    "LIST_LIST_INT": _LISTS,
}
# The Python types that each kind of parameter takes.
_KINDS: dict[str, Any] = {"KERNEL_NAME": str, "DYNAMIC_INPUT": _LISTS, "DYNAMIC_OUTPUT": _LISTS}
for _what, _types in {"INPUT": dict, "OUTPUT": dict}.items():
    _KINDS |= {f"REQUIRED_{_what}": _types, f"OPTION_{_what}": (_types, type(None))}
for _what, _each in _ATTRIBUTES.items():
    _KINDS |= {f"REQUIRED_ATTR_{_what}": _each, f"OPTION_ATTR_{_what}": (_each, type(None))}
MAX_KERNEL_NAEM_LEN = 200  # The toolkit's spelling.
_CONSTANTS = {kind: kind for kind in _KINDS}
_CONSTANTS |= {f"OP_ERROR_CODE_{n:03}": f"E80{n:03}" for n in range(28)}
globals().update(_CONSTANTS)

__all__ = [
    "MAX_KERNEL_NAEM_LEN",
    "axis_check",
    "axis_transfrom_5d",
    "check_dtype",
    "check_dtype_rule",
    "check_input_type",
    "check_kernel_name",
    "check_op_params",
    "check_shape",
    "check_shape_rule",
    "check_shape_size",
    "check_tensor_shape_size",
    "compare_tensor_dict_key",
    "math",
    "scalar2tensor_one",
    "shape_to_list",
]
__all__ += _CONSTANTS


def _checking(expected: Sequence[tuple[Any, str]]) -> Callable[[Any], Any]:
    """A decorator that tests each argument given against its types, which have a description."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            for name, (types, description) in zip(signature.parameters, expected, strict=False):
                if name in given and not isinstance(given[name], types):
                    raise KernelTypeError(
                        f"{function.__name__}: `{name}` must be {description}, not {given[name]!r}."
                    )
            return function(*args, **kwargs)

        return checked

    return decorate


def check_op_params(*kinds: str) -> Callable[[Any], Any]:
    return _checking([(_KINDS.get(kind, object), f"a {kind}") for kind in kinds])


def check_input_type(*types: Any) -> Callable[[Any], Any]:
    return _checking([(each, f"of type {each}") for each in types])


def check_shape(
    shape: Any,
    min_dim: int = 0,
    max_dim: int | None = None,
    min_rank: int = 0,
    max_rank: int = 8,
    min_size: int = 0,
    max_size: int | None = None,
    param_name: str = "shape",
) -> None:
    if not isinstance(shape, _LISTS) or not all(isinstance(n, numbers.Integral) for n in shape):
        raise KernelTypeError(f"`{param_name}` must be a list of integers, not {shape!r}.")
    # -1 and -2 stand for sizes that are known only at run time.
    known = [n for n in shape if n not in (-1, -2)]
    limits = [("rank", len(shape), min_rank, max_rank)]
    limits += [("dimension", n, min_dim, max_dim) for n in known]  # type: ignore[misc]
    limits += [("size", math.prod(known), min_size, max_size)]  # type: ignore[list-item]
    for what, value, lo, hi in limits:
        if value < lo or (hi is not None and value > hi):
            raise KernelValueError(
                f"`{param_name}` is {list(shape)}: the {what} {value} is outside [{lo}, {hi}]."
            )


def check_shape_rule(
    shape: Any, min_dim: int | None = 1, max_dim: int | None = 8, max_shape_num: int | None = None
) -> None:
    """Here `min_dim` and `max_dim` bound the rank."""
    check_shape(shape, 1, None, min_dim or 1, max_dim or 8, 1, max_shape_num)


def check_shape_size(shape: Any, limit: int | None = None) -> None:
    check_shape(shape, max_size=limit)


def check_tensor_shape_size(shape: Any) -> int:
    check_shape(shape)
    return math.prod(shape)


def check_dtype(dtype: str, check_list: Any, param_name: str = "dtype") -> None:
    allowed = [check_list] if isinstance(check_list, str) else list(check_list)
    if str(dtype).lower() not in allowed:
        raise KernelTypeError(f"`{param_name}` is {dtype}, but the operator takes {allowed}.")


check_dtype_rule = check_dtype


def check_kernel_name(kernel_name: Any) -> None:
    if not isinstance(kernel_name, str) or not re.fullmatch(r"[A-Za-z_]\w*", kernel_name):
        raise KernelValueError(
            f"{kernel_name!r} is not a valid kernel name.", "Use letters, digits and underscores."
        )
    if len(kernel_name) > MAX_KERNEL_NAEM_LEN:
        raise KernelValueError(f"A kernel name has at most {MAX_KERNEL_NAEM_LEN} characters.")


def compare_tensor_dict_key(dict1: dict[str, Any], dict2: dict[str, Any], dict_key: str) -> None:
    if dict_key not in dict1 or dict_key not in dict2:
        raise KernelValueError(f"Both tensors must have a {dict_key!r}.")
    a, b = (each[dict_key] for each in (dict1, dict2))
    if (list(a) != list(b)) if isinstance(a, _LISTS) and isinstance(b, _LISTS) else a != b:
        raise KernelValueError(f"The tensors must have one {dict_key}, but have {a!r} and {b!r}.")


def axis_transfrom_5d(axis: int, data_format: str) -> int:
    """Where an axis of NCHW or NHWC lies in NC1HWC0."""
    if data_format not in ("NCHW", "NHWC"):
        raise KernelValueError(f"The format {data_format!r} is neither NCHW nor NHWC.")
    return "NCHW".index(data_format[axis_check(4, axis)])


def scalar2tensor_one(shape: Sequence[int]) -> Sequence[int]:
    return shape if len(shape) else [1]


def axis_check(shape_len: int, axis: Any) -> Any:
    """The axis, or the sorted axes, counted from the front."""
    if isinstance(axis, _LISTS):
        return sorted({axis_check(shape_len, each) for each in axis})
    if not -shape_len <= axis < shape_len:
        raise KernelValueError(f"The axis {axis} is outside [{-shape_len}, {shape_len}).")
    return axis % shape_len


def shape_to_list(shape: Any) -> list[Any]:
    return list(shape)
