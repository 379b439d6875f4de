"""Each kind of finding, with the case that must be found and its harmless twin."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pypto_jax as pypto
from pypto_jax import tik
from tests.support import counting, equations, line_of, python

FP32 = pypto.DT_FP32


def errors(kernel, *args, **kwargs):
    return [finding for finding in kernel.findings(*args, **kwargs) if finding.is_error]


def gm(t, name, size, dtype="float32"):
    return t.Tensor(dtype, (size,), tik.scope_gm, name)


def ub(t, name, size, dtype="float32"):
    return t.Tensor(dtype, (size,), tik.scope_ubuf, name)


def two_cores(pitch):
    t = tik.Tik()
    x, y = gm(t, "x", 256), gm(t, "y", 128 + pitch)
    with t.for_range(0, 2, block_num=2) as core:
        part = ub(t, "part", 128)
        t.data_move(part, x[128 * core], 0, 1, 16, 0, 0)
        t.data_move(y[pitch * core], part, 0, 1, 16, 0, 0)
    return t.BuildCCE("two_cores", [x], [y])


def test_cores_race_only_if_they_write_different_values_to_one_place():
    (race,) = errors(two_cores(126), counting(256))
    assert (race.kind, race.tensor, race.elements) == ("race", "y", (126, 127))
    assert race.indices == (("core", 1),) and "core 0" in race.cause
    assert race.where == race.other == (__file__, line_of(two_cores, "y[pitch"))
    assert two_cores(126).findings(np.ones(256, np.float32)) == ()
    assert two_cores(128).findings(counting(256)) == ()


def moves_to(dtype="float32"):
    t = tik.Tik()
    x, y, s = gm(t, "x", 8, dtype), gm(t, "y", 16, dtype), t.InputScalar("int32", "s")
    buffer = ub(t, "buffer", 16, dtype)
    t.data_move(buffer, x, 0, 1, 1, 0, 0)
    t.data_move(buffer[s], x, 0, 1, 1, 0, 0)
    t.data_move(y, buffer, 0, 1, 2, 0, 0)
    return t.BuildCCE("moves_to", [x, s], [y])


def test_a_run_time_offset_must_be_aligned_and_inside():
    kernel, x = moves_to(), counting(8)
    assert kernel.findings(x, np.int32(8)) == ()
    misaligned, outside = (errors(kernel, x, np.int32(s))[0] for s in (1, 16))
    assert "32" in misaligned.cause and misaligned.where.line == line_of(moves_to, "buffer[s]")
    assert (outside.kind, outside.tensor, outside.elements) == ("bounds", "buffer", (16, 23))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_unwritten_elements_that_reach_an_output(dtype):
    (found,) = errors(moves_to(dtype), counting(8, dtype=dtype), np.int32(0))
    assert (found.kind, found.tensor, found.elements) == ("unwritten", "buffer", (8, 15))


def partly_written(x, out, use):
    pypto.set_vec_tile_shapes(8)
    t = pypto.tensor([8], x.dtype, "t")
    t[:4] = x[:4]
    use(t, out)


def stores_the_sum(t, out):
    total = pypto.sum(t, 0, True)
    out[:] = total


def drops_the_rest(t, out):
    moved = pypto.reshape(pypto.transpose(pypto.reshape(t * 2, [2, 4]), 0, 1), [8])
    chosen = pypto.where(pypto.lt(pypto.arange(8), 4), t, 0)
    out[:] = moved[2:3] + pypto.sum(pypto.concat([chosen, t[:4]]), 0, True)


def branches(t, out):
    if t[5] > 0:
        out[0] = 1


def addresses(t, out):
    out[t[6]] = 1


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_the_sum_of_a_partly_written_tensor(dtype):
    kernel, x, out = pypto.jit(partly_written), counting(8, dtype=dtype), np.full(1, 9, dtype)
    with pytest.raises(pypto.KernelError, match="elements 4-7 of `t`, never written") as caught:
        kernel.check(x, out, stores_the_sum)
    (found,) = caught.value.findings
    assert (found.where.line, found.other.line) == tuple(
        line_of(stores_the_sum, text) for text in ("pypto.sum", "out[:]")
    )
    assert out[0] == 9 and pickle.loads(pickle.dumps(caught.value)).findings == (found,)
    assert errors(kernel, x, out, drops_the_rest) == []


@pytest.mark.parametrize("use, role, at", [(branches, "a branch", 5), (addresses, "an address", 6)])
def test_unwritten_values_that_steer_the_run(use, role, at):
    (found,) = errors(pypto.jit(partly_written), counting(8, dtype=np.int32), np.int32([0]), use)
    assert role in found.cause and found.elements == (at, at)


def test_parallel_iterations_race_but_serial_ones_do_not():
    @pypto.jit
    def shift(x, parallel, forward):
        for i in pypto.loop(1, 7, parallel=parallel, idx_name="row"):
            neighbour = x[i + forward]
            x[i] = neighbour

    for forward, lines in ((-1, ("neighbour =", "x[i] =")), (1, ("x[i] =", "neighbour ="))):
        (race,) = errors(shift, counting(8, 2), True, forward)
        assert [race.where.line, race.other.line] == [line_of(shift, text) for text in lines]
        assert race.indices == (("row", 2),)
        assert errors(shift, counting(8, 2), False, forward) == []


def test_atomic_adds_do_not_race_but_a_shared_accumulator_does():
    @pypto.jit
    def total(x, out, atomic):
        running = pypto.zeros(1)
        for i in pypto.loop(4, parallel=True):
            if atomic:
                pypto.atomic_add(x[i : i + 1], [0], out)
            else:
                running[:] = running + x[i : i + 1]
        pypto.atomic_add(running, [0], out)

    assert errors(total, counting(4) + 1, counting(1), True) == []
    assert errors(total, counting(4) + 1, counting(1), False)[0].kind == "race"


def test_pypto_bounds_allow_what_the_language_defines():
    @pypto.jit
    def copy(x, at, out):
        if at[3] == 0:  # Past the table's end, which reads as 0.
            out[at[1] :] = pypto.view(x, [4], [at[0]])
        else:
            out[99:] = x[99:100]
        return pypto.index_select(x, 0, at[2:3])

    def run(*at):
        return errors(copy, counting(10), np.int32(at), np.zeros(3, np.float32))

    assert run(8, 2, 9) == []
    cases = {(10, 0, 0): "reads indices 10 to 13", (-1, 0, 0): "reads index -1"}
    cases |= {(0, 3, 0): "writes indices 3 to 6", (0, 0, 10): "reads index 10"}
    for at, text in cases.items():
        assert text in run(*at)[0].cause


def test_a_bounds_finding_counts_elements_through_the_whole_tensor():
    kernel = pypto.jit(lambda x: pypto.view(x, [1, 4], [2, 6], valid_shape=[1, 4]))
    assert errors(kernel, counting(4, 8))[0].elements == (24, 25)


def test_a_scatter_past_the_end():
    kernel = pypto.jit(lambda cache, index, rows: pypto.scatter_update(cache, -2, index, rows))
    assert errors(kernel, counting(4, 2), np.int32([[3, -1]]), counting(2, 2)) == []
    assert errors(kernel, counting(4, 2), np.int32([[3, 4]]), counting(2, 2))[0].elements == (8, 9)


@pytest.mark.parametrize(
    "scatter",
    [
        lambda x, index, rows: pypto.index_put_(x, (index,), rows),
        lambda x, index, rows: pypto.index_add_(x, 0, index, rows),
        lambda x, index, rows: pypto.scatter_(x, 0, pypto.unsqueeze(index, 1), rows),
    ],
)
def test_a_negative_index_of_a_scatter_unless_it_is_padding(scatter):
    kernel = pypto.jit(lambda x, index, rows, n: scatter(x, index, rows.view(valid_shape=[n, 2])))
    arrays = counting(4, 2), np.int32([3, -1]), counting(2, 2)
    assert errors(kernel, *arrays, 1) == []
    (finding,) = errors(kernel, *arrays, 2)
    assert finding.kind == "bounds" and "writes index -1 on axis 0" in finding.cause


def test_a_block_past_the_end_of_gm_is_only_a_warning_and_inactive_lanes_nothing():
    t = tik.Tik()
    x, y, buffer = gm(t, "x", 5), gm(t, "y", 5), ub(t, "buffer", 8)
    t.data_move(buffer, x, 0, 1, 1, 0, 0)
    t.vec_add([0, t.Scalar("uint64", init_value=31)], buffer, buffer, buffer, 1, 8, 8, 8)
    t.data_move(y, buffer, 0, 1, 1, 0, 0)
    kernel = t.BuildCCE("tail", [x], [y])
    with pytest.warns(pypto.KernelWarning, match="only fills its last 32-byte block") as caught:
        assert_array_equal(kernel.check(counting(5)), 2 * counting(5))
    assert len(caught) == 2


def test_start_debug_warns_and_still_returns():
    t = tik.Tik()
    y = gm(t, "y", 8)
    t.data_move(y, ub(t, "junk", 8), 0, 1, 1, 0, 0)
    t.BuildCCE("junk", [], [y])
    with pytest.warns(pypto.KernelWarning, match="`junk`, never written"):
        assert_array_equal(t.tikdb.start_debug({})[0], np.zeros(8))


def warnings_of(function, *args):
    return " ".join(finding.cause for finding in pypto.jit(function).findings(*args))


def test_warnings_for_outputs_annotations_and_the_chips_limits():
    def short(x: pypto.Tensor([4, 8], pypto.DT_FP16), out):
        out[0:1] = x[0:1] + 1

    found = warnings_of(short, counting(2, 8), counting(2, 8))
    assert "never writes elements 8-15 ([1, 0] to [1, 7]) of `out`" in found
    assert "annotated [4, 8]" in found and "annotated DT_FP16" in found
    assert "need a TileShape" in found

    def tiled(x: pypto.Tensor([pypto.DYNAMIC, ...], FP32), tile):
        pypto.set_vec_tile_shapes(*tile)
        x[:] = x + 1

    cases = {
        (8, 64): "",
        (8,): "rank",
        (8, 5): "multiple of 32 bytes",
        (256, 256): "over the limit",
    }
    for tile, text in cases.items():
        found = warnings_of(tiled, counting(256, 256), tile)
        assert text in found and bool(text) == bool(found)

    def product(x, k):
        pypto.set_cube_tile_shapes([128, 128], k, [128, 128])
        return x @ x

    assert warnings_of(product, counting(16, 16), [64, 128]) == ""
    assert "multiple of its L0" in warnings_of(product, counting(16, 16), [64, 96])
    assert "L0A" in warnings_of(product, counting(16, 16), [256, 256])


def test_the_first_op_that_makes_a_nan_is_found_on_request():
    @pypto.jit
    def kernel(x):
        pypto.set_vec_tile_shapes(8)
        tile = pypto.view(x, [8], [0])
        safe = tile / tile
        root = pypto.sqrt(tile - 2)
        return safe + root

    assert kernel.findings(counting(4) + 1) == ()
    searching = kernel.with_settings(find_nans=True)
    (found,) = searching.findings(counting(4) + 1)
    assert "sqrt makes a NaN" in found.cause and found.where.line == line_of(kernel, "sqrt")
    assert searching.findings(counting(4) + 2) == ()


def test_check_returns_what_a_call_does_and_needs_real_data():
    @pypto.jit
    def double(x):
        pypto.set_vec_tile_shapes(8)
        x[:] = x * 2

    array, host, ref = jnp.ones(8), np.ones(8, np.float32), jax.new_ref(jnp.ones(8))
    assert double.check(array)[0] == 2 and not array.is_deleted()
    assert double.check(host) is host and double.check(ref) is ref and host[0] == ref[0] == 2
    with pytest.raises(pypto.KernelError, match="needs real data"):
        jax.jit(double.check)(array)


def test_checks_cost_nothing_when_off():
    def steps(with_gather):
        kernel = pypto.jit(lambda x, i: pypto.index_select(x, 0, i) if with_gather else x + 1)
        run = kernel.explain(counting(4), np.int32([1]), platform="cpu").run
        return {
            eqn.primitive.name for eqn in equations(jax.make_jaxpr(run)(counting(4), np.int32([1])))
        }

    assert not (steps(True) | steps(False)) & {"cond", "reduce_min", "reduce_max"}


def test_fp32_tells_rounding_from_logic():
    @pypto.jit
    def count(total):
        for _ in pypto.loop(512):
            total[:] = pypto.cast(pypto.cast(total, FP32) + 1, total.dtype)

    assert count(jnp.zeros(2, jnp.bfloat16))[0] == 256
    assert count.with_settings(fp32=True)(jnp.zeros(2, jnp.bfloat16))[0] == 512

    t = tik.Tik()
    y, buffer = gm(t, "y", 16, "float16"), ub(t, "buffer", 16, "float16")
    t.vec_dup(16, buffer, 2048, 1, 8)
    with t.for_range(0, 4):
        t.vec_adds(16, buffer, buffer, 1, 1, 8, 8)
    t.data_move(y, buffer, 0, 1, 1, 0, 0)
    kernel = t.BuildCCE("count", [], [y])
    assert (kernel()[0], kernel.with_settings(fp32=True)()[0]) == (2048, 2052)


FAULTY = """\
import numpy as np, pypto_jax as pypto
def test_it():
    pypto.jit(lambda x: pypto.view(x, [2], [8], [2]))(np.ones(9, np.float32))
test_it() if __name__ == "__main__" else None
"""


@pytest.mark.long
def test_flags_check_every_call(tmp_path):
    (script := tmp_path / "test_faulty.py").write_text(FAULTY)
    assert python("-m", "pypto_jax", "run", script).returncode == 0
    assert "reads index 9" in python("-m", "pypto_jax", "run", "--check", script).stderr
    command = ["-m", "pytest", "-q", "-p", "pypto_jax._pytest_plugin", "--pypto-jax-check"]
    assert (
        "reads index 9" in python(*command, cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").stdout
    )
