"""The error for a part of torch_npu that has no stand-in."""

import dis
import sys
from collections.abc import Callable
from typing import NoReturn

from ...tracing.ir.errors import MissingName


def missing_from(module: str) -> Callable[[str], Callable[..., NoReturn]]:
    """A module's `__getattr__`."""

    def missing(name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*args: object, **kwargs: object) -> NoReturn:
            raise MissingName(
                f"`{module}.{name}` is missing from pypto_jax's stand-in for torch_npu.",
                "Write it with plain torch. docs/torch-npu.md lists what there is.",
            )

        # Libraries that find an NPU import operators which they never call.
        caller = sys._getframe(1)
        is_import = dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM"
        return refuse if is_import and name.startswith("npu_") else refuse()

    return missing
