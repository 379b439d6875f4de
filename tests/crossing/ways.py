"""The ways to ask a kernel a question. Each asserts the one answer that all must give."""

import contextlib
import functools
import time
from dataclasses import dataclass
from unittest import mock

import jax
import jax.numpy as jnp
import llvmlite.binding
import numpy as np
import pytest

from pypto_jax import KernelError
from tests.crossing.kernels import KERNELS, WIDTH

# Shorter than a tile, ragged, and more than any kernel treats as short.
LENGTHS = (12, 3, 50)
CHIP = "Ascend910B1"
SMALLEST_NORMAL = np.finfo(np.float32).tiny


def _torch():
    return pytest.importorskip("torch")


def _strided(x):
    """The same values, with the axes' order swapped in memory, and gaps."""
    view = np.zeros((x.shape[1], 2 * x.shape[0]), x.dtype).T[::2]
    view[:] = x
    return view


ARRAYS = {
    "numpy": np.array,
    "numpy strided": _strided,
    "jax": jnp.array,
    "torch": lambda x: _torch().from_numpy(x.copy()),
    "torch strided": lambda x: _torch().from_numpy(_strided(x)),
}


def as_numpy(results):
    return [np.array(x.detach().numpy() if hasattr(x, "detach") else x) for x in results]


@dataclass
class Trial:
    """One kernel, and one kind of array to call it with."""

    kernel_name: str
    results: str
    arrays: str
    is_free: bool
    seed: int

    def __post_init__(self):
        self.case, self._kernels = KERNELS[self.kernel_name], {}
        self.count = 2 if self.results.startswith("two") else 1
        self.lengths = LENGTHS if self.is_free else LENGTHS[self.seed % 3 :][:1]

    def kernel(self, rows):
        key = None if self.is_free else rows
        if key not in self._kernels:
            self._kernels[key] = self.case.build(self.seed, self.results, key)
        return self._kernels[key]

    def data(self, rows, is_smooth=False):
        """Unless `is_smooth`, `x` has a row of subnormals and a NaN."""
        rng = np.random.default_rng([self.seed, rows])
        x, w = (rng.standard_normal((n, WIDTH), np.float32) for n in (rows, WIDTH))
        if not is_smooth:
            x[0], x[1, 3] = x[0] * np.float32(1e-39), np.nan
        return x, w

    def operands(self, x, w):
        outs = [np.zeros_like(x)] * (self.count if self.results.endswith("written") else 0)
        return [ARRAYS[self.arrays](array) for array in (x, w, *outs)]

    def ask(self, method, x, w, *outs, **options):
        args, kwargs = self.case.arguments(x, w, outs)
        return method(*args, **kwargs, **options)

    def function(self, method):
        """`method` of a kernel, as a function from operands to a tuple of results."""
        arguments, count = self.case.arguments, self.count

        def call(x, w, *outs):
            args, kwargs = arguments(x, w, outs)
            results = method(*args, **kwargs)
            return tuple(results) if count > 1 else (results,)

        return call

    def expected(self, x, w):
        return [self.case.reference(self.seed, x, w), -x][: self.count]

    def assert_right(self, got, x, w, flushes=False):
        """With `flushes`, XLA computed the results, and it takes subnormals for zero."""
        for result, wanted in zip(as_numpy(got), self.expected(x, w), strict=True):
            if not self.case.is_exact:
                np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-5)
            else:
                normal = ~(np.abs(x) < SMALLEST_NORMAL) if flushes else ...
                np.testing.assert_array_equal(result[normal], wanted[normal], strict=True)

    def assert_gradients(self, gradients, x, w, weights):
        """Of the weighted sum of the results, against NumPy's central difference in float64."""
        rng, step = np.random.default_rng(0), 1e-6
        dx, dw = rng.standard_normal(x.shape), rng.standard_normal(w.shape)
        up, down = (sum(self.expected(x + h * dx, w + h * dw)) for h in (step, -step))
        terms = (up - down) * weights / (2 * step)
        got = sum((g * d).sum() for g, d in zip(as_numpy(gradients), (dx, dw), strict=True))
        np.testing.assert_allclose(got, terms.sum(), atol=1e-4 * (1 + np.abs(terms).sum()))


@dataclass(frozen=True)
class Way:
    check: object
    arrays: tuple  # The libraries whose arrays it takes.
    applies: object


WAYS = {}


def way(*arrays, applies=lambda case: True):
    def register(check):
        WAYS[check.__name__] = Way(check, arrays or ("numpy", "jax", "torch"), applies)
        return check

    return register


def _values(trial, prepare, flushes=False, in_place=False):
    """Call `prepare(kernel)` at each length."""
    prepare = functools.cache(prepare)
    for rows in trial.lengths:
        x, w = trial.data(rows)
        operands = trial.operands(x, w)
        trial.assert_right(prepare(trial.kernel(rows))(*operands), x, w, flushes)
        if in_place and operands[2:] and trial.arrays != "jax":
            trial.assert_right(operands[2:], x, w, flushes)
        np.testing.assert_array_equal(as_numpy(operands[:1])[0], x)


@way()
def plain(trial):
    _values(trial, trial.function, in_place=True)


@way()
def thousandth_call(trial):
    """The bits depend neither on how often a kernel has run, nor on how long."""
    x, w = trial.data(rows := trial.lengths[-1])
    call, operands = trial.function(trial.kernel(rows)), trial.operands(x, w)
    first = as_numpy(results := call(*operands))
    trial.assert_right(first, x, w)
    calls, end = 0, time.perf_counter() + 0.7 * trial.is_free
    while (calls := calls + 1) < 1000 or time.perf_counter() < end:
        operands[2:] = results[: len(operands) - 2]
        results = jax.block_until_ready(call(*operands))
    for a, b in zip(first, as_numpy(results), strict=True):
        np.testing.assert_array_equal(a, b)


@way()
def checked(trial):
    _values(trial, lambda kernel: trial.function(kernel.check), in_place=True)


@way(applies=lambda case: not case.is_tik)
def eager(trial):
    trial.lengths = trial.lengths[:1]
    _values(trial, lambda kernel: trial.function(kernel.eager), flushes=True, in_place=True)


@way("jax")
def jit(trial):
    _values(trial, lambda kernel: jax.jit(trial.function(kernel)))


@way("jax")
def vmap(trial):
    x, w = trial.data(rows := trial.lengths[-1])
    batch = map(jnp.stack, zip(trial.operands(x, w), trial.operands(-x, -w), strict=True))
    results = jax.vmap(trial.function(trial.kernel(rows)))(*batch)
    trial.assert_right([np.asarray(each)[0] for each in results], x, w)
    trial.assert_right([np.asarray(each)[1] for each in results], -x, -w)


@way("jax")
def grad(trial):
    for rows in trial.lengths[:2]:
        x, w = trial.data(rows, is_smooth=True)
        call, weights = trial.function(trial.kernel(rows)), np.cos(x)
        operands = trial.operands(x, w)
        results, pullback = jax.vjp(call, *operands)
        trial.assert_right(results, x, w)
        trial.assert_gradients(pullback((jnp.asarray(weights),) * trial.count)[:2], x, w, weights)


@way("jax")
def jax_export(trial):
    x, w = trial.data(rows := trial.lengths[-1])
    operands = trial.operands(x, w)
    saved = jax.export.export(jax.jit(trial.function(trial.kernel(rows))))(*operands).serialize()
    trial.assert_right(jax.export.deserialize(saved).call(*operands), x, w, flushes=True)


@way("jax")
def jax_export_of_any_length(trial):
    """It works, or the refusal is ours."""
    x, w = trial.data(rows := trial.lengths[-1])
    operands, shape = trial.operands(x, w), jax.export.symbolic_shape(f"rows, {WIDTH}")
    types = [jax.ShapeDtypeStruct(shape, np.float32)] * len(operands)
    types[1] = operands[1]
    try:
        exported = jax.export.export(jax.jit(trial.function(trial.kernel(rows))))(*types)
    except KernelError as refusal:
        assert "symbolic" in str(refusal)
    else:
        trial.assert_right(exported.call(*operands), x, w, flushes=True)


@way("jax")
def debug_nans(trial):
    """JAX's error, on a first call and on a warm one, and only where there is a NaN."""
    call = trial.function(trial.kernel(rows := trial.lengths[-1]))
    for is_smooth in (False, True, True, False):
        x, w = trial.data(rows, is_smooth)
        operands, has_nan = trial.operands(x, w), np.isnan(trial.expected(x, w)).any()
        if has_nan:
            with jax.debug_nans(True), pytest.raises(FloatingPointError):
                call(*operands)
        elif is_smooth:
            with jax.debug_nans(True):
                trial.assert_right(call(*operands), x, w)


@way("torch")
def as_torch(trial):
    _values(trial, lambda kernel: trial.function(kernel.as_torch()))


def _backward(trial, call, rows):
    x, w = trial.data(rows, is_smooth=True)
    operands, weights = trial.operands(x, w), np.cos(x)
    leaves = [operand.requires_grad_() for operand in operands[:2]]
    loss = (sum(call(*operands)) * _torch().from_numpy(weights)).sum()
    gradients = _torch().autograd.grad(loss, leaves, materialize_grads=True)
    trial.assert_gradients(gradients, x, w, weights)


@way("torch")
def torch_backward(trial):
    for rows in trial.lengths[:2]:
        _backward(trial, trial.function(trial.kernel(rows).as_torch()), rows)


def _compiled(function, backend="aot_eager", **options):
    _torch().compiler.reset()
    return _torch().compile(function, backend=backend, **options)


@way("torch")
def torch_compile(trial):
    trial.lengths = trial.lengths[:2]
    _values(trial, lambda kernel: _compiled(trial.function(kernel)), in_place=True)


@way("torch", applies=lambda case: case.stays_free and not case.is_tik)
def torch_compile_once(trial):
    """With symbolic sizes, one graph serves every length."""
    graphs, trial.lengths = [], (41, 50, 47) if trial.is_free else trial.lengths

    def prepare(kernel):
        function = trial.function(kernel.as_torch() if trial.seed % 2 else kernel)
        return _compiled(
            function, lambda graph, _: graphs.append(graph) or graph, dynamic=True, fullgraph=True
        )

    _values(trial, prepare)
    assert len(graphs) == 1


@way("torch")
def torch_export(trial):
    torch, rows = _torch(), trial.lengths[-1]
    call, (x, w) = trial.function(trial.kernel(rows).as_torch()), trial.data(rows)

    class Model(torch.nn.Module):
        def forward(self, *operands):
            return call(*operands)

    exported = torch.export.export(Model(), tuple(trial.operands(x, w)))
    trial.assert_right(exported.module()(*trial.operands(x, w)), x, w)


@contextlib.contextmanager
def _compiling_nothing():
    refuse = mock.Mock(side_effect=AssertionError("LLVM was given new code"))
    with mock.patch.object(llvmlite.binding, "parse_assembly", refuse):
        yield


@way(applies=lambda case: case.stays_free)
def new_length(trial):
    """It compiles nothing. With fixed sizes, the same length again does not."""
    for rows, context in (
        (41, contextlib.nullcontext),
        (41 + 9 * trial.is_free, _compiling_nothing),
    ):
        x, w = trial.data(rows)
        with context():
            trial.assert_right(trial.function(trial.kernel(rows))(*trial.operands(x, w)), x, w)


@way("torch", applies=lambda case: case.stays_free)
def new_length_backward(trial):
    call = trial.function(trial.kernel(41).as_torch())
    _backward(trial, call, 41)
    with _compiling_nothing():
        _backward(trial, call, 41 + 9 * trial.is_free)


def _as_for_a_new_kernel(trial, answer, rows=200):
    """What a kernel says after other calls is what a new one with fixed sizes says.

    A TIK program's fixed sizes are constants in its text, so it is compared with itself.
    """
    for length in trial.lengths[:1] if trial.is_free else [rows]:
        trial.function(trial.kernel(length))(*trial.operands(*trial.data(length)))
    is_free = trial.is_free and trial.case.is_tik
    new = Trial(trial.kernel_name, trial.results, "numpy", is_free, trial.seed)
    x, w = trial.data(rows)
    operands = trial.operands(x, w)
    expected = answer(new.kernel(rows), new.operands(x, w))
    np.testing.assert_equal(answer(trial.kernel(rows), operands), expected)
    assert not any(out.any() for out in as_numpy(operands[2:]))


@way()
def estimate(trial):
    def answer(kernel, operands):
        found = trial.ask(kernel.estimate, *operands, chip=CHIP)
        return found.microseconds, found.cores, found.peaks, found.fits

    _as_for_a_new_kernel(trial, answer)


@way(applies=lambda case: not case.is_tik)
def tune(trial):
    def answer(kernel, operands):
        candidates = trial.ask(kernel.tune, *operands, chip=CHIP)
        return [(each.label, each.microseconds, each.reason) for each in candidates]

    _as_for_a_new_kernel(trial, answer)


@way()
def findings(trial):
    def answer(kernel, operands):
        return [
            (each.kind, each.cause, each.where) for each in trial.ask(kernel.findings, *operands)
        ]

    _as_for_a_new_kernel(trial, answer)


@way()
def explain(trial):
    def answer(kernel, operands):
        platform = ("cpu", "gpu", "tpu")[trial.seed % 3]
        plan = trial.ask(kernel.explain, *operands, platform=platform)
        return plan.path, plan.backend, plan.grid, plan.block, plan.tile

    _as_for_a_new_kernel(trial, answer)
