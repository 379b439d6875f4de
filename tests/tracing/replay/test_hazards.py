"""The XLA form updates large buffers in place."""

import jax
import numpy as np
import pytest

from pypto_jax import library
from pypto_jax.tracing.jaxprs.compat import HAS_OLD_XLA
from tests.support import temporary_bytes


@pytest.mark.cpu_form
def test_a_cache_is_updated_in_place_before_it_is_read_head_by_head():
    new, cache = (jax.ShapeDtypeStruct((12, n, 64), np.float32) for n in (1, 1024))
    kernel = library.cached_attention.with_settings(cpu="xla")
    args = new, new, new, np.int32(5), cache, cache, new
    # Before 0.12, XLA copies each of the two caches once, for the loop that reads it.
    assert temporary_bytes(kernel, *args, donate=(4, 5, 6)) < (2 * HAS_OLD_XLA + 0.5) * 3 * 2**20
