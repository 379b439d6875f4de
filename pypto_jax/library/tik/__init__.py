"""Complete TIK operators. Each function builds its kernel for the current chip, and returns it."""

from ._add import add
from ._gather import gather
from ._matmul import matmul
from ._reduce_sum import reduce_sum
from ._softmax import softmax
from ._top_k import top_k
from ._transpose import transpose

__all__ = ["add", "gather", "matmul", "reduce_sum", "softmax", "top_k", "transpose"]
