"""What is known of a pypto.loop while its body runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..tracing.ir import scalars
from ..tracing.ir.errors import Location
from ..tracing.ir.scalars import Index
from ..tracing.record.recorder import OpenBlock
from .contents import Content
from .snapshot import Snapshot
from .tensor import Tensor


@dataclass(eq=False)
class LoopScope:
    """One pass through a loop's body, which is `body` unless it runs eagerly."""

    where: Location
    count: Index
    body: OpenBlock | None
    retyped: dict[Tensor, Content] = field(default_factory=dict)
    snapshots: list[Snapshot] = field(default_factory=list)
    # What the variables that the body assigns held before it, and those of them that it then read.
    before: dict[str, Any] = field(default_factory=dict)
    read: set[str] = field(default_factory=set)

    @property
    def repeats(self) -> bool:
        return scalars.bounds(self.count)[1] > 1
