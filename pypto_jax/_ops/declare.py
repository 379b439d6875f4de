"""The declaration of an op, from which its method, operators and reference entry follow."""

from __future__ import annotations

import contextvars
import enum
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

from .._lang import portability, rules
from .._lang.hints import FUNCTIONS
from .._lang.signatures import wrong_call
from .._lang.state import emitter, recorder, sizes
from .._lang.tensor import Tensor
from ..tracing.ir.errors import KernelError, api_boundary
from ..tracing.ir.program import Operand
from ..tracing.ir.scalars import Value
from .chip_dtypes import DataTypes, expect_dtypes, named_types
from .chip_spellings import OPERATORS, spellings

Function = TypeVar("Function", bound=Callable[..., Any])

BOOL, FP16, BF16, FP32 = map(named_types, ("BOOL", "FP16", "BF16", "FP32"))
I8, I16, I32, I64 = map(named_types, ("INT8", "INT16", "INT32", "INT64"))
U8, U16, U32, U64 = map(named_types, ("UINT8", "UINT16", "UINT32", "UINT64"))
FLOATS = FP16 + BF16 + FP32
FP8 = named_types("FP8E4M3 FP8E5M2")
E8M0, FP4 = named_types("FP8E8M0"), named_types("FP4_E2M1X2")
INTS = I8 + I16 + I32 + U8 + U16 + U32
LONGS = I64 + U64
ANY = FLOATS + INTS + LONGS + BOOL + FP8


class Unit(enum.Enum):
    """The part of an Ascend core that runs an op, and so the tile shapes that it needs."""

    VECTOR = "set_vec_tile_shapes"
    CUBE = "set_cube_tile_shapes"
    CONV = "set_conv_tile_shapes"
    NONE = ""


@dataclass(frozen=True)
class Op:
    name: str
    function: Callable[..., Any]
    dtypes: DataTypes  # What Ascend takes. Here, any dtype that suits the formula will do.
    is_method: bool
    operator: str
    is_experimental: bool
    # Limits of the chip. They are never errors here.
    unit: Unit
    tile_rank_of: Literal["input", "output"]
    max_rank: int | None


OPS: dict[str, Op] = {}

_running: contextvars.ContextVar[str] = contextvars.ContextVar("op", default="")
_COMPARISONS = ("lt", "le", "gt", "ge")


def op(
    dtypes: DataTypes,
    *,
    method: bool = False,
    operator: str = "",
    experimental: bool = False,
    unit: Unit = Unit.VECTOR,
    tile_rank_of: Literal["input", "output"] = "output",
    max_rank: int | None = 4,
) -> Callable[[Function], Function]:
    """Declare an op. `operator` is the stem of a special method, such as "add"."""

    def declare(function: Function) -> Function:
        name, public = function.__name__, named(function)
        OPS[name] = Op(
            name, public, dtypes, method, operator, experimental, unit, tile_rank_of, max_rank
        )
        if not experimental:
            FUNCTIONS.add(name)
        if method:
            setattr(Tensor, name, public)
        if operator:
            setattr(Tensor, f"__{operator}__", _operator(operator, public))
        if operator and operator not in ("neg", *_COMPARISONS):
            setattr(Tensor, f"__r{operator}__", _operator(operator, public, is_reflected=True))
        return public

    return declare


def _operator(stem: str, function: Callable[..., Any], is_reflected: bool = False) -> Any:
    if stem in OPERATORS and not is_reflected:
        return function

    def call(*operands: Any) -> Any:
        if stem not in OPERATORS and not _running.get():
            name = function.__name__
            portability.note(f"On Ascend, {name} has no operator.", f"Write `pypto.{name}(...)`.")
        # Published kernels write `scalar + tensor` and `scalar * tensor`, so Ascend swaps those.
        commutes = stem in ("add", "mul")
        return function(*(operands[::-1] if is_reflected and not commutes else operands))

    return call


def named(function: Function) -> Function:
    """`function`, with its name on the statements and errors that come of a call to it."""
    name, parameters = function.__name__, list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _running.get():
            return function(*args, **kwargs)
        token = _running.set(name)
        try:
            result = function(*args, **kwargs)
            if name in OPS:
                with sizes().peeking():
                    _expect_chip_limits(OPS[name], (*args, *kwargs.values()), result)
            if name in OPS and recorder() is not None:
                given = dict(zip(parameters, args, strict=False))
                given |= {what: kwargs[what] for what in parameters if what in kwargs}
                taken = OPS[name].dtypes
                expect_dtypes(name, None if taken is ANY else taken, given, result)
                with sizes().peeking():
                    for words in spellings(name, function.__module__.rpartition(".")[2], given):
                        portability.note(*words)
            return result
        except KernelError as error:
            raise type(error)(f"{name}: {error.cause}", error.fix, error.where) from None
        except TypeError as error:
            raise wrong_call(function, error) from error
        finally:
            _running.reset(token)

    return api_boundary(cast(Function, call))


def _expect_chip_limits(declared: Op, args: tuple[Any, ...], result: Any) -> None:
    candidates = (result, *args) if declared.tile_rank_of == "output" else args
    tensor = next((x for x in candidates if isinstance(x, Tensor)), None)
    if declared.unit is Unit.VECTOR and tensor is not None:
        rules.expect_vector_tile(declared.name, tensor, declared.max_rank)
    elif declared.unit is Unit.CUBE:
        rules.expect_cube_tile(next(x for x in args if isinstance(x, Tensor)))
    elif declared.unit is Unit.CONV:
        rules.expect_conv_tile()


def compute(function: Callable[..., Any], /, *operands: Operand, **static: Any) -> Value:
    """`Emitter.compute`, in the name of the op that the user called."""
    return emitter().compute(_running.get(), function, *operands, **static)


def compute_all(
    function: Callable[..., Any], /, *operands: Operand, **static: Any
) -> tuple[Value, ...]:
    return emitter().compute_all(_running.get(), function, *operands, **static)
