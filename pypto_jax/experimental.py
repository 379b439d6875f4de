"""PyPTO's experimental operations."""

from ._lang.options import get_operation_options, set_operation_options
from ._ops.gathers import gather_in_l1, gather_in_ub
from ._ops.partial_softmax import online_softmax, online_softmax_update
from ._ops.products import transposed_batchmatmul

__all__ = [
    "gather_in_l1",
    "gather_in_ub",
    "get_operation_options",
    "online_softmax",
    "online_softmax_update",
    "set_operation_options",
    "transposed_batchmatmul",
]
