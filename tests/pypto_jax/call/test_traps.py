"""An index outside its tensor and a zero divisor are errors of every call on CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import library

ROWS = pypto.Tensor([pypto.DYNAMIC, 8], pypto.DT_FP32)
TABLE = np.arange(32, dtype=np.float32).reshape(4, 8)


def pick(x, index, out):
    out[:] = pypto.index_select(x, 0, index)


def pick_free(x: ROWS, index, out):
    out[:] = pypto.index_select(x, 0, index)


def gather(x, index, out):
    out[:] = pypto.gather(x, 0, pypto.expand_clone(pypto.unsqueeze(index, 1), [2, 8]))


def scatter(x, index, out):
    places = pypto.expand_clone(pypto.unsqueeze(index, 1), [2, 8])
    out[:] = pypto.scatter(x, 0, places, 1.0)[0:2]


def add_at(x, index, out):
    out[:] = pypto.index_add(x, 0, index, x[0:2])[0:2]


def put(x, index, out):
    pypto.index_put_(copy := x.clone(), (index,), x[0:2])
    out[:] = copy[0:2]


def update(x, index, out):
    out[:] = pypto.scatter_update(x.clone(), -2, pypto.unsqueeze(index, 0), x[0:2])[0:2]


def page(x, index, out):
    for i in pypto.loop(2):
        out[i : i + 1] = pypto.view(x, [1, 8], [index[i], 0], valid_shape=[1, 8])


def paged(x, index, out):
    tokens, table = pypto.unsqueeze(pypto.arange(2), 0), pypto.unsqueeze(index, 0)
    out[:] = pypto.experimental.gather_in_ub(x, tokens, table, 1, -2)


def place(x, index, out):
    copy = x.clone()
    for i in pypto.loop(2):
        pypto.assemble(x[0:1], [index[i], 0], copy)
    out[:] = copy[0:2]


def divide(x, index, out):
    out[:] = x[0:2] * (7 // (index[1] - 40))


def modulo(x, index, out):
    out[:] = x[0:2] * (7 % (index[1] - 40))


def divide_tensors(x, index, out):
    out[:] = x[0:2] * pypto.unsqueeze(pypto.cast(7 // (index - 40), pypto.DT_FP32), 1)


def stride(x, index, out):
    for _ in pypto.loop(0, 4, 40 - index[1]):
        out[:] = x[0:2]


SAYS = {
    pick: "reads index 40 on axis 0 of `x`, whose length is 4",
    pick_free: "reads index 40 on axis 0 of `x`, whose length is 4",
    gather: "index 40 on axis 0 of `x`",
    scatter: "writes index 40",
    add_at: "writes index 40",
    put: "writes index 40",
    update: "writes row 40",
    page: "starts at index 40 on axis 0 of `x`",
    paged: "reads page 40",
    place: "writes a tile that starts at index 40",
    divide: "divides 7 by zero|scalar by zero",
    modulo: "divides 7 by zero|scalar by zero",
    divide_tensors: "divides an integer by zero",
    stride: "step must not be zero",
}


def arguments(last, convert=np.array):
    return convert(TABLE), convert(np.int32([1, last])), convert(np.zeros((2, 8), np.float32))


def total(kernel):
    return lambda x, index, out: kernel(x, index, out).sum()


def batched(kernel):
    each = jax.vmap(kernel, (None, 0, None))
    return lambda x, index, out: each(x, jnp.stack([index * 0, index]), out)


def in_torch(kernel):
    torch = pytest.importorskip("torch")
    return lambda *arrays: kernel(*map(torch.from_numpy, arrays))


def in_xla(kernel):
    return kernel.with_settings(cpu="xla")


AT_ONCE = {
    "numpy": (lambda kernel: kernel, np.array),
    "jax": (lambda kernel: kernel, jnp.array),
    "eager": (lambda kernel: kernel.eager, np.array),
    "xla": (in_xla, jnp.array),
    "xla on numpy": (in_xla, np.array),
    "torch": (in_torch, np.array),
    "as_torch": (lambda kernel: in_torch(lambda *tensors: kernel.as_torch()(*tensors)), np.array),
}
TRACED = {
    "jit": jax.jit,
    "grad": lambda kernel: jax.jit(jax.grad(total(kernel))),
    "vmap": lambda kernel: jax.jit(batched(kernel)),
    "jacfwd": lambda kernel: jax.jit(jax.jacfwd(total(kernel))),
    "vmap of grad": lambda kernel: jax.jit(batched(jax.grad(total(kernel)))),
    "grad of vmap": lambda kernel: jax.jit(jax.grad(total(batched(kernel)))),
}


def long_unless(is_quick, *values):
    return pytest.param(*values, marks=() if is_quick else pytest.mark.long)


@pytest.mark.parametrize(
    ("body", "way"),
    [
        long_unless(way == "numpy", body, way)
        for body in SAYS
        for way in AT_ONCE
        if way in ("numpy", "eager", "xla") or body in (pick_free, page)
    ],
)
def test_a_first_and_a_warm_call_raise(body, way):
    wrap, convert = AT_ONCE[way]
    call = wrap(pypto.jit(body))
    for _ in range(2):
        with pytest.raises(pypto.KernelError, match=SAYS[body]) as caught:
            call(*arguments(40, convert))
        assert caught.value.where.file == __file__
        assert caught.value.where.line > body.__code__.co_firstlineno
        result = call(*arguments(3, convert))
    if body in (pick, pick_free, gather, page, paged):
        np.testing.assert_array_equal(result, TABLE[[1, 3]])


@pytest.mark.parametrize(
    ("body", "cpu", "way"),
    [
        long_unless((body, cpu, way) == (page, "auto", "jit"), body, cpu, way)
        for body, cpu in ((pick_free, "auto"), (page, "auto"), (page, "xla"))
        for way in TRACED
    ],
)
def test_a_traced_call_raises(body, cpu, way):
    call = TRACED[way](pypto.jit(body).with_settings(cpu=cpu))
    reference = TRACED[way](lambda x, index, out: x[index])
    for _ in range(2):
        with pytest.raises(Exception, match=SAYS[body]):
            jax.block_until_ready(call(*arguments(40, jnp.array)))
        good = arguments(3, jnp.array)
        np.testing.assert_array_equal(call(*good), reference(*good))


@pytest.mark.long
@pytest.mark.parametrize("body", SAYS)
def test_a_checked_run_finds_the_same_once(body):
    findings = pypto.jit(body).findings(*arguments(40))
    assert len([f for f in findings if f.is_error and f.kind != "unwritten"]) == 1


@pytest.mark.parametrize(("index", "says"), [(-1, "-1 on"), (2**40, "2147483646 or beyond")])
def test_negative_and_huge_indices(index, says):
    with pytest.raises(pypto.KernelError, match=f"index {says}"):
        pypto.jit(pick)(TABLE, np.int64([index, 1]), np.zeros((2, 8), np.float32))


@pytest.mark.cpu_form
def test_the_error_says_what_was_written_and_donation_stays():
    kernel = pypto.jit(page)
    x, index, out = arguments(40)
    with pytest.raises(pypto.KernelError, match="ran to its end, and wrote `out`"):
        kernel(x, index, out)
    np.testing.assert_array_equal(out[0], TABLE[1])
    x, index, out = arguments(40, jnp.array)
    with pytest.raises(pypto.KernelError, match="wrote the donated `out`"):
        kernel(x, index, out)
    assert out.is_deleted()


@pytest.mark.parametrize("cpu", ["auto", "xla"])
def test_an_export_keeps_jaxs_rule(cpu):
    function = jax.jit(pypto.jit(pick).with_settings(cpu=cpu))
    assert not jax.make_jaxpr(function)(*arguments(40, jnp.array)).effects
    saved = jax.export.export(function)(*arguments(40, jnp.array)).serialize()
    result = jax.export.deserialize(saved).call(*arguments(40, jnp.array))
    np.testing.assert_array_equal(result, TABLE[[1, 3]])


def test_padding_and_untaken_code_do_not_raise():
    @pypto.jit
    def careful(x, index, out):
        first = pypto.view(index, [2], [0], valid_shape=[1])
        out[0:2] = pypto.index_select(x, 0, first) * (6 // index[1] if index[1] != 0 else 1)
        pypto.assemble(pypto.view(x, [1, 8], [99, 0], valid_shape=[0, 8]), [99, 0], out)
        pypto.scatter_update(out, -2, pypto.full([1, 1], -1, pypto.DT_INT32), x[0:1])
        if index[1] != 0 and 80 // index[1] < 0:
            out[1:2] = x[index[1] : index[1] + 1]

    for last, factor in ((0, 1), (40, 0)):
        np.testing.assert_array_equal(careful(*arguments(last)), [TABLE[1] * factor, [0] * 8])


def test_only_what_may_fail_is_tested():
    @pypto.jit
    def double(x: ROWS, out: ROWS):
        for row in pypto.loop(0, x.shape[0], 4):
            out[row:, 0:] = pypto.view(x, [4, 8], [row, 0]) * 2

    def tested(kernel, *arrays):
        return [text for label, text in kernel.explain(*arrays).facts if label == "tested"]

    x = np.ones((10, 8), np.float32)
    assert not tested(double, x, x.copy())
    assert "index_select" in tested(pypto.jit(pick), *arguments(3))[0]
    with pytest.raises(pypto.KernelError, match="index 8 on axis 0 of `out`, whose length is 6"):
        double(x, x[:6].copy())


@pytest.mark.long
@pytest.mark.cpu_form
def test_threads_report_one_true_failure():
    table, out = np.ones((64, 256), np.float32), np.zeros((8192, 256), np.float32)
    tokens = np.zeros(8192, np.int32)
    arrays = tokens, table, np.ones((8192, 256), np.float32), 0, out
    assert "shared among threads" in str(library.embed.explain(*arrays))
    tokens[[100, 8000]] = 70, -5
    with pytest.raises(pypto.KernelError, match="index (70|-5) on axis 0 of `table`") as caught:
        library.embed(*arrays)
    assert "`out`" in str(caught.value)
