"""The `torch_npu.npu_*` operators that tests use as references, in plain torch.

Each computes in fp32 or exactly, and rounds once.
"""

from . import attention, basic, experts, products, quantisers  # noqa: F401
from .declare import OPERATORS, library

__all__ = ["OPERATORS", "library"]
