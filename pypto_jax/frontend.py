"""PyPTO's decorators: `jit` for kernels, and `function` for their subroutines."""

from ._lang.kernel import jit
from ._lang.kernel import subroutine as function

__all__ = ["function", "jit"]
