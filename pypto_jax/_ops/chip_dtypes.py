"""For a checked run: warnings of dtypes that the chip's op does not take. Here, any will do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .._lang.enums import DataType, TopKAlgo
from .._lang.rules import expect_dtype
from .._lang.tensor import Tensor

DataTypes = tuple[DataType, ...]


def named_types(names: str) -> DataTypes:
    return tuple(DataType[f"DT_{name}"] for name in names.split())


def _table(**rows: str) -> dict[DataType, DataTypes]:
    return {DataType[f"DT_{source}"]: named_types(targets) for source, targets in rows.items()}


_CASTS = _table(
    FP32="FP16 BF16 INT16 INT32 INT64 FP8E4M3 FP8E5M2",
    FP16="FP32 INT4 INT8 UINT8 INT16 INT32",
    BF16="FP32 FP16 INT32 FP4_E2M1X2",
    INT8="FP16 INT16 INT32",
    UINT8="FP16 UINT16",
    INT16="FP16 FP32 UINT8 INT32 UINT32",
    INT32="FP32 FP16 UINT8 INT16 UINT16 INT64",
    UINT32="UINT8 INT16 UINT16",
    INT64="FP32 INT32",
    FP8E4M3="FP32",
    FP8E5M2="FP32",
    INT4="FP16",
    FP4_E2M1X2="BF16",
)
# Without a scale.
_PRODUCTS = _table(
    FP16="FP16 FP32",
    BF16="BF16 FP32",
    FP32="FP32 FP16 BF16",
    INT8="INT32",
    FP8E4M3="FP16 BF16 FP32",
    FP8E5M2="FP16 BF16 FP32",
)
_INDICES = named_types("INT32 INT64")
_OWN_INDICES = {"scatter_update": named_types("INT16 INT32 INT64")}
_SECOND_OPERANDS = ("other", "mat2", "mat_b")


def _by_casts(source: DataType, targets: Sequence[DataType]) -> str:
    """Advice: the fewest of the chip's casts that lead to one of `targets`, by the widest types."""
    if source is DataType.DT_BOOL:
        return "Make numbers of it with `pypto.where(tensor, 1.0, 0.0)`."
    if list(targets) == [DataType.DT_BOOL]:
        return "Compare it with zero, as in `pypto.ne(tensor, 0.0)`."
    routes: dict[DataType, DataTypes] = {source: ()}
    least_bytes = min(source.dtype.itemsize, max(end.dtype.itemsize for end in targets), 4)
    queue: list[DataType] = [source]
    for dtype in queue:
        if dtype in targets:
            steps = ", then to ".join(f"pypto.{step.name}" for step in routes[dtype])
            return f"Cast to {steps}."
        if dtype.dtype.itemsize < least_bytes:
            continue  # It would lose what both ends can hold.
        for step in sorted(_CASTS.get(dtype, ()), key=_preference):
            if step not in routes:
                routes[step] = (*routes[dtype], step)
                queue.append(step)
    return "No cast on the chip does that. Convert the array outside the kernel."


def _preference(dtype: DataType) -> tuple[int, bool]:
    return -min(dtype.dtype.itemsize, 4), dtype.dtype.kind in "iu"


def expect_dtypes(
    name: str, taken: DataTypes | None, given: Mapping[str, Any], result: Any
) -> None:
    """`given` holds the op's arguments in the order of its signature. None takes every dtype."""
    tensors = {
        what: x for what, x in given.items() if isinstance(x, Tensor) and what != "condition"
    }
    first = next(iter(tensors.values()), result)
    if not isinstance(first, Tensor):
        return
    for operand in (first, *(tensors[what] for what in _SECOND_OPERANDS if what in tensors)):
        if taken is not None:
            expect_dtype(f"{name} takes", operand.dtype, taken, _by_casts)
    if "index" in tensors:
        allowed = _OWN_INDICES.get(name, _INDICES)
        expect_dtype(f"the index of {name} is", tensors["index"].dtype, allowed, _by_casts)
    source = first.dtype
    if name == "cast" and source not in _CASTS and result.dtype != source:
        expect_dtype("cast takes", source, tuple(_CASTS), _by_casts)
    elif name == "cast" and result.dtype != source:
        claim = f"a cast of {source.name} gives"
        expect_dtype(claim, result.dtype, _CASTS[source], lambda end, _: _by_casts(source, [end]))
    elif name == "matmul" and source in _PRODUCTS and not _is_scaled(given):
        claim, fix = f"a matmul of {source.name} gives", "Give one of those as `out_dtype`."
        expect_dtype(claim, result.dtype, _PRODUCTS[source], lambda *_: fix)
    elif name == "topk" and given.get("algo") != TopKAlgo.RADIX_SELECT:
        expect_dtype("topk by MERGE_SORT takes", source, (DataType.DT_FP32,), _by_casts)


def _is_scaled(given: Mapping[str, Any]) -> bool:
    extras = given.get("extend_params") or {}
    return any(extras.get(key) is not None for key in ("scale", "scale_tensor"))
