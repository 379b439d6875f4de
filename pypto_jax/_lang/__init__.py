"""The PyPTO language: tensors, scalars, control flow and kernels."""
