"""What to write in PyPTO in place of a name that NumPy or torch has."""

from __future__ import annotations

# Each op enters its name as it is declared.
FUNCTIONS: set[str] = set()

_INSTEAD = {
    "absolute": "pypto.abs(tensor)",
    "bfloat16": "pypto.cast(tensor, pypto.DT_BF16)",
    "clamp": "pypto.clip(tensor, -1.0, 1.0)",
    "expand": "pypto.expand_clone(tensor, shape)",
    "flatten": "pypto.reshape(tensor, [tensor.size])",
    "float": "pypto.cast(tensor, pypto.DT_FP32)",
    "half": "pypto.cast(tensor, pypto.DT_FP16)",
    "int": "pypto.cast(tensor, pypto.DT_INT32)",
    "max": "pypto.amax(tensor, dim)",
    "mean": "pypto.sum(tensor, dim) / tensor.valid_shape[dim]",
    "min": "pypto.amin(tensor, dim)",
    "square": "tensor * tensor",
    "T": "pypto.transpose(tensor, 0, 1)",
    "to": "pypto.cast(tensor, dtype)",
}


def instead_of_method(name: str) -> str:
    if name in _INSTEAD:
        return f"Write `{_INSTEAD[name]}`."
    if name in FUNCTIONS:
        return f"Use pypto.{name}."
    return "docs/pypto-reference.md lists the ops that there are."
