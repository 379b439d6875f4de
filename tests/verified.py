"""Run the verifier on what every recording and every pass gives, in the whole suite."""

import functools
from dataclasses import replace


def verify_every_pass():
    from pypto_jax._call import functions
    from pypto_jax.kernels.cpu import threads
    from pypto_jax.kernels.gpu.mosaic import kernel as mosaic
    from pypto_jax.kernels.grid import runtime_dependence, stages
    from pypto_jax.kernels.grid.grid import Grid
    from pypto_jax.kernels.tpu import copies
    from pypto_jax.tracing.ir.program import Load, Store, walk
    from pypto_jax.tracing.ir.scalars import values_in
    from pypto_jax.tracing.passes import forward, optimise
    from tests.tracing.verify import InvalidProgram, free_values, verify

    def after(owner, name, check):
        run = getattr(owner, name)

        @functools.wraps(run)
        def checked(*args, **kwargs):
            result = run(*args, **kwargs)
            check(result, *args)
            return result

        setattr(owner, name, checked)

    def is_well_formed(block, *_):
        free_values(block)

    def reads_nothing_new(block, _, original, *__):
        # A window reads its frame's free sizes without naming them.
        frames = (s.window.frame for s in walk(original) if isinstance(s, Load | Store))
        sizes = {size for frame in frames for size in values_in(*frame)}
        if new := free_values(block) - free_values(original) - sizes:
            raise InvalidProgram(f"a pass left {new} undefined")

    # Every recorded, widened or instrumented Program is given to a Recorded.
    after(
        functions.Recorded, "__init__", lambda _, self, source, *__: self.template or verify(source)
    )
    after(functions, "optimise", lambda optimised, *_: verify(optimised.tiled))
    after(forward.Forwarder, "run", is_well_formed)
    after(optimise, "without_dead_code", lambda block, old, *_: reads_nothing_new(block, _, old))
    after(optimise._Optimiser, "_improved", is_well_formed)
    after(optimise._Optimiser, "batched", reads_nothing_new)
    after(threads.Threading, "rewrite", reads_nothing_new)

    def is_a_step(_, grid, *__):
        verify(replace(grid.program, sizes=(*grid.program.sizes, *grid.indices)))

    # Each rewrite for a GPU or TPU makes a Grid, a part of a Program, or one with copies.
    after(Grid, "__init__", is_a_step)
    after(stages.Cutter, "part", lambda part, *_: verify(part))
    after(runtime_dependence.GridTest, "__init__", lambda _, test, *__: verify(test.ranges))
    for module in (mosaic, copies):
        after(
            module,
            "with_async_copies",
            lambda new, old, *_: reads_nothing_new(new.body, _, old.body),
        )
