"""What a back end is, and what it is told about the place where a kernel will run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from ..tracing.ir.program import Program
from .processor import Processor
from .report import Launch


@dataclass(frozen=True)
class Target:
    """`is_sharded` means that the compiler must partition the call over devices."""

    processor: Processor
    is_sharded: bool = False
    is_exported: bool = False


class Backend(Protocol):
    name: str

    def unavailable(self, target: Target) -> str | None:
        """Why the back end cannot serve this target, if it cannot."""

    def launch(self, program: Program, target: Target) -> Launch:
        """Raises Unsupported if the back end cannot express the Program."""
