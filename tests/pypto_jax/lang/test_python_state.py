"""Python that cannot be recorded is right, or is an error."""

import argparse
import array
import collections
import dataclasses
import functools
import inspect
import itertools
import random
import sys
import types

import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import KernelError, tik
from tests.support import counting

pytestmark = pytest.mark.filterwarnings("error::pypto_jax.KernelWarning")


def zeros(n=4):
    return np.zeros(n, np.int32)


@pytest.mark.parametrize(
    "members",
    [{1, 3}, {1: "a", 3.0: "b"}, (3, None, 1), range(1, 9, 2), range(3, 0, -2), []],
    ids=repr,
)
def test_membership_of_an_index(run, members):
    def kernel(out):
        for i in pypto.loop(4):
            out[i] = (10 if i in members else 20) + (1 if i not in members else 0)

    assert run(kernel, zeros()).tolist() == [10 if i in members else 21 for i in range(4)]


@pytest.mark.parametrize(
    "look_up",
    [
        lambda i: {1: 10}.get(i, 20),
        lambda i: collections.defaultdict(int)[i],
        lambda i: collections.Counter([1])[i % 2],
        lambda i: (i, 0) in {(1, 0)},
        lambda i: len({i, 1}),
        lambda i: {0.5: 10}.get(i * 0.5, 20),
    ],
)
def test_a_run_time_value_is_no_key(look_up):
    @pypto.jit
    def kernel(out):
        for i in pypto.loop(4):
            out[i] = look_up(i)

    with pytest.raises(KernelError, match="look it up"):
        kernel(zeros())


def test_a_tik_scalar_is_no_key():
    t = tik.Tik()
    with t.for_range(0, 4) as i:
        scalar = t.Scalar("int32", init_value=1)
        for look_up in (lambda: {1: 10}.get(i), lambda: i + 1 in {1, 3}, lambda: scalar in {1, 3}):
            with pytest.raises(KernelError, match="look it up"):
                look_up()


@dataclasses.dataclass(slots=True)
class Slotted:
    n: object


class Plain:
    def __init__(self, n):
        self.n = n


def in_attribute(make):
    def place(value):
        holder = make(n=value)
        return lambda: holder.n, lambda new: setattr(holder, "n", new)

    return place


def in_item(make, key=0, depth=0):
    def place(value):
        root = functools.reduce(lambda inner, _: Slotted([inner]), range(depth), make(value))

        def holder():
            return functools.reduce(lambda outer, _: outer.n[0], range(depth), root)

        return lambda: holder()[key], lambda new: holder().__setitem__(key, new)

    return place


def in_closure(value):
    def write(new):
        nonlocal value
        value = new

    return lambda: value, write


PLACES = {
    "slots": in_attribute(Slotted),
    "object": in_attribute(Plain),
    "namespace": in_attribute(types.SimpleNamespace),
    "arguments": in_attribute(argparse.Namespace),
    "list": in_item(lambda v: [v]),
    "dict": in_item(lambda v: {0: v}),
    "deque": in_item(lambda v: collections.deque([v])),
    "user dict": in_item(lambda v: collections.UserDict({0: v})),
    "deep": in_item(lambda v: [v], depth=6),
    "closure": in_closure,
}


@pytest.mark.parametrize("place", PLACES)
def test_a_place_holds_what_the_arm_that_ran_left(place):
    @pypto.jit
    def kernel(out):
        for i in pypto.loop(4):
            read, write = PLACES[place](1)
            if i == 0:
                write(5)
            elif i == 1:
                write(read() + 10)
            _ = i == 3 and write(7)
            out[i] = read()

    assert kernel(zeros()).tolist() == [5, 11, 1, 7]


@pytest.mark.parametrize("place", sorted(PLACES.keys() - {"closure"}))
def test_a_place_keeps_its_value_through_a_loop_that_does_not_run(place):
    @pypto.jit
    def kernel(out, count):
        read, write = PLACES[place](1)
        for _ in pypto.loop(0):
            write(99)
        for i in pypto.loop(count[0]):
            write(i + 10)
        out[0] = read()

    assert [kernel(zeros(1), np.int32([n]))[0] for n in (0, 3)] == [1, 12]


@pytest.mark.parametrize("place", sorted(PLACES.keys() - {"user dict"}))
def test_counting_in_a_place_is_refused(place):
    @pypto.jit
    def kernel(out):
        read, write = PLACES[place](0)
        for i in pypto.loop(4):
            write(read() + 1)
            out[i] = read()

    with pytest.raises(KernelError, match="carries nothing"):
        kernel(zeros())


def test_what_each_iteration_sets_before_it_reads_is_no_state(run):
    def kernel(out):
        state, table, log, starts = Slotted(0), {"at": 0, "step": 2}, [], [0, 0]
        for i in pypto.loop(4):
            state.n, table["at"] = i, i * table["step"]
            state.n += 1
            log.append("recorded")
            for k in range(2):
                starts[k] = i + k
                table["last"] = starts[k]
            out[i] = state.n + table["at"]
        for at in itertools.chain(pypto.loop(1), (k + 2 for k in pypto.loop(2))):
            out[at] = -out[at]

    assert run(kernel, zeros()).tolist() == [-1, 4, -7, -10]


TOTAL, TABLE = 0, {"n": 0}


def bump_global():
    global TOTAL
    TOTAL += 1


def bump_table():
    TABLE["n"] += 1


class Tally:
    n = 0

    @classmethod
    def bump(cls):
        cls.n += 1


def tallies():
    return TOTAL + TABLE["n"] + Tally.n


def numbers():
    yield from range(9)


CHANGES = {
    "set": lambda: functools.partial({0}.add, 1),
    "bytes": lambda: functools.partial(bytearray(1).__setitem__, 0, 1),
    "array": lambda: functools.partial(array.array("i", [0]).__setitem__, 0, 1),
    "numpy": lambda: functools.partial(zeros().fill, 1),
    "iterator": lambda: iter([1, 2, 3]).__next__,
    "count": lambda: functools.partial(next, itertools.count()),
    "generator": lambda: functools.partial(next, numbers()),
    "global": lambda: bump_global,
    "global table": lambda: bump_table,
    "class": lambda: Tally.bump,
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_that_cannot_be_recorded_is_refused(kind):
    def in_branch(out):
        change = CHANGES[kind]()
        if out[0] > 0:
            change()
        out[0] = tallies()

    def in_loop(out):
        change = CHANGES[kind]()
        for _ in pypto.loop(4):
            change()
        out[0] = tallies()

    for kernel, text in ((in_branch, "whichever arm runs"), (in_loop, "carries nothing")):
        with pytest.raises(KernelError, match=text):
            pypto.jit(kernel).explain(zeros())


def enumerates(out):
    for n, i in enumerate(pypto.loop(4)):
        out[i] = n


def zips(out):
    for i, n in zip(pypto.loop(4), [5, 6, 7, 8], strict=False):
        out[i] = n


def updates_an_attribute(out):
    state = Slotted(0)
    for _ in pypto.loop(4):
        state.n += 1
    out[0] = state.n


def updates_an_item(out):
    counts = {"n": 0}
    for _ in pypto.loop(4):
        counts["n"] = counts.get("n") + 1
    out[0] = counts["n"]


def starts_a_count(out):
    counts = {}
    for _ in pypto.loop(4):
        counts["n"] = counts.get("n", 0) + 1
    out[0] = counts["n"]


def starts_an_attribute(out):
    state = Plain(0)
    for _ in pypto.loop(4):
        state.total = getattr(state, "total", 0) + 1
    out[0] = state.total


def updates_a_nonlocal(out):
    n = 0

    def bump():
        nonlocal n
        n += 1

    for _ in pypto.loop(4):
        bump()
    out[0] = n


def remembers_the_last_tile(out):
    last = None
    for i in pypto.loop(4):
        out[i:] = out[i : i + 1] if last is None else last
        last = out[i : i + 1]


def carries_a_tuple(out):
    pair = (0, 1)
    for _ in pypto.loop(4):
        pair = (pair[1], pair[0] + pair[1])
    out[0] = pair[0]


def appends(out):
    parts = []
    for i in pypto.loop(4):
        parts.append(out[i : i + 1])
    return pypto.concat(parts)


def collects(out):
    return pypto.concat([out[i : i + 1] for i in pypto.loop(4)])


def sums(out):
    return sum(out[i] for i in pypto.loop(4))


def remembers_a_position(out):
    best = -1
    for i in pypto.loop(4):
        if out[i] > 0:
            best = i
    out[0] = best


def remembers_in_an_attribute(out):
    state = Slotted(-1)
    for i in pypto.loop(4):
        if out[i] > 0:
            state.n = i
    out[0] = state.n


def keeps_the_first(out):
    first = 0
    for i in pypto.loop(4):
        if pypto.is_loop_begin(i):
            first = out[i]
        out[i] = first


def swaps_its_targets(out):
    target, other = out, pypto.zeros(4, dtype=pypto.DT_INT32)
    for _ in pypto.loop(4):
        target[:] = target + 1
        target, other = other, target


def counts_through_a_closure(out):
    def store(i):
        out[i] = n

    n = 0
    for i in pypto.loop(4):
        store(i)
        n = i + 1


def counts_a_log(out):
    log = []
    for _ in pypto.loop(4):
        log.append("step")
    out[0] = len(log)


def logs_to_a_tensor(out):
    class Log:
        def write(self, i, n):
            out[i] = n

    n, log = 0, Log()
    for i in pypto.loop(4):
        log.write(i, n)
        n = n + 1


def draws(out):
    for i in pypto.loop(4):
        out[i] = random.randrange(9)


def draws_from_numpy(out):
    for i in pypto.loop(4):
        out[i] = np.random.randint(9)


def draws_from_a_generator(out):
    rng = np.random.default_rng(0)
    for i in pypto.loop(4):
        number = rng.integers(9)
        out[i] = number


def accumulates(out):
    total = out[:1]
    for i in pypto.loop(4):
        total = total + out[i : i + 1]
    return total


WITHOUT_BRANCHES = [
    enumerates,
    zips,
    updates_an_attribute,
    updates_an_item,
    carries_a_tuple,
    appends,
]
WITHOUT_BRANCHES += [
    swaps_its_targets,
    counts_a_log,
    draws,
    draws_from_numpy,
    draws_from_a_generator,
]
WITHOUT_BRANCHES += [accumulates, remembers_the_last_tile, collects, sums, updates_a_nonlocal]
OTHERS = [starts_a_count, starts_an_attribute, remembers_a_position, remembers_in_an_attribute]
OTHERS += [logs_to_a_tensor, keeps_the_first, counts_through_a_closure]


def without_source(function):
    namespace = dict(globals())
    exec(inspect.getsource(function), namespace)
    return namespace[function.__name__]


@pytest.mark.parametrize("kernel", WITHOUT_BRANCHES + OTHERS)
def test_state_that_a_loop_cannot_carry_is_refused(kernel):
    with pytest.raises(KernelError, match="carries nothing") as caught:
        pypto.jit(kernel).explain(zeros())
    assert caught.value.where.file == __file__


@pytest.mark.parametrize("kernel", WITHOUT_BRANCHES)
def test_it_is_refused_where_there_is_no_source_too(kernel):
    with pytest.raises(KernelError, match="carries nothing"):
        pypto.jit(without_source(kernel)).explain(zeros())


def test_a_numpy_element_that_a_branch_sets_is_refused():
    @pypto.jit
    def kernel(x):
        table = np.zeros(4, np.int32)
        if x[0] > 0:
            table[0] = 5
        return x + pypto.from_numpy(table)

    with pytest.raises(KernelError, match="whichever arm runs"):
        kernel(zeros())


def test_state_that_reaches_no_result_is_harmless(run, capsys):
    def kernel(x, out):
        trips, stats, seen, marks, unused = 0, {"trips": 0}, set(), np.zeros(1), out[:1]
        for n, i in enumerate(pypto.loop(4)):
            x = pypto.cast(x, pypto.DT_FP32)
            trips, unused = trips + 1, unused + x[i : i + 1]
            stats["trips"] += 1
            seen.add(n)
            bump_global()
            if trips % 2 == 0:
                print(f"trip {trips}", random.random())
            if i > 1:
                marks[0] = 1
                Tally.bump()
            out[i:] = x[i : i + 1] * 0.5
        print(stats["trips"], len(seen), marks)

    assert run(kernel, counting(4, dtype=np.int32), counting(4)).tolist() == [0, 0.5, 1, 1.5]


def test_a_name_that_is_used_again_carries_nothing(run):
    def kernel(x, out, has_bias=True):
        last, scale, is_large = x[:1], 1, x[3] > 2
        for _ in range(2):
            for i in pypto.loop(4):
                if has_bias:
                    bias = x[i : i + 1]
                if i > 1:
                    doubled = x[i : i + 1] * 2
                    out[i:] = doubled
                if is_large:
                    scale = 3
                if has_bias:
                    out[i:] = out[i : i + 1] + bias * scale
                if pypto.is_loop_end(i):
                    last = x[i : i + 1]
        out[:1] = last

    assert run(kernel, counting(4, dtype=np.int32), zeros()).tolist() == [3, 6, 10, 15]


@pytest.mark.parametrize(("flag", "step"), [(1, 2), (0, 1)])
def test_an_int_that_a_branch_chose_divides_as_in_python(run, flag, step):
    def kernel(flags, x):
        step = 2 if flags[0] > 0 else 1
        return x * (step / 4), x * (3 / (step + 1)), x * (step // 2), x * isinstance(step, int)

    got = run(kernel, np.int32([flag]), np.ones(1, np.float32))
    assert [x[0] for x in got] == [step / 4, 3 / (step + 1), step // 2, 1]


def test_none_cannot_outlast_a_loop_that_does_not_run():
    @pypto.jit
    def asks(out):
        tile = None
        for i in pypto.loop(out[0]):
            tile = out[i : i + 1]
        out[0] = tile is None

    assert asks(np.int32([2, 7])).tolist() == [0, 7]
    with pytest.raises(KernelError, match="This loop did not run"):
        asks(np.int32([0, 7]))


def torch_module():
    return pytest.importorskip("torch").nn.Module()


@pytest.mark.parametrize(
    "make",
    [types.SimpleNamespace, lambda: types.ModuleType("config"), lambda: lambda: 0, torch_module],
)
def test_a_changed_config_is_never_stale(make):
    config = make()

    @pypto.jit
    def kernel(x, cfg=config):
        return x * cfg.scale

    x = jnp.ones(1)
    for config.scale in (2.0, 2.0, 3.0):
        assert kernel(x)[0] == kernel(x)[0] == kernel(x, config)[0] == config.scale


def test_eager_mode_refuses_what_a_call_refuses(run):
    def both(a, b):
        a[:], b[:] = a + 1, b + 1

    def loses(a):
        a[:] = a + 1
        return a * 2

    x = counting(3)
    with pytest.raises(KernelError, match="overlaps"):
        run(both, x[:2], x[1:])
    assert x.tolist() == [0, 1, 2]
    with pytest.raises(KernelError, match="would be lost"):
        run(loses, jnp.ones(2))


def test_a_donated_array_names_the_kernel_that_took_it():
    @pypto.jit
    def takes(x):
        x[:] = x + 1

    reads = pypto.jit(lambda x: x * 2)
    for _ in range(3):  # Later calls take shortcuts.
        reads(x := jnp.ones(2))
        takes(x)
        with pytest.raises(KernelError, match="donated to an earlier call of the kernel `takes`"):
            reads(x)
    pypto.from_jax(y := jnp.ones(2)).axpy_(pypto.ones(2))
    with pytest.raises(KernelError, match="kernel `axpy_`"):
        reads(y)


def calls_made(function):
    count = itertools.count()
    sys.setprofile(lambda frame, event, _: event == "call" and next(count))
    try:
        function()
    finally:
        sys.setprofile(None)
    return next(count)


@pytest.mark.parametrize("kind", ["tensors", "integers", "floats"])
def test_swaps_under_branches_take_linear_work(kind):
    @pypto.jit
    def kernel(flags, x, out, count):
        a, b = {"tensors": (x + 0, x + 1), "integers": (0, 1), "floats": (0.0, 1.0)}[kind]
        for k in range(count):
            if flags[k] > 0:
                a, b = b, a
        out[:] = x + a * 10 + b

    arguments = np.ones(128, np.int32), np.zeros(1, np.float32), np.zeros(1, np.float32)
    work = [calls_made(lambda n=n: kernel.explain(*arguments, n)) for n in (2, 8, 16, 32)][1:]
    assert work[2] - work[1] < 3 * (work[1] - work[0])
    assert [kernel(*arguments, count)[0] for count in (70, 71)] == [1, 10]


def shuffles(flags, x, moves):
    """Rebinds and writes three names under run-time conditions. NumPy can run it too."""
    a, b, c = x + 1, x + 2, x + 3
    for k, move in enumerate(moves):
        if flags[k] > 0:
            if move == 0:
                a, b = b, a
            elif move == 1:
                a, b, c = b, c, a
            elif move == 2:
                c = a + b
        elif move == 3:
            b = c
        if move == 4:
            a[:] = a * 2 + c
    return a + 0, b + 0, c + 0


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in range(1, 9))]
)
def test_generated_rebindings_mean_what_they_do_in_python(seed):
    rng = random.Random(seed)
    moves, kernel = tuple(rng.choices(range(5), [4, 4, 1, 1, 1], k=16)), pypto.jit(shuffles)
    for _ in range(8):
        flags = np.int32(rng.choices([0, 1], k=len(moves)))
        np.testing.assert_array_equal(
            kernel(flags, zeros(2), moves), shuffles(flags, zeros(2), moves)
        )
