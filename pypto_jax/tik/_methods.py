"""Each instruction as a method. Editors and type checkers read `_methods.pyi` instead."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from ..tracing.ir.errors import KernelError, KernelTypeError, api_boundary
from ._instructions import INSTRUCTIONS, UNIMPLEMENTED
from ._instructions.declare import Instruction
from ._record.builder import Builder
from ._record.tensor import Tensor


class Instructions:
    _builder: Builder

    def _for(self, name: str) -> Builder:
        self._builder.name = name
        return self._builder

    def __getattr__(self, name: str) -> Any:
        if name not in UNIMPLEMENTED:
            raise AttributeError(f"Tik has no instruction {name!r}", name=name, obj=self)

        def unimplemented(*args: Any, **kwargs: Any) -> None:
            raise KernelError(
                f"{name} is not implemented: no published description says enough of what it does.",
                "Express it with the instructions in docs/tik-reference.md.",
            )

        return unimplemented


def _method(declared: Instruction) -> Callable[..., Any]:
    name, record = declared.name, declared.record
    signature = inspect.signature(record)

    def method(self: Instructions, *args: Any, **kwargs: Any) -> Any:
        builder, operands = self._for(name), (*args, *kwargs.values())
        builder.note_use(tuple(x.dtype for x in operands if isinstance(x, Tensor)))
        try:
            return record(builder, *args, **kwargs)
        except TypeError:
            try:
                signature.bind(self, *args, **kwargs)
            except TypeError as mismatch:
                parameters = ", ".join([*signature.parameters][1:])
                raise KernelTypeError(
                    f"{name}: {mismatch}.", f"Call {name}({parameters})."
                ) from None
            raise

    first, *others = signature.parameters.values()
    own = first.replace(name="self", annotation=first.empty)
    method.__signature__ = signature.replace(parameters=[own, *others])
    method.__name__, method.__qualname__, method.__doc__ = name, f"Tik.{name}", declared.summary
    return api_boundary(method)


for _declared in INSTRUCTIONS.values():
    setattr(Instructions, _declared.name, _method(_declared))
