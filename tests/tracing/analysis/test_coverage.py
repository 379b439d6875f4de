"""Which elements are written, and how often each statement runs, against running the loops."""

import collections
import random

import numpy as np
import pytest

from pypto_jax.tracing.analysis.coverage import early_reads
from pypto_jax.tracing.analysis.dry_run import dry_run
from pypto_jax.tracing.analysis.sampling import Probe, sample
from pypto_jax.tracing.analysis.tiling import tiling_store
from pypto_jax.tracing.analysis.visits import follow
from pypto_jax.tracing.ir import scalars
from pypto_jax.tracing.ir.program import Declare, Dim, For, If, Load, Store, Window, accesses
from tests.tracing.analysis.loops import FRAMES, SITE, SIZE, Loop, counter, run


def nearly_tiling(seed, buffer):
    """A store in a nest of loops that tiles the buffer, but for a slip now and then."""
    rng = random.Random(seed)
    frame, loops, offsets, dims = rng.choice(FRAMES), [], [], []

    def slip():
        return rng.choice([-1, 1]) * (rng.random() < 0.06)

    for axis, length in enumerate(frame):
        size = rng.randint(1, min(length, 5))
        count = max(-(-length // size) + slip(), 0)
        index, is_interleaved = counter(count), rng.random() < 0.2
        step, stride = (1, count) if is_interleaved else (size, 1)
        at = scalars.symbol(index) * (step + slip()) + slip()
        valid = rng.choice([size, size, scalars.clamp(length - at + slip(), 0, size), size - 1])
        loops.append((index, count))
        offsets.append(at)
        dims.append(Dim(size, axis, max(stride + slip(), 0), valid))
    block = (Store(SITE, Window(buffer, frame, tuple(offsets), tuple(dims)), 1),)
    for index, count in loops + [(counter(2), 2)] * bool(slip()):
        block = (For(SITE, index, count, block),)
    return block


def test_a_store_that_tiles_its_buffer_writes_each_element_once():
    buffer, found = Loop(0).buffers[0], 0
    for seed in range(2000):
        block = nearly_tiling(seed, buffer)
        if tiling_store(block, buffer):
            found += 1
            written = [at for event in run(block, {}) for at in event.elements]
            assert sorted(written) == list(range(SIZE)), seed
    assert 200 < found < 1800


def test_every_read_of_an_unwritten_element_is_an_early_read():
    cleared = 0
    for seed in range(1500):
        made = Loop(seed, with_data=0.1)
        first, head = nearly_tiling(seed, made.buffers[0]), []
        n = scalars.clamp(scalars.symbol(made.loaded(head, 1)), 0, 4)
        index = counter(n)
        rows = Store(SITE, Window.box(made.buffers[0], [scalars.symbol(index) * 6], [6]), 1)
        starts = [
            (),
            first,
            (If(SITE, scalars.less(n, 2), first),),
            (For(SITE, index, n, (rows,)),),
        ]
        block, written = (*head, *starts[seed % 4], made.loop), collections.defaultdict(set)
        early = early_reads(block, made.buffers)
        for statement, _, elements in run(block, made.memory()):
            if isinstance(statement, Declare):
                written.pop(statement.buffer, None)
            elif isinstance(statement, Store) and statement.mode == "set":
                written[statement.window.buffer].update(elements)
            elif statement.window.buffer in made.buffers and statement not in early:
                cleared += bool(elements)
                assert written[statement.window.buffer].issuperset(elements), seed
    assert cleared > 50


@pytest.mark.parametrize("has_data", [True, False])
def test_counts_are_exact_with_data_and_true_bounds_without(has_data):
    for seed in range(400):
        made = Loop(seed, with_data=0.3, with_state=True)
        program, memory = made.program(), made.memory()
        data = {made.table: np.array(memory[made.table], np.int32)} if has_data else {}
        runs = collections.Counter(event.statement for event in run(program.body, memory))
        found = dict(follow(program.body, dry_run(program, data)))
        for statement in accesses(program.body):
            least, most = found[statement].total() if statement in found else (0, 0)
            assert least <= runs[statement] <= most and (least == most or not has_data), seed


def test_a_sample_of_short_loops_misses_no_iteration():
    for seed in range(300):
        made = Loop(seed, with_data=0.3, with_state=True)
        program, memory = made.program(), made.memory()
        probes = {s: Probe(s.window.valid) for s in accesses(program.body) if isinstance(s, Load)}
        found = collections.Counter()
        data = {made.table: np.array(memory[made.table], np.int32)}
        for visit, times in sample(program, probes, data).visits():
            found[visit.statement] += times
        events = run(program.body, memory)
        assert found == collections.Counter(e.statement for e in events if e.statement in probes), (
            seed
        )
