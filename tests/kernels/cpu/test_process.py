"""Native code and the process around it: XLA's interface and its pool, Ctrl-C, and forks."""

import shutil
import subprocess

import jax
import pytest

from pypto_jax.kernels.cpu import runtime
from tests.kernels.cpu.native import needs_native
from tests.support import python

pytestmark = [needs_native, pytest.mark.cpu_form]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_layouts_are_those_of_xlas_header():
    lines = ['#include "xla/ffi/api/c_api.h"']
    for name, offset in runtime.Xla.__members__.items():
        structure, field = name.split("__")
        lines.append(
            f'static_assert(offsetof(XLA_FFI_{structure}, {field}) == {offset:d}, "{name}");'
        )
    lines += [
        f"static_assert(XLA_FFI_API_MAJOR == {runtime._API_VERSION[0]});",
        f"static_assert(XLA_FFI_API_MINOR >= {runtime._API_VERSION[1]});",
        f"static_assert(XLA_FFI_Extension_Metadata == {runtime._METADATA_EXTENSION});",
        f"static_assert(XLA_FFI_ExecutionStage_EXECUTE == {runtime._EXECUTE});",
        f"static_assert(XLA_FFI_Error_Code_CANCELLED == {runtime._CANCELLED});",
        "static_assert(offsetof(XLA_FFI_ThreadPool_Schedule_Args, data) == 32);",
        "static_assert(offsetof(XLA_FFI_ThreadPool_NumThreads_Args, num_threads) == 24);",
        "static_assert(offsetof(XLA_FFI_Error_Create_Args, errc) == 24);",
    ]
    command = [
        "cc",
        "-x",
        "c++",
        "-fsyntax-only",
        "-fpermissive",
        f"-I{jax.ffi.include_dir()}",
        "-",
    ]
    done = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


PRELUDE = """
import os, signal, threading, time
import jax, jax.numpy as jnp, numpy as np
import pypto_jax as pypto

@pypto.jit
def spin(count, x):
    for row in pypto.loop(x.shape[0]):
        for _ in pypto.loop(count[0]):
            for _ in pypto.loop(count[0]):
                x[row : row + 1] = x[row : row + 1] * 0.5 + 1.0

def run(array, count):
    return np.asarray(spin(array([count], np.int32), array(np.zeros((4, 256), np.float32))))
"""

CTRL_C = """
def press_soon():
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()

for array in (np.array, jnp.array):
    run(array, 1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # As a notebook does for each cell.
    press_soon()
    try:
        run(array, 2**31 - 1)
        time.sleep(60)
    except KeyboardInterrupt:
        print(run(array, 1).mean())

# A program that handles the signal itself keeps its kernel.
signal.signal(signal.SIGINT, lambda *_: print("handled"))
press_soon()
end = time.monotonic() + 0.6
while time.monotonic() < end:
    assert run(np.array, 1000).mean() == 2
"""


def test_ctrl_c_stops_an_endless_kernel_and_the_next_call_works():
    done = python("-c", PRELUDE + CTRL_C)
    assert (done.returncode, done.stdout.split()) == (0, ["1.0", "1.0", "handled"]), done.stderr


LATE_NEWS = """
signal.signal(signal.SIGINT, signal.default_int_handler)
run(np.array, 1)
getsignal, heard = signal.getsignal, threading.Event()

def late(number):
    time.sleep(0.1)
    threading.Timer(0.1, heard.set).start()
    return getsignal(number)

signal.getsignal = late
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    while not heard.is_set():
        assert run(np.array, 1000).mean() == 2
    print("whole")
"""


@pytest.mark.long
def test_a_ctrl_c_never_stops_a_call_that_began_after_it():
    done = python("-c", PRELUDE + LATE_NEWS)
    assert (done.returncode, done.stdout.split()) == (0, ["whole"]), done.stderr


FORK_AND_POOLS = """
import dataclasses
from pypto_jax.kernels import plan

host = dataclasses.replace(plan.this_processor(), threads=5)
plan.this_processor = lambda: host
arrays = jnp.array([100], np.int32), jnp.zeros((4, 256))
kept = spin.with_settings(donate=False)
assert all(kept(*arrays).mean() == 2 for _ in range(20)) and run(np.array, 100).mean() == 2
if not (child := os.fork()):
    for call in (lambda: kept(*arrays), lambda: run(np.array, 1)):
        try:
            call()
        except pypto.KernelError as error:
            print("spawn" in str(error), flush=True)
    os._exit(0)
os.waitpid(child, 0)
print(run(np.array, 1).mean())
"""


@pytest.mark.parametrize("pool", ["1", "7"])
@pytest.mark.long
def test_any_size_of_pool_and_a_forked_child(pool):
    done = python("-W", "ignore", "-c", PRELUDE + FORK_AND_POOLS, PJRT_NPROC=pool, NPROC=pool)
    assert (done.returncode, done.stdout.split()) == (0, ["True", "True", "1.0"]), done.stderr


FORK_AFTER_EAGER = """
spin.eager(np.int32([1]), np.zeros((4, 256), np.float32))
if not (child := os.fork()):
    signal.alarm(20)
    arrays = np.int32([1]), np.zeros((4, 256), np.float32)
    for call in (spin, spin.eager, spin.check, lambda *_: pypto.ones(2)):
        try:
            call(*arrays)
        except pypto.KernelError as error:
            print("spawn" in str(error), flush=True)
    os._exit(0)
os.waitpid(child, 0)
"""


@pytest.mark.long
def test_a_child_forked_after_an_eager_run_is_refused_and_does_not_hang():
    done = python("-W", "ignore", "-c", PRELUDE + FORK_AFTER_EAGER)
    assert done.stdout.split() == ["True"] * 4, done.stderr
