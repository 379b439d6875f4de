"""Whether a kernel's tiles and tensors fit the buffers of an Ascend chip."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .._ascend.chips import MEMORIES, find_soc
from .._call.kernel import Kernel
from .._lang.state import state
from ..tik._kernel import TikKernel
from ..tracing.ir.errors import Location
from ._promises import recorded

# A memory, the bytes that are taken of it, and the line that takes them.
Need = tuple[str, int, Location]

_SIZE_KEYS = {memory.label: memory.size_key for memory in MEMORIES.values()} | {"L0C": "L0C_SIZE"}


def assert_fits(kernel: Kernel, chip: str, /, *args: Any, **kwargs: Any) -> None:
    """With these arguments, the kernel fits the buffers of `chip`, such as "Ascend910B1".

    In PyPTO each op's tile must fit, and an op with no tile shape takes its whole tensor. In TIK
    the tensors that are live together must, and a run-time shape takes the most that it may.
    """
    soc = find_soc(chip, "AiCore")
    needs = _of_tensors if isinstance(kernel, TikKernel) else _of_tiles
    for memory, size, where in needs(kernel, args, kwargs):
        if size > (capacity := int(soc.spec(_SIZE_KEYS[memory]))):
            raise AssertionError(
                f"{kernel.name} needs {size} bytes of {memory}, but {chip} has {capacity}.\n"
                f"{where.quote()}"
            )


def _of_tiles(kernel: Kernel, args: Any, kwargs: Any) -> Iterator[Need]:
    needs: list[Need] = []
    saved, state.needs = state.needs, needs
    try:
        # A copy, because a kernel that knows the signature would not record again.
        recorded(kernel.with_settings() if isinstance(kernel, Kernel) else kernel, args, kwargs)
    finally:
        state.needs = saved
    return iter(needs)


def _of_tensors(kernel: Kernel, args: Any, kwargs: Any) -> Iterator[Need]:
    subject = kernel._subject(recorded(kernel, args, kwargs), [])
    for occupancy in subject.occupancy(subject.traffic()):
        levels = occupancy.levels()
        yield occupancy.memory, occupancy.peak, occupancy.steps[levels.index(max(levels))]
