"""Keep a thread's flush-to-zero mode, as `torch.set_flush_denormal` sets it, out of constants.

NumPy and Python obey that mode, so 1e-40 would be recorded as 0, for every later call and thread.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Iterator

_ENVIRONMENT_BYTES = 64  # More than any platform's fenv_t.


@contextlib.contextmanager
def keeping_subnormals() -> Iterator[None]:
    if sys.float_info.min / 2 != 0:
        yield
        return
    libc, saved = ctypes.CDLL(None), ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    libc.fegetenv(saved)
    # FE_DFL_ENV is an address on macOS, and -1 on Linux.
    libc.fesetenv(libc["_FE_DFL_ENV"] if sys.platform == "darwin" else ctypes.c_void_p(-1))
    try:
        yield
    finally:
        libc.fesetenv(saved)
