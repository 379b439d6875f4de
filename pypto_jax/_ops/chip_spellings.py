"""The ways to call an op that work here, and not on Ascend. See `_lang/portability.py`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .._lang.enums import DataType
from .._lang.symbolic import Element, FloatScalar, SymbolicScalar
from .._lang.tensor import Tensor, content_of

# Those of Tensor's operators that Ascend has too.
OPERATORS = ("add", "sub", "mul", "truediv")

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ANY_SIDE = ("remainder", "maximum", "minimum", "bitwise_left_shift", "bitwise_right_shift")
_NO_SCALARS = ("hypot", "atan2", "expand_exp_dif", "logical_and")
_COMPUTING = ("binary", "unary", "logic", "reductions", "casting", "products", "sorting")
_NEEDED = {"round": "decimals", "matmul": "out_dtype", "sum": "dim"}
_AS_TENSOR = "Make a tensor of it with `pypto.full`."


def spellings(name: str, family: str, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """A cause and a fix for each. `given` has the arguments in the order of the signature."""
    tensors = {what: x for what, x in given.items() if isinstance(x, Tensor)}
    if family in _COMPUTING and any(x._dynamic_axes for x in tensors.values()):
        yield (
            f"On Ascend, {name} takes no tensor with a DYNAMIC axis.",
            "Cut tiles of a fixed shape with `pypto.view`, in a `pypto.loop`.",
        )
    if name in _NEEDED and given.get(_NEEDED[name]) is None:
        yield f"On Ascend, {name} needs `{_NEEDED[name]}`.", f"Pass `{_NEEDED[name]}=`."
    if family == "reductions" and isinstance(given.get("dim"), list | tuple):
        yield f"On Ascend, {name} takes one `dim`.", "Reduce one axis at a time."
    if name in ("add", "sub") and "alpha" in given:
        yield f"PyPTO's reference gives {name} no `alpha`.", "Multiply the operand first."
    if name == "gelu":
        yield (
            "PyPTO's reference has no gelu.",
            "Write `x * 0.5 * (pypto.erf(x * 0.70710678) + 1.0)`.",
        )
    if name == "concat" and len(given["tensors"]) == 1:
        yield "On Ascend, concat takes two tensors at least.", "Use `pypto.clone`."
    if name == "index_put_" and isinstance(given["indices"], list):
        yield "On Ascend, index_put_ takes its indices as a tuple.", "Write `tuple(indices)`."
    if name == "view" and given.get("dtype") and given.get("offsets") is not None:
        yield "On Ascend, a view takes a window or a dtype, not both.", "Use two views."
    if family in ("binary", "logic") or name == "full":
        yield from _of_operands(name, given, tensors)


def _of_operands(
    name: str, given: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> Iterator[tuple[str, str]]:
    values = list(given.values())
    operands = {"where": values[1:3], "full": values[1:2]}.get(name, values[:2])
    scalars = [x for x in operands if not isinstance(x, Tensor | None)]
    is_symbolic = (isinstance(x, SymbolicScalar) and not isinstance(x._index, int) for x in scalars)
    if any(is_symbolic) or any(isinstance(x, FloatScalar) for x in scalars):
        yield (
            f"PyPTO's reference lets {name} take no run-time scalar.",
            "Store it in an INT32 tensor, as in `t[0, 0] = i`, then cast and broadcast that.",
        )
    elif scalars and name in _NO_SCALARS:
        yield f"On Ascend, {name} takes only tensors.", _AS_TENSOR
    elif not isinstance(operands[0], Tensor) and name not in (*_ANY_SIDE, "where", "full"):
        yield f"On Ascend, the first operand of {name} is a tensor.", f"Swap them. Or: {_AS_TENSOR}"
    narrow = [x.dtype for x in operands if isinstance(x, Tensor) and x.dtype != DataType.DT_FP32]
    is_bare = any(not isinstance(x, Element) for x in scalars)
    if name in (*_COMPARISONS, "where") and narrow and is_bare:
        yield (
            f"On Ascend, {name} takes a bare number as FP32, but the tensor is {narrow[0].name}.",
            f"Write `pypto.Element(pypto.{narrow[0].name}, value)`.",
        )
    shapes = [content_of(x).shape for x in tensors.values()] if name == "where" else []
    if len({*map(len, shapes)}) > 1:
        yield "On Ascend, the tensors of where have one rank.", "Use `pypto.unsqueeze` first."
    elif any(sum(map(int.__lt__, own, map(max, zip(*shapes, strict=True)))) > 1 for own in shapes):
        yield "On Ascend, where broadcasts one axis of a tensor.", "Use `pypto.expand_clone` first."
