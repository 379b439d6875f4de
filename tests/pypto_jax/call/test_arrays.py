"""Each kind of array as an argument, and what a call returns."""

import tracemalloc

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pypto_jax as pypto
from tests.support import counting, python


@pypto.jit
def add_to(y, x):
    y[:] = y + x


@pypto.jit
def first_row(out, x):
    out[0:1] = x[0:1] * 2


# Small host arrays go straight to JAX, and large ones through kept buffers.
SIZES = pytest.mark.parametrize("rows", [4, 512])


@SIZES
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int64])
def test_numpy_arrays_change_in_place(rows, dtype):
    step = 2**40 if dtype == np.int64 else 1
    y, x = np.ones((rows, 128), dtype), np.full((rows, 128), step, dtype)
    assert add_to(y, x) is y and add_to(y, x) is y
    assert_array_equal(y, np.full((rows, 128), 1 + 2 * step, dtype))


@SIZES
def test_non_contiguous_views_change_only_their_own_elements(rows):
    base, x = counting(rows, 256), counting(128, rows).T
    expected = base.copy()
    expected[::-1, ::2] += x
    add_to(base[::-1, ::2], x)
    assert_array_equal(base, expected)


@SIZES
def test_unwritten_elements_keep_their_values(rows):
    first_row(np.full((rows, 128), 9, np.float32), counting(rows, 128))
    out = first_row(np.full((rows, 128), 7, np.float32), counting(rows, 128))
    assert_array_equal(out[0], 2 * np.arange(128))
    assert (out[1:] == 7).all()


@SIZES
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_torch_tensors_change_in_place(rows, dtype):
    torch = pytest.importorskip("torch")
    y = torch.ones(128, rows, dtype=getattr(torch, dtype)).T
    x = torch.full((rows, 128), 2.0, dtype=y.dtype, requires_grad=True)
    assert add_to(y, x) is y
    assert (y == 3).all() and (x == 2).all()


def test_from_torch_shares_storage():
    torch = pytest.importorskip("torch")
    data = torch.ones(2, 4)
    tensor = pypto.from_torch(data, "y", dynamic_axis=[0])
    assert add_to(tensor, torch.ones(2, 4)) is tensor
    data += 1
    tensor.axpy_(tensor)
    assert (data == 6).all() and tensor.name == "y" and tensor.shape[0].min(1) == 1
    bits = pypto.from_torch(torch.ones(1), dtype=pypto.DT_INT32)
    assert_array_equal(bits, [0x3F800000])
    with pytest.raises(pypto.KernelError, match="not contiguous"):
        pypto.from_torch(data.T)


def test_torch_is_not_imported_unless_it_is_used():
    code = "import sys, numpy, pypto_jax as p; p.from_numpy(numpy.ones(1, 'f')) + 1"
    assert python("-c", f"{code}; print('torch' in sys.modules)").stdout.strip() == "False"


def test_refs_change_in_place_inside_and_outside_jit():
    ref, x = jax.new_ref(jnp.ones(4)), jnp.arange(4.0)
    assert add_to(ref, x) is ref
    jax.jit(lambda ref: (add_to(ref, x), None)[1])(ref)
    assert_array_equal(ref[...], [1, 3, 5, 7])


def test_a_shape_struct_is_a_zeroed_output():
    out = first_row(jax.ShapeDtypeStruct((2, 2), np.float32), jnp.ones((2, 2)))
    assert_array_equal(out, [[2, 2], [0, 0]])


def test_donation_can_be_switched_off():
    @pypto.jit(donate=False)
    def keep(y):
        y[:] = y + 1

    y = jnp.zeros(3)
    for _ in range(2):
        assert_array_equal(keep(y), [1, 1, 1])
        assert_array_equal(add_to.with_settings(donate=False)(y, jnp.ones(3)), [1, 1, 1])
    assert_array_equal(y, [0, 0, 0])


def test_written_arguments_come_back_in_signature_order():
    @pypto.jit
    def swap(a, unused, b):
        old = pypto.clone(b)
        b[:] = a
        a[:] = old

    a, b = swap(jnp.zeros(2), jnp.zeros(2), b=jnp.ones(2))
    assert_array_equal([a, b], [[1, 1], [0, 0]])


def test_a_return_value_may_not_lose_a_written_jax_array():
    @pypto.jit
    def total(y):
        y[:] = y + 1
        return {"sum": pypto.sum(y, 0), "label": "total"}

    data = np.ones(3, np.float32)
    result = total(data)
    assert (result["sum"][0], result["label"], data[0]) == (6, "total", 2)
    y = jnp.ones(3)
    with pytest.raises(pypto.KernelError, match="writes `y`, but returns something else"):
        total(y)
    assert not y.is_deleted()


@pytest.mark.parametrize("convert", [np.array, jnp.array])
def test_one_array_passed_twice_is_one_buffer(convert):
    @pypto.jit
    def running_sum(src, dst):
        for i in pypto.loop(1, 4):
            dst[i : i + 1] = src[i - 1 : i] + src[i : i + 1]

    assert_array_equal(running_sum(*[convert(np.ones(4, np.float32)) for _ in "ab"]), [1, 2, 2, 2])
    data = convert(np.ones(4, np.float32))
    assert_array_equal(running_sum(data, data), [1, 2, 3, 4])


def test_unusable_arrays_are_named_with_the_fix():
    x = np.ones(4, np.float32)
    with pytest.raises(pypto.KernelError, match=r"(?s)`x` is float64.*astype"):
        add_to(x, np.ones(4))
    frozen = np.asarray(jnp.ones(4))
    with pytest.raises(pypto.KernelError, match=r"(?s)`y`, but that array is read-only.*copy"):
        add_to(frozen, x)
    with pytest.raises(pypto.KernelError, match="`y`, which overlaps `x` in part"):
        add_to(x[1:], x[:-1])
    with pytest.raises(pypto.KernelError, match="`y`, a NumPy or torch array, while JAX"):
        jax.jit(lambda z: add_to(x, z))(x)
    assert_array_equal(x, np.ones(4))
    y, z = jnp.ones(4), jnp.ones(4)
    add_to(y, z)
    for other in (x, z):  # With and without the shortcut for warm calls.
        with pytest.raises(pypto.KernelError, match=r"(?s)`y` was donated.*donate=False"):
            add_to(y, other)


def test_zero_dimensional_arrays_are_run_time_scalars():
    recordings = []

    @pypto.jit
    def fill(out, count: int, scale: float):
        recordings.append(None)
        for i in pypto.loop(count):
            out[i : i + 1] = pypto.ones(1) * (scale / 2)

    for count in (1, 3):
        out = fill(np.zeros(4, np.float32), np.array(count, np.int32), np.array(count * 2.0))
        assert_array_equal(out, [count] * count + [0] * (4 - count))
    assert len(recordings) == 1


@pytest.mark.cpu_form
def test_explain_runs_and_donates_nothing():
    y = jnp.ones(4)
    assert "add_to on" in str(add_to.explain(y, y))
    assert_array_equal(y, np.ones(4))
    with pytest.raises(ValueError, match="no platform 'npu'"):
        add_to.explain(y, y, platform="npu")


@pytest.mark.cpu_form
@pytest.mark.parametrize("skipped_bytes", [0, 1, 4])
def test_host_arrays_are_not_copied_at_any_alignment(skipped_bytes):
    y, x = (np.zeros(2**22 + 4, np.uint8)[skipped_bytes:][: 2**22].view(np.float32) for _ in "yx")
    x[:] = 1
    add_to(y, x)
    tracemalloc.start()
    add_to(y, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (y == 2).all() and peak < 2**16
    assert add_to.explain(y, x).path == "native loops"
