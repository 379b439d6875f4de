import pytest

import pypto_jax as pypto


@pytest.fixture(params=["compiled", "as written", "eager"])
def run(request):
    """Call a function as a kernel, in each of the ways that must agree."""

    def call(function, *args, **kwargs):
        kernel = function if isinstance(function, pypto.Kernel) else pypto.jit(function)
        ways = {
            "compiled": kernel,
            "as written": kernel.with_settings(steps=()),
            "eager": kernel.eager,
        }
        return ways[request.param](*args, **kwargs)

    return call
