"""The few internals of PyPTO that programs reach for."""

from . import _ops
from ._lang.options import TileL0Info, TileL1Info
from ._lang.signatures import public as _public
from ._lang.symbolic import Element
from ._lang.tensor import Tensor

__all__ = ["Element", "GetCompilerMonitorTotalElapsed", "ScalarDivS", "TileL0Info", "TileL1Info"]


@_public
def ScalarDivS(tensor: Tensor, element: Element, reverse: bool = False) -> Tensor:
    """`tensor / element`, or `element / tensor` if `reverse`."""
    return _ops.div(element, tensor) if reverse else _ops.div(tensor, element)


@_public
def GetCompilerMonitorTotalElapsed() -> float:
    """The time spent in the Ascend compiler, which never runs here."""
    return 0.0
