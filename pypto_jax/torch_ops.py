"""Import this to register the operators in `torch.ops.pypto_jax`, before loading a saved graph."""

from ._call.in_torch import operators as _operators  # noqa: F401
