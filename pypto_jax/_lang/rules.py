"""Rules of the Ascend chip that PyPTO programs can break here unharmed. Checked runs test them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from .._ascend import fits
from ..tracing.analysis.origins import Origin, Origins
from ..tracing.ir.errors import user_location
from ..tracing.ir.program import Expect, Level, Statement, Store
from ..tracing.ir.scalars import Value
from .enums import CachePolicy, DataType, Size, TileOpFormat
from .signatures import public
from .state import emitter, recorder, state
from .tensor import Tensor, content_of

# How far back to look for an op's operands. A line in a Python loop records many ops.
_MAX_STATEMENTS_OF_AN_OP = 96


def _warn(cause: str, fix: str) -> None:
    if recorder() is not None and cause not in state.body.warned:
        state.body.warned.add(cause)
        emitter().expect(0, lambda: (cause, fix), is_error=False)


def expect_dtype(
    claim: str, dtype: DataType, allowed: Sequence[DataType], fix: Callable[..., str]
) -> None:
    if dtype not in allowed:
        names = ", ".join(option.name for option in allowed)
        _warn(f"On Ascend, {claim} {names}; not {dtype.name}.", fix(dtype, allowed))


def _report(misfits: Iterable[fits.Misfit]) -> None:
    for misfit in misfits:
        if misfit.cause not in state.body.warned:
            state.body.warned.add(misfit.cause)
            emitter().expect(0, misfit, is_error=False)


def _hint(hint: fits.Hint) -> None:
    emitter().emit(Expect(emitter().site(), 1, hint, is_error=False))


def _latest_stores() -> Iterator[tuple[Store, Origin]]:
    """What the op just recorded has stored, the last first, each with what makes its value."""
    active, where = recorder(), user_location()
    assert active is not None
    own: list[Statement] = []
    for item in reversed(active.region.items):
        if isinstance(item, list):
            continue
        if item.blocks or item.site.where != where or len(own) == _MAX_STATEMENTS_OF_AN_OP:
            break
        own.append(item)
    origins = Origins(own)
    for store in own:
        is_tensor = isinstance(store, Store) and store.window.buffer.scope.level is not Level.SCALAR
        if is_tensor and isinstance(store, Store) and isinstance(store.value, Value):
            yield store, origins.of(store.value)


def set_cache_policy(self: Tensor, policy: CachePolicy, value: bool) -> None:
    """Store a flag. `NONE_CACHEABLE` changes the estimate, and no value."""
    self._cache_policies[policy] = value
    if recorder() is not None and policy is CachePolicy.NONE_CACHEABLE and value and self._content:
        _hint(fits.Hint(uncached=content_of(self).memories[0].buffer.name))


Tensor.set_cache_policy = public(set_cache_policy)  # type: ignore[method-assign]


def expect_as_annotated(tensor: Tensor, annotation: Tensor) -> None:
    shape, dims = content_of(tensor).frame, annotation._dims
    fixed = dims[:-1] if dims and dims[-1] is ... else dims
    has_rank = not dims or (len(shape) == len(dims) if fixed is dims else len(shape) >= len(fixed))
    has_sizes = all(isinstance(n, Size) or n == size for n, size in zip(fixed, shape, strict=False))
    fix = "Correct the annotation or the argument: the Ascend compiler trusts the annotation."
    name = tensor.name

    def describe(*lengths: int) -> tuple[str, str]:
        return f"`{name}` has shape {list(lengths)}, but is annotated {list(dims)}.", fix

    if not (has_rank and has_sizes) and recorder() is not None:
        emitter().expect(0, describe, *shape, is_error=False)
    if annotation._dtype not in (None, tensor.dtype):
        _warn(
            f"`{tensor.name}` is {tensor.dtype.name}, but is annotated {annotation.dtype.name}.",
            fix,
        )


def expect_vector_tile(name: str, tensor: Tensor, max_rank: int | None = 4) -> None:
    """`tensor` is the operand or the result whose rank the TileShape must have."""
    if recorder() is None:
        return
    tile, content = state.ambient.vec_tile, content_of(tensor)
    rank, own = len(content.shape), (content.shape, content.dtype.itemsize)
    if max_rank is not None and rank > max_rank:
        _warn(f"On Ascend, {name} takes {max_rank} axes at most, not {rank}.", "Reshape first.")
    if tensor.format == TileOpFormat.TILEOP_NZ:
        _warn(f"On Ascend, {name} takes no TILEOP_NZ tensor.", "Use pypto.TileOpFormat.TILEOP_ND.")
    # Published kernels give these a tile of higher rank.
    is_excused = len(tile) > rank and (name == "cast" or tensor.size == 1)
    if not tile:
        _warn("On Ascend, vector ops need a TileShape.", "Call pypto.set_vec_tile_shapes first.")
    elif len(tile) != rank and not is_excused:
        _warn(
            f"On Ascend, the TileShape {list(tile)} must have the rank of {name}'s tensor, {rank}.",
            f"Call pypto.set_vec_tile_shapes with {rank} sizes first.",
        )
    # axpy_ asks before it records anything. It holds y, and an x that is no larger.
    latest = None if name == "axpy_" else next(_latest_stores(), None)
    tensors = fits.tensors_of(*latest) if latest else (own,) * (1 + (name == "axpy_"))
    _report(fits.vector_misfits(fits.VectorUse(name, *own, tensors), tile))


def expect_cube_tile(tensor: Tensor) -> None:
    if recorder() is None:
        return
    tile, content = state.ambient.cube_tile, content_of(tensor)
    if not tile:
        _warn(
            "On Ascend, matrix products need tile shapes.", "Call pypto.set_cube_tile_shapes first."
        )
        _report(fits.untiled_misfits(math.prod(content.shape) * content.dtype.itemsize))
        return
    use = next(filter(None, (fits.cube_use(*each) for each in _latest_stores())), None)
    _hint(fits.Hint(cube_tile=tile))
    _report(fits.cube_misfits(use or fits.CubeUse(content.dtype.itemsize, True), tile))


def expect_same_rank_in_view() -> None:
    _warn("On Ascend, a view keeps the rank of its input.", "Use pypto.reshape.")


def expect_conv_tile() -> None:
    if not state.ambient.conv_tile:
        _warn("On Ascend, conv needs tile shapes.", "Call pypto.set_conv_tile_shapes first.")
