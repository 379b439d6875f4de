"""What a back end is, and what it is told about the place where a kernel will run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias

from ..tracing.ir.program import Program
from .devices import Accelerator
from .processor import Processor
from .report import Launch

if TYPE_CHECKING:
    from jax.experimental.pallas.tpu import InterpretParams

Interpret: TypeAlias = "bool | InterpretParams"


@dataclass(frozen=True)
class Target:
    """`is_sharded` means that the compiler must partition the call over devices.

    `interpret` is Pallas's option, for running an accelerator's form on CPU.
    """

    device: Processor | Accelerator
    is_sharded: bool = False
    is_exported: bool = False
    interpret: Interpret = False

    @property
    def platform(self) -> str:
        return "cpu" if isinstance(self.device, Processor) else self.device.platform

    @property
    def processor(self) -> Processor:
        assert isinstance(self.device, Processor)
        return self.device

    @property
    def accelerator(self) -> Accelerator:
        assert isinstance(self.device, Accelerator)
        return self.device


class Backend(Protocol):
    name: str

    def unavailable(self, target: Target) -> str | None:
        """Why the back end cannot serve this target, if it cannot."""

    def launch(self, program: Program, target: Target) -> Launch:
        """Raises Unsupported if the back end cannot express the Program."""
