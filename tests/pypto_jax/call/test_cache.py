"""When a kernel is recorded again, and when it is not."""

import concurrent.futures
import dataclasses
import threading
import types

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pypto_jax as pypto
from pypto_jax._call import cache
from tests.support import python


def ones():
    return np.ones(2, np.float32)


@dataclasses.dataclass
class Mutable:
    scale: float


class Plain:
    scale = 2.0


class Slotted:
    __slots__ = ("scale",)


@pytest.mark.parametrize("make", [lambda: Mutable(0), Plain, Slotted, types.SimpleNamespace])
def test_a_changed_config_is_never_stale(make):
    recordings = []

    @pypto.jit
    def scaled(x, configs):
        recordings.append(None)
        x[:] = x * configs["all"][0].scale

    config = make()
    for scale in (2.0, 3.0, 2.0):
        config.scale = scale
        assert_array_equal(scaled(ones(), {"all": [config]}), [scale, scale])
    assert len(recordings) == 2


@pytest.mark.parametrize("passes_class", [False, True])
def test_class_attributes_count_as_contents(passes_class):
    class Config:
        scale = 2.0

    kernel = pypto.jit(lambda x, config: x * config.scale)
    for Config.scale in (2.0, 5.0):
        assert kernel(ones(), Config if passes_class else Config())[0] == Config.scale


def test_constants_that_compare_equal_are_told_apart():
    kernel = pypto.jit(lambda x, c: (1 / (x * c), type(c).__name__))
    got = [kernel(jnp.ones(1), c) for c in (0.0, -0.0, 1, 1.0, True, 0.0, -0.0)]
    assert [float(value[0]) for value, _ in got] == [np.inf, -np.inf, 1, 1, 1, np.inf, -np.inf]
    assert [name for _, name in got[2:5]] == ["int", "float", "bool"]


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHED_SIGNATURES", 2)
    recorded = []

    @pypto.jit
    def shifted(x, by):
        recorded.append(by)
        x[:] = x + by

    for by in (1, 2, 2, 3, 1):
        shifted(jnp.ones(2), by)
    assert recorded == [1, 2, 3, 1]


def test_arguments_may_be_cyclic_but_not_endlessly_deep():
    kernel = pypto.jit(lambda x, config: x + len(config))
    cycle, deep = [1], []
    cycle.append(cycle)
    assert kernel(ones(), cycle)[0] == 3
    for _ in range(100):
        deep = [deep]
    with pytest.raises(pypto.KernelError, match="`config` nests more than 32 levels"):
        kernel(ones(), deep)


def test_a_failed_recording_leaves_nothing_behind():
    @pypto.jit
    def fragile(x, fails):
        pypto.set_vec_tile_shapes(4)
        for i in pypto.loop(2):
            if i > 0:
                x[:] = x + 1
                if fails:
                    raise KeyError("mine")

    x = ones()
    with pytest.raises(KeyError):
        fragile(x, True)
    assert pypto.get_vec_tile_shapes() == [] and x[0] == 1
    assert_array_equal(pypto.ones(2) + 1, [2, 2])
    assert_array_equal(fragile(x, False), [2, 2])


def test_two_threads_record_at_once():
    meeting = threading.Barrier(2, timeout=60)

    @pypto.jit
    def repeat(x, count):
        pypto.set_vec_tile_shapes(count)
        for _ in pypto.loop(count):
            meeting.wait()
            x[:] = x + pypto.get_vec_tile_shapes()[0]
            meeting.wait()

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda count: repeat(ones(), count)[0], (3, 5)))
    assert results == [10, 26]


PROGRAM = """
import jax, numpy as np, pypto_jax as pypto
from pypto_jax import library
from pypto_jax.kernels.cpu import loader
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events, compile_text = [], loader.compile_text
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
loader.compile_text = lambda *args: events.append("llvm") or compile_text(*args)
q = np.ones((2, 70, 16), np.float32)
assert (np.asarray(library.flash_attention(*map(jax.device_put, (q, +q, +q, -q)))) == 1).all()
print(*(sum(e.endswith(kind) for e in events) for kind in ("cache_misses", "cache_hits", "llvm")))
"""


@pytest.mark.cpu_form
@pytest.mark.long
def test_a_second_process_compiles_nothing_but_what_was_damaged(tmp_path):
    def counts():
        done = python("-c", PROGRAM, JAX_COMPILATION_CACHE_DIR=str(tmp_path))
        assert done.returncode == 0, done.stderr
        return tuple(map(int, done.stdout.split()))

    misses, hits, modules = counts()
    assert misses > 0 and hits == 0 and modules == 2
    entry = next((tmp_path / "pypto_jax").iterdir())
    entry.write_bytes(entry.read_bytes()[:-100])
    assert counts() == (0, misses, 1)
