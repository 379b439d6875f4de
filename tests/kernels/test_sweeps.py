"""Wide sweeps: each form equals the CPU path or NumPy, and its real compiler takes it."""

import itertools
import random

import jax
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax._call import functions
from pypto_jax._ops.declare import OPS
from pypto_jax.kernels.plan import plan
from tests.kernels.cases import optimised
from tests.kernels.compilers import compile_where_installed
from tests.kernels.instruction_calls import PAIRS, one_call
from tests.platforms import has_status
from tests.pypto_jax.ops.cases import CASES
from tests.pypto_jax.ops.harness import Trial, is_float, wild
from tests.pypto_jax.ops.test_against_numpy import dtypes_of

pytestmark = pytest.mark.slow
both_platforms = pytest.mark.parametrize("platform", ["tpu", "gpu"])
BATCH = 20
# The ops with a case that is plain XLA in every dtype.
LEFT_TO_XLA = {
    "gpu": """
        argsort cumprod fmod gather gcd index_add_ index_add__ub index_put_ index_select
        interleave one_hot pack prod scatter scatter_ scatter_update topk unpack
    """,
    "tpu": """
        argsort cumprod deinterleave fmod gather gathermask gcd index_add_ index_add__ub
        index_put_ index_select interleave one_hot pack permute prod reshape scatter scatter_
        scatter_update topk transpose unpack
    """,
}


def run_alone(trial):
    extents = []

    @pypto.jit
    def kernel(tensors):
        results = trial.run(tensors, 0)
        extents.extend(valid for _, valid in results)
        return [result for result, _ in results]

    trial.check(list(zip(kernel(trial.padded), extents, strict=True)))


@both_platforms
@pytest.mark.parametrize("start", range(0, len(CASES), BATCH))
def test_every_op_in_every_dtype(monkeypatch, platform, start):
    programs, plans = [], []

    def interpreted(program, _, **options):
        if has_status(program):
            return plan(program, "cpu", **options | {"cpu": "xla"})
        programs.append(program)
        plans.append(plan(program, platform, interpret=True))
        return plans[-1]

    monkeypatch.setattr(functions, "plan", interpreted)
    for number, case in enumerate(CASES[start : start + BATCH]):
        plans.clear()
        functions.forget_shared_code()
        for k, dtype in enumerate(dtypes_of(case), number):
            run_alone(Trial(case, dtype, seed=1, is_tail=k % 2 == 0))
        kernels = sum(len(chosen.launches) for chosen in plans)
        assert kernels or case.name in LEFT_TO_XLA[platform].split(), f"no Pallas kernel ran {case}"
    compile_where_installed(platform, programs)


def is_alike(got, want):
    """Equal, but for the last place of a float and the order of an fp32 sum."""
    if not is_float(got.dtype):
        return np.array_equal(got, want)
    step = float(jax.numpy.finfo(got.dtype).eps)
    return np.allclose(got.astype(float), want.astype(float), 2 * step, 3e-5, equal_nan=True)


def assert_like_cpu(platform, kernel, *args):
    """The interpreted form equals the CPU's. Returns the optimised Program."""
    program = optimised(kernel, *args)
    arrays = [arg for arg in args if isinstance(arg, np.ndarray)]
    buffers = (*program.recorded.parameters, *program.recorded.outputs)
    with jax.enable_x64(any(buffer.dtype.itemsize == 8 for buffer in buffers)):
        got, want = (jax.jit(plan(program, p, True).run)(*arrays) for p in (platform, "cpu"))
    assert all(map(is_alike, map(np.asarray, got), map(np.asarray, want))), program.recorded.name
    return program


@both_platforms
@pytest.mark.parametrize("start", range(0, len(PAIRS), 2 * BATCH))
def test_every_instruction_in_every_dtype(platform, start):
    calls = (one_call(*pair) for pair in PAIRS[start : start + 2 * BATCH])
    programs = [assert_like_cpu(platform, kernel, *arrays) for kernel, arrays in calls]
    compile_where_installed(platform, programs)


def random_step(draw, x):
    """One op that is exact on small integers, so that every form must agree to the bit."""
    shape = [int(size) for size in x.shape]
    axis = draw.randrange(len(shape))
    cut = draw.randint(0, shape[axis] - 1)
    before = (slice(None),) * axis
    steps = [
        lambda: x + x,
        lambda: pypto.where(pypto.gt(x, 0), x, 1),
        lambda: x - pypto.amax(x, axis, True),
        lambda: pypto.amin(x, axis, len(shape) == 1 or draw.random() < 0.5),
        lambda: pypto.minimum(x, pypto.amax(x, axis, True)[(*before, slice(0, 1))]),
        lambda: pypto.neg(x)[(*before, slice(cut, None))],
        lambda: pypto.concat([x, pypto.abs(x)], axis),
        lambda: pypto.transpose(x, axis, draw.randrange(len(shape))) if len(shape) > 1 else x,
        lambda: pypto.unsqueeze(x, axis) if len(shape) < 4 else x,
        lambda: pypto.reshape(x, [shape[0] * shape[1], *shape[2:]]) if len(shape) > 1 else x,
        lambda: pypto.cast(x, draw.choice([pypto.DT_FP32, pypto.DT_INT32, pypto.DT_FP16])),
    ]
    return draw.choice(steps)()


def random_kernel(seed):
    draw = random.Random(seed)
    sizes = ([1, 2, 3], [1, 2, 5], [1, 3, 8, 20, 64, 130], [1, 7, 64, 128, 200, 512, 1100])
    shape = [draw.choice(options) for options in sizes[-draw.randint(1, 4) :]]
    dtype = draw.choice(["float32", "float16", "bfloat16", "int32", "int16", "int8"])
    x = np.random.default_rng(seed).integers(-5, 6, shape).astype(jax.numpy.dtype(dtype))
    axis = draw.randrange(len(shape))
    tile = [draw.choice([1, 3, 8, 48, 128]) if k == axis else size for k, size in enumerate(shape)]

    @pypto.jit
    def straight(x):
        pypto.set_vec_tile_shapes(*tile)
        for _ in range(draw.randint(1, 4)):
            x = random_step(draw, x + 1)
        return x + 1

    @pypto.jit
    def looped(x):
        gap, first = draw.choice([0, 0, 1, -1]), draw.choice([0, 0, 2])
        for at in pypto.loop(first, shape[axis], max(tile[axis] + gap, 1)):
            offsets = [at if k == axis else 0 for k in range(len(shape))]
            part = pypto.view(x, tile, offsets)
            pypto.assemble(pypto.maximum(pypto.amin(part, axis, True) + 3, part), offsets, x)

    return (looped if seed % 3 == 0 else straight), x


@both_platforms
@pytest.mark.parametrize("start", range(0, 15 * BATCH, BATCH))
def test_generated_kernels(platform, start):
    programs = []
    for seed in range(start, start + BATCH):
        kernel, x = random_kernel(seed)
        programs.append(optimised(kernel, x))
        got, want = (jax.jit(plan(programs[-1], p, True).run)(x) for p in (platform, "cpu"))
        np.testing.assert_array_equal(got[0], want[0], f"seed {seed}", strict=True)
    compile_where_installed(platform, programs)


@pypto.jit
def cast_to(x, dtype, mode, saturation):
    return pypto.cast(x, dtype, mode, saturation)


@both_platforms
@pytest.mark.parametrize("source", OPS["cast"].dtypes, ids=str)
def test_every_cast(platform, source):
    x = wild(np.random.default_rng(0), (9, 40), source.dtype)
    options = itertools.cycle(itertools.product(pypto.CastMode, pypto.SaturationMode))
    programs = [
        assert_like_cpu(platform, cast_to, x, target, *next(options))
        for target in OPS["cast"].dtypes
        for _ in range(1 + 2 * (source == pypto.DT_FP32))
    ]
    compile_where_installed(platform, programs)


@pypto.jit
def scaled_square(x, dtype):
    elements, scales = pypto.quant_mx(x, dtype)
    return pypto.scaled_mm(
        elements, elements, x.dtype, scales, scales, b_trans=True, scale_b_trans=True
    )


@pypto.jit
def noisy(x, draw):
    return x + draw(x.shape, [7], [0, 1], [3], x.dtype)


@both_platforms
@pytest.mark.parametrize("dtype", OPS["quant_mx"].dtypes, ids=str)
def test_the_ops_with_no_case(platform, dtype):
    x = np.random.default_rng(0).integers(-4, 5, (16, 128)).astype(dtype.dtype)
    calls = [(scaled_square, kind) for kind in (*OPS["scaled_mm"].dtypes, pypto.DT_FP4_E2M1X2)]
    calls += [(noisy, pypto.uniform), (noisy, pypto.normal)]
    programs = [assert_like_cpu(platform, kernel, x, option) for kernel, option in calls]
    compile_where_installed(platform, programs)
