"""Whether a kernel's tiles and tensors fit the buffers of an Ascend chip."""

from __future__ import annotations

from typing import Any

from .._ascend.chips import find_soc
from .._ascend.fits import misfits_of
from .._kernel import Kernel
from ._promises import recorded


def assert_fits(kernel: Kernel, chip: str, /, *args: Any, **kwargs: Any) -> None:
    """With these arguments, the kernel fits `chip`, such as "Ascend910B1".

    In PyPTO each op's input and output tiles must fit together, an op with no tile shape takes
    its whole tensors, and tile shapes must keep the chip's rules. In TIK the tensors that are
    live together must fit, and a run-time shape takes the most that it may.
    """
    figures = find_soc(chip, "AiCore").chip
    program = recorded(kernel, args, kwargs).program
    for misfit in misfits_of(program, kernel._declared(program), figures):
        if not misfit.memory:
            raise AssertionError(f"{kernel.name} does not fit {chip}. {misfit}")
        raise AssertionError(
            f"{kernel.name} needs {misfit.nbytes} bytes of {misfit.memory}, but {chip} has "
            f"{figures.capacity(misfit.memory)}.\n{misfit.where.quote()}"
        )
