"""Whether a kernel's tiles and tensors fit the buffers of an Ascend chip."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._lang.kernel import PyptoKernel
from .._lang.state import state
from ..tik import _chips
from ..tik._kernel import TikKernel, last_kernel
from ..tracing.errors import KernelError, KernelTypeError, KernelValueError


def assert_fits(kernel: Callable[..., Any], chip: str, /, *args: Any, **kwargs: Any) -> None:
    """With these arguments, the kernel fits the buffers of `chip`, such as "Ascend910B1".

    For PyPTO, each op's tile must fit; an op with no tile shape takes its whole tensor. For TIK,
    whose programs choose their tiles by the chip, give the function that builds the kernel, and
    that function's arguments. Nothing runs.
    """
    soc = _chips.find_soc(chip, "AiCore")
    if isinstance(kernel, PyptoKernel):
        _assert_tiles_fit(kernel, soc, args, kwargs)
    elif isinstance(kernel, TikKernel) or not callable(kernel):
        raise KernelTypeError(
            f"{kernel!r} is neither a PyPTO kernel nor a function that builds a TIK kernel.",
            "A TIK kernel is built for one chip, so pass its function: "
            "assert_fits(build, chip, *arguments).",
        )
    else:
        _assert_builds(kernel, soc, args, kwargs)


def _assert_tiles_fit(kernel: PyptoKernel, soc: _chips.Soc, args: Any, kwargs: Any) -> None:
    needs: list[Any] = []
    unrecorded, saved, state.needs = kernel.with_settings(), state.needs, needs
    try:
        unrecorded._prepare(unrecorded._bind(args, kwargs), abstract=True)
    finally:
        state.needs = saved
    for buffer, size, where in needs:
        if size > (capacity := soc.spec(f"{buffer}_SIZE")):
            raise AssertionError(
                f"{kernel.name} needs {size} bytes of {buffer}, but {soc.name} has {capacity}.\n"
                f"{where.quote()}"
            )


def _assert_builds(build: Callable[..., Any], soc: _chips.Soc, args: Any, kwargs: Any) -> None:
    before, earlier = _chips.current_soc(), _last_built()
    _chips.set_current_compile_soc_info(soc.name)
    try:
        build(*args, **kwargs)
        chosen = _chips.current_soc()
    except KernelError as error:
        if "more than available buffer size" not in error.cause:
            raise
        raise AssertionError(f"On {soc.name}: {error.cause}\n{error.where.quote()}") from error
    finally:
        _chips.set_current_compile_soc_info(before.name, before.chip.core_type)
    built = _last_built()
    if built is None or built is earlier:
        raise KernelValueError(f"{build!r} built no TIK kernel.", "It must call BuildCCE.")
    profiles = [tensor._builder.profile for tensor in (*built._inputs, *built._outputs)]
    for other in (chosen, *(profile._soc or chosen for profile in profiles)):
        sizes = (memory.size_key for memory in _chips.MEMORIES.values() if memory.size_key)
        if any(int(other.spec(key)) > int(soc.spec(key)) for key in sizes):
            raise AssertionError(
                f"{built.name} chooses {other.name} for itself, whose buffers are larger than "
                f"those of {soc.name}."
            )


def _last_built() -> TikKernel | None:
    try:
        return last_kernel()
    except KernelError:
        return None
