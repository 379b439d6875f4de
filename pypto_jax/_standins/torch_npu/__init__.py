"""What programs import as `torch_npu`. An NPU is the CPU. Importing this imports torch."""

import enum

import torch

from . import npu, profiler
from ._missing import missing_from
from ._operators import OPERATORS

globals().update(OPERATORS)

__version__ = torch.__version__.partition("+")[0]
__getattr__ = missing_from("torch_npu")

# Dtypes that torch lacks are numbers. Programs compare with them; every operator refuses them.
hifloat8, float4_e2m1fn_x2, float4_e1m2fn_x2 = 290, 296, 297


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
