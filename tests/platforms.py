"""Options that point the whole suite at another platform.

--accelerator gpu     run on a real device
--cpu native          force that CPU form, or `xla`, on every kernel that chooses none
--interpret tpu       run each small kernel's TPU form on CPU, in Pallas's interpreter
--compile-for tpu:v5e also give every kernel that a test runs to that real compiler
"""

import dataclasses
import os

import pytest

# An interpreted grid copies whole arrays at each step.
MOST_INTERPRETED_ELEMENTS = 2**18
_BACKENDS = {"gpu": "cuda,cpu", "tpu": "tpu,cpu"}


def pytest_addoption(parser):
    parser.addoption("--accelerator", choices=list(_BACKENDS), help="run on a real device")
    parser.addoption("--cpu", choices=["native", "xla"], help="force that CPU form")
    parser.addoption("--interpret", choices=list(_BACKENDS), help="interpret that form on CPU")
    parser.addoption("--compile-for", action="append", default=[], help="such as tpu:v5e")


def pytest_configure(config):
    import jax

    from pypto_jax.kernels.offline import PLUGIN_ENVIRONMENT
    from pypto_jax.tracing.jaxprs.compat import backends_are_initialized

    # The compiler plugins may be installed. They read the environment as JAX's back ends start.
    assert not backends_are_initialized(), "an import has started JAX"
    accelerator = config.getoption("accelerator")
    # Workers and child processes share the device, so none may claim most of its memory.
    on_device = {
        "JAX_PLATFORMS": _BACKENDS.get(accelerator),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    os.environ.update(on_device if accelerator else PLUGIN_ENVIRONMENT)
    jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
    if accelerator and jax.default_backend() != accelerator:
        raise pytest.UsageError(f"JAX finds no {accelerator}.")


def pytest_runtest_setup(item):
    is_elsewhere = any(map(item.config.getoption, ("accelerator", "interpret", "cpu")))
    if is_elsewhere and item.get_closest_marker("cpu_form"):
        pytest.skip("asserts a fact about the CPU form")


def require_fixed_sizes(optimised):
    """For a stand-in for `plan`: only native code takes free sizes."""
    from pypto_jax.kernels.report import Unsupported

    if optimised.recorded.sizes:
        raise Unsupported("another form is forced")


def has_status(optimised):
    """For a stand-in for `plan`: no accelerator gets such a Program, which tests traps on CPU.

    Planned with cpu="xla", it is passed over for the kernel's own.
    """
    from pypto_jax.tracing.ir.program import STATUS

    return any(buffer.scope == STATUS for buffer in optimised.recorded.outputs)


@pytest.fixture(autouse=True, scope="module")
def other_platforms(request):
    interpreted, targets, form = map(request.config.getoption, ("interpret", "compile_for", "cpu"))
    if not (interpreted or targets or form):
        yield
        return
    from pypto_jax._call import functions
    from pypto_jax.kernels.plan import plan, prints
    from tests.kernels.compilers import compile_programs

    seen = []

    def redirected(optimised, platform, cpu, **options):
        cpu, program = form if form and cpu == "auto" else cpu, optimised.recorded
        if (interpreted or targets) and has_status(optimised):
            return plan(optimised, platform, cpu="xla", **options)
        if platform != "cpu" or options.get("fallback"):
            return plan(optimised, platform, cpu=cpu, **options)
        if interpreted or targets:
            require_fixed_sizes(optimised)
        seen.extend([optimised] if targets else [])
        chosen = plan(optimised, platform, cpu=cpu, **options)
        sizes = (
            [buffer.size for buffer in (*program.parameters, *program.outputs)]
            if interpreted
            else []
        )
        if not interpreted or max(sizes, default=0) > MOST_INTERPRETED_ELEMENTS:
            return chosen
        run = plan(optimised, interpreted, interpret=True).run
        return dataclasses.replace(chosen, run=run, on_host=None)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(functions, "plan", redirected)
        yield
    for target in targets:
        compile_programs(target, [o for o in seen if not prints(o.program)])
