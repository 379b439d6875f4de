"""Loops, run-time branches and symbolic scalars."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pypto_jax as pypto
from tests.support import counting, equations, line_of, temporary_bytes


def integers(*shape):
    return np.full(shape, -1, np.int32)


@pytest.mark.parametrize("bounds", [(5,), (2, 9), (1, 10, 4), (7, 0, -3), (3, 3), (4, 5)], ids=str)
@pytest.mark.parametrize("from_data", [False, True])
def test_a_loop_has_the_meaning_of_range(run, bounds, from_data):
    def kernel(given, out):
        limits = [given[k] for k in range(len(bounds))] if from_data else bounds
        for i in pypto.loop(*limits, name="L", idx_name="i", idx=0, unroll_list=[2]):
            out[i] = pypto.is_loop_begin(i) + 2 * pypto.is_loop_end(i)

    out, expected, steps = integers(10), integers(10), range(*bounds)
    for i in steps:
        expected[i] = (i == steps[0]) + 2 * (i == steps[-1])
    run(kernel, np.int32(bounds), out)
    assert_array_equal(out, expected)


@pytest.mark.parametrize("from_data", [False, True])
def test_loop_unroll_gives_each_factor_its_share(run, from_data):
    def kernel(count, out):
        for i, k in pypto.loop_unroll(count[0] if from_data else 11, unroll_list={4}):
            out[i] = k + 10 * pypto.is_loop_begin(i) + 20 * pypto.is_loop_end(i)

    got = run(kernel, np.int32([11]), integers(11))
    assert_array_equal(got, [14, -1, -1, -1, 4, -1, -1, -1, 1, 1, 21])


def test_a_name_keeps_its_meaning_through_a_loop_that_does_not_run(run):
    def kernel(x, count):
        last = x[0:1]
        for i, _ in pypto.loop_unroll(count[0], unroll_list=[2]):
            last = x[i : i + 1] + 10
        return last

    assert [run(kernel, counting(5), np.int32([n]))[0] for n in (0, 3, 4)] == [0, 12, 12]


def test_a_scalar_outlives_its_loop(run):
    def kernel(table):
        for i in pypto.loop(3):
            seen = table[i] + i
        return seen

    assert int(run(kernel, np.int32([10, 20, 30]))) == 32


def test_plain_assignment_cannot_accumulate(run):
    def kernel(x):
        total = pypto.zeros(1)
        for i in pypto.loop(4):
            total = total + x[i : i + 1]
        return total

    with pytest.raises(pypto.KernelError, match=r"`total\[:\] = \.\.\.`") as caught:
        run(kernel, counting(4))
    assert caught.value.where.line == line_of(kernel, "total = total")


def test_rebinding_an_attribute_in_a_loop_is_refused_too(run):
    class Sum:
        def __init__(self):
            self.total = pypto.zeros(1)

        def add(self, tile):
            self.total = self.total + tile

    def kernel(x):
        running = Sum()
        for i in pypto.loop(4):
            running.add(x[i : i + 1])
        return running.total

    with pytest.raises(pypto.KernelError, match=r"`total\[:\] = "):
        run(kernel, counting(4))


def test_a_scalar_does_not_count_iterations():
    def kernel(out):
        n = pypto.symbolic_scalar(0)
        for i in pypto.loop(3):
            n += 1
            out[i] = n

    with pytest.raises(pypto.KernelError, match="carries nothing"):
        pypto.jit(kernel)(integers(3))


@pytest.mark.filterwarnings("error")
def test_python_loops_unroll_and_accumulate(run):
    def kernel(x):
        total, k = x[0:1], 1
        while k < 3:
            total, k = total + x[k : k + 1], k + 1
        for part in [x[j : j + 1] for j in range(3, 5)]:
            total = total + part
        return total

    assert run(kernel, counting(5))[0] == 10


def classify(i):
    if i < 2:
        return 10
    if not i % 2 and i != 6:
        if i == 4:
            return 40
        kind = 20
    elif 3 <= i <= 5 or i == 7:
        kind = 30 if i > 3 else max(i, 1, -i)
    else:
        kind = min([i * 100, 777])
    return kind + (i and 1000)


def test_python_conditions_on_an_index_mean_what_they_do_on_an_int(run):
    def kernel(out):
        for i in pypto.loop(10):
            out[i] = classify(i)

    assert_array_equal(run(kernel, integers(10)), [classify(i) for i in range(10)])


def test_a_concrete_condition_skips_the_other_arm(run):
    def kernel(x, flag):
        if flag:
            return x.no_such_thing()
        return x + 1

    assert run(kernel, counting(1), False)[0] == 1


def test_arms_may_bind_floats_tuples_and_the_contents_of_containers(run):
    class Holder:
        pass

    def kernel(x, out):
        for i in pypto.loop(2):
            holder, table, parts = Holder(), {"shift": 0.0}, []
            if i == 0:
                scale, pair, holder.row = 0.5, (x, 1), x + 1
                table["shift"] = 100.0
                parts.append(x)
            else:
                scale, pair, holder.row = 3, (-x, 2), x + 2
                parts.append(x * 0)
            out[i] = pair[0] * scale + pair[1] + holder.row + table["shift"] + parts[0]

    assert_array_equal(run(kernel, np.float32([4]), np.zeros((2, 1), np.float32)), [[112], [-4]])


def test_an_inner_function_may_assign_from_an_arm(run):
    def kernel(out):
        value = 0

        def raise_it():
            nonlocal value
            value = 7

        if out[0] > 0:
            raise_it()
        out[1] = value

    assert [run(kernel, np.int32([flag, -1]))[1] for flag in (0, 1)] == [0, 7]


def test_a_write_reaches_the_tensor_that_the_branch_chose(run):
    def kernel(even, odd):
        for i in pypto.loop(4):
            target = odd if i % 2 else even
            target[i] = i

    assert_array_equal(run(kernel, integers(4), integers(4)), [[0, -1, 2, -1], [-1, 1, -1, 3]])


def test_both_arms_may_give_a_slot_a_new_type(run):
    def kernel(x, flag):
        slot = x + 0
        if flag[0]:
            slot[:] = pypto.cast(slot * 2, pypto.DT_INT32)
        else:
            slot[:] = pypto.cast(slot * 3, pypto.DT_INT32)
        return slot

    assert [run(kernel, np.float32([5]), np.int32([flag]))[0] for flag in (1, 0)] == [10, 15]


def test_scalar_arithmetic_is_pythons(run):
    def formulas(a, b):
        return [a + b, 3 - a, a * b, a // b, a % b, 20 // b, -a, a < b, a >= b, a == -7, a != b]

    def kernel(given, out):
        a, b = given[0], given[1]
        extras = [a / b, a.min(b), pypto.max(a, 0), pypto.ceildiv(b, 2)]
        for k, value in enumerate(formulas(a, b) + extras):
            out[k] = value

    assert_array_equal(
        run(kernel, np.int32([-7, 3]), integers(15)), formulas(-7, 3) + [-3, -7, 0, 2]
    )


def test_a_product_of_scalars_does_not_wrap(run):
    def kernel(n, out):
        out[0] = n[0] * 7864320
        if n[0] * 7864320 > 0:
            out[1] = n[0] * 7864320 // 1000

    assert_array_equal(run(kernel, np.int32([319]), np.zeros(2, np.int64)), [2508718080, 2508718])
    divide = pypto.jit(lambda n: pypto.ones(1) * (n[0] * 7864320 // 1000))
    assert jax.jit(divide)(np.int32([319]))[0] == 2508718


def test_kinds_of_symbolic_scalar():
    def kinds(s):
        return s.is_concrete(), s.is_immediate(), s.is_symbol(), s.is_expression()

    five = pypto.SymbolicScalar(5)
    assert kinds(five) == (True, True, False, False) and five.as_variable() is None
    assert pypto.symbolic_scalar(five.min(3)).concrete() == 3 and not pypto.SymbolicScalar(False)
    assert pypto.SymbolicScalar("n", 4).concrete() == 4 and type(pypto.min(1, 2)) is int

    @pypto.jit
    def kernel(x):
        for i in pypto.loop(4):
            with pytest.raises(ValueError):
                i.concrete()
            with pytest.raises(ValueError, match="index of a loop"):
                pypto.is_loop_begin(i + 1)
            found = kinds(i), kinds(i + 1), f"{i + 1}"
        return found

    assert kernel(counting(1)) == (
        (False, False, True, False),
        (False, False, False, True),
        "i + 1",
    )


def breaks(x):
    for _ in pypto.loop(4):  # here
        break


def continues(x):
    for i in pypto.loop(4):
        if i > 1:  # here
            continue


def uses_range(x):
    for _ in range(x[0]):  # here
        pass


def uses_while(x):
    while x[0] > 0:  # here
        pass


def indexes_a_list(x):
    for i in pypto.loop(2):
        [1, 2][i]  # here


def takes_a_product(x):
    for i, j in itertools.product(pypto.loop(2), pypto.loop(2)):  # here
        x[i] = j


def disagrees(x):
    t = x[0:1] if x[0] > 0 else x[0:2]
    return t + 1  # here


def binds_in_one_arm(x):
    if x[0] > 0:
        t = x + 1
    return t + 1  # here


def changes_type_in_a_loop(x):
    t = x + 1
    for _ in pypto.loop(3):
        t[:] = pypto.cast(t, pypto.DT_FP32)  # here


def nests(x, depth=40):
    for _ in pypto.loop(2 if depth else 0):  # here
        nests(x, depth - 1)


BAD = {
    breaks: "left before its end",
    continues: "left before its end",
    uses_range: "bound of range",
    uses_while: "cannot branch",
    indexes_a_list: "a list index",
    takes_a_product: "list of indices",
    disagrees: "no single meaning",
    binds_in_one_arm: "in one arm only",
    changes_type_in_a_loop: "must keep its type",
    nests: "more than 32 deep",
}


@pytest.mark.parametrize("function", BAD)
def test_bad_control_flow_is_reported_at_its_line(function):
    x = np.int32([1, 2])
    with pytest.raises(pypto.KernelError, match=BAD[function]) as caught:
        pypto.jit(function)(x)
    assert caught.value.where == (__file__, line_of(function, "# here"))
    assert_array_equal(x, [1, 2])


@pytest.mark.cpu_form
def test_the_jaxpr_does_not_grow_with_the_trip_count():
    @pypto.jit
    def sequential(x):
        for i in pypto.loop(1, x.shape[0]):
            x[i] = x[i - 1] + x[i]

    @pypto.jit
    def independent(x):
        for i in pypto.loop(x.shape[0]):
            x[i : i + 1] = x[i : i + 1] * 2

    def size(kernel, rows):
        text = kernel.explain(jax.ShapeDtypeStruct((rows, 4), np.float32), platform="cpu")
        return len(list(equations(jax.make_jaxpr(text.run)(jnp.zeros((rows, 4))))))

    for kernel in (sequential, independent):
        assert size(kernel, 10) == size(kernel, 10**6)


def swaps_rows(cache, order, total):
    for i in pypto.loop(8):
        a, b = cache[order[i]], cache[order[i] + 7]
        cache[order[i]], cache[order[i] + 7] = b, a


def writes_in_both_arms(cache, order, total):
    for i in pypto.loop(8):
        if order[i] > 2:
            cache[order[i]] = total
        else:
            cache[i] = total + 1


def reads_then_clears(cache, order, total):
    for i in pypto.loop(8):
        old = cache[order[i]]
        cache[order[i]] = total
        total[:] = total + old


@pytest.mark.parametrize("function", [swaps_rows, writes_in_both_arms, reads_then_clears])
@pytest.mark.cpu_form
def test_an_update_in_a_loop_does_not_copy_its_buffer(function):
    shapes = ((65536, 1024), np.float32), ((8,), np.int32), ((1024,), np.float32)
    specs = [jax.ShapeDtypeStruct(*pair) for pair in shapes]
    assert temporary_bytes(pypto.jit(function), *specs) < 2**20
