"""What programs import as `torch_npu`. An NPU is the CPU. Importing this imports torch."""

import enum

import torch

from . import npu, profiler
from ._missing import missing_from
from ._operators import OPERATORS

globals().update(OPERATORS)

__version__ = torch.__version__.partition("+")[0]
__getattr__ = missing_from("torch_npu")


class Format(enum.IntEnum):
    """Physical layouts, for `npu_format_cast`."""

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    FRACTAL_NZ = 29


__all__ = ["Format", "npu", "profiler"]
