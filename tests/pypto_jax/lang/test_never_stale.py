"""A kernel means what its Python says now."""

import collections
import dataclasses
import functools
import gc
import sys
import tracemalloc
import types
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import KernelError
from pypto_jax._lang.reachable import Reachable
from tests.support import python

# What the body reads its factor from, and a statement that makes that 3 where it was 2.
PLACES = {
    "global": ("K = 2.0", "K", "K = 3.0"),
    "helper": ("def f(): return 2.0", "f()", "def f(): return 3.0"),
    "helper's global": ("K = 2.0\ndef g(): return K\ndef f(): return g()", "f()", "K = 3.0"),
    "helper's code": ("f = lambda: 2.0", "f()", "f.__code__ = (lambda: 3.0).__code__"),
    "default": ("d = [2.0]\ndef f(k=d): return k[0]", "f()", "d[0] = 3.0"),
    "closure": (
        "def make():\n k = 2.0\n def put(x):\n  nonlocal k\n  k = x\n return put, lambda: k\n"
        "put, get = make()",
        "get()",
        "put(3.0)",
    ),
    "kernel": (
        "K = 2.0\ninner = pypto.jit(lambda x: x * K)",
        "inner(pypto.ones(1))",
        "K = 3.0",
    ),
    "builtin": ("", "abs(-2.0)", "abs = lambda _: 3.0"),
    "class": ("class C: k = 2.0", "C.k", "C.k = 3.0"),
    "base class": ("class B: k = 2.0\nclass C(B): pass\nc = C()", "c.k", "B.k = 3.0"),
    "shadowing": ("class C: k = 2.0\nc = C()", "c.k", "c.k = 3.0"),
    "method": ("class C:\n def k(self): return 2.0\nc = C()", "c.k()", "C.k = lambda _: 3.0"),
    "property": (
        "class C:\n k = property(lambda self: self.v)\nc = C()\nc.v = 2.0",
        "c.k",
        "c.v = 3.0",
    ),
    "call": ("class C:\n def __call__(s): return s.v\nc = C()\nc.v = 2.0", "c()", "c.v = 3.0"),
    "bound method": ("d = {0: 2.0}\nget = d.get", "get(0)", "d[0] = 3.0"),
    "slots": ("class C: __slots__ = ('k',)\nc = C()\nc.k = 2.0", "c.k", "c.k = 3.0"),
    "absent": ("c = types.SimpleNamespace()", "getattr(c, 'k', 2.0)", "c.k = 3.0"),
    "reflection": ("class C: pass\nc, n = C(), 'k'\nc.k = 2.0", "getattr(c, n)", "c.k = 3.0"),
    "vars": ("class C: pass\nc = C()\nc.k = 2.0", "sum(vars(c).values())", "c.j = 1.0"),
    "dataclass": (
        "C = dataclasses.make_dataclass('C', ['k'])\nc = C(0)",
        "2.0 + (c == C(1))",
        "c.k = 1",
    ),
    "module": ("m = types.ModuleType('m')\nm.k = 2.0", "m.k", "m.k = 3.0"),
    "import": (
        "m = sys.modules['factors'] = types.ModuleType('factors')\nm.k = 2.0\n"
        "def f():\n from factors import k\n return k",
        "f()",
        "m.k = 3.0",
    ),
    "nested": ("d = {'a': [(0, {'b': 2.0})]}", "d['a'][0][1]['b']", "d['a'][0][1]['b'] = 3.0"),
    "length": ("s = {1, 2}", "float(len(s))", "s.add(3)"),
    "user dict": ("d = collections.UserDict(k=2.0)", "d['k']", "d['k'] = 3.0"),
    "bytes": ("b = bytearray([2])", "float(b[0])", "b[0] = 3"),
    "partial": ("d = [2.0]\nf = functools.partial(sum, d)", "f()", "d.append(1.0)"),
    "cached": ("K = 2.0\nf = functools.lru_cache(0)(lambda: K)", "f()", "K = 3.0"),
    "shape": ("c = types.SimpleNamespace(shape=[2])", "float(c.shape[0])", "c.shape[0] = 3"),
    "item's shape": ("a = [np.ones(2)]", "float(a[0].shape[0])", "a[0] = np.ones(3)"),
    "element": ("a = np.float32([2])", "float(a[0])", "a[0] = 3"),
    "scalar array": ("a = np.array(2, np.float32)", "a", "a[()] = 3"),
    "wrapped": ("a = np.float32([2])", "pypto.from_numpy(a)", "a[0] = 3"),
    "derived": ("a = np.float32([1])", "pypto.from_numpy(a + 1)", "a[0] = 2"),
    "both": ("a = np.float32([1])", "(pypto.from_numpy(a) + float(a[0]))", "a[0] = 1.5"),
    "rebound": ("a = np.float32([2])", "pypto.from_numpy(a)", "a = a + 1"),
    "jax": ("a = jnp.float32([2])", "pypto.from_jax(a)", "a = a + 1"),
    "environment": ("import os", "float(os.getenv('FACTOR', 2))", "setenv('FACTOR', '3')"),
    "torch data": ("w = torch.tensor([2.0])", "pypto.from_torch(w)", "w.data.add_(1)"),
    "torch item": ("w = torch.tensor([2.0])", "w.item()", "w.data.add_(1)"),
    "torch storage": ("w = torch.tensor([2.0])", "pypto.from_torch(w)", "w.data = w + 1"),
    "torch module": (
        "m = torch.nn.Sequential(torch.nn.PReLU(init=2.0))",
        "pypto.from_torch(m[0].weight)",
        "m[0].weight.data.add_(1)",
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_change_is_seen_by_the_next_call(place, monkeypatch):
    setup, factor, change = PLACES[place]
    namespace = {"__name__": "notebook", "setenv": monkeypatch.setenv, "jnp": jnp, "np": np}
    namespace |= {m.__name__: m for m in (collections, dataclasses, functools, sys, types)}
    namespace |= {"pypto": pypto, "torch": "torch" in place and pytest.importorskip("torch")}
    monkeypatch.setitem(sys.modules, "factors", None)
    exec(f"{setup}\nlog = []\ndef body(x):\n log.append(0)\n return x * {factor}", namespace)
    kernel, x = pypto.jit(namespace["body"]), np.ones(1, np.float32)
    assert [kernel(x)[0] for _ in range(3)] == [2] * 3
    exec(change, namespace)
    assert [kernel(x)[0] for _ in range(3)] == [3] * 3
    assert len(namespace["log"]) <= 2


def test_every_way_of_asking_sees_a_change_at_any_size():
    factor, recordings = 2.0, []

    @pypto.jit
    def kernel(x: pypto.Tensor([pypto.DYNAMIC, 1]), out: pypto.Tensor([pypto.DYNAMIC, 1])):
        recordings.append(None)
        pypto.set_vec_tile_shapes(1, 8)
        for row in pypto.loop(x.shape[0]):
            out[row:] = x[row : row + 1] * factor

    for factor, rows in ((2.0, 3), (0.0, 3), (-0.0, 4), (2.0, 5)):
        x, wanted = np.ones((rows, 1), np.float32), np.full((rows, 1), factor, np.float32)
        for call, array in ((kernel, np.array), (kernel, jnp.array), (kernel.check, np.array)):
            for _ in range(2):
                assert np.asarray(call(array(x), array(x))).tobytes() == wanted.tobytes()
    assert len(recordings) == 3 * 2  # For each factor and each kind of array.


CALLS, STATE = 0, {"calls": 0, "factor": 2.0}


def test_what_a_body_changes_itself_is_no_reason_to_record_it_again():
    global CALLS
    unread = []

    @pypto.jit
    def kernel(x):
        global CALLS
        CALLS += 1
        STATE["calls"] += 1
        unread.append(x.shape)
        return x * STATE["factor"]

    arrays = [np.ones(n, np.float32) for n in (1, 2, 1, 2, 1)]
    assert [kernel(x)[0] for x in arrays] == [2] * 5 and CALLS == 2
    CALLS, unread[:] = 0, []
    assert kernel(arrays[0])[0] == 2 and CALLS == 0
    STATE["factor"] = 3.0
    assert [kernel(x)[0] for x in arrays] == [3] * 5 and CALLS == 2


def test_an_optimiser_and_a_layer_as_arguments():
    torch = pytest.importorskip("torch")
    layer = torch.nn.PReLU(init=2.0)
    optimiser = torch.optim.SGD(layer.parameters(), lr=0.5)

    @pypto.jit
    def kernel(x, opt, act):
        return x * pypto.from_torch(act.weight) * opt.param_groups[0]["lr"]

    assert kernel(torch.ones(1), optimiser, layer) == 1
    optimiser.param_groups[0]["lr"] = 2.0
    assert kernel(torch.ones(1), optimiser, layer) == 4
    layer.weight.data.mul_(3)
    assert kernel(torch.ones(1), optimiser, layer) == 12


@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_a_captured_array_is_an_operand(array):
    table, recordings = np.ones((2048, 1024), np.float32), []

    @pypto.jit
    def kernel(x):
        recordings.append(None)
        return x + pypto.from_numpy(table)[7:8, :4]

    tracemalloc.start()
    for value in (1.0, 5.0, 9.0):
        table[7] = value
        assert kernel(array(np.ones((1, 4), np.float32))).tolist() == [[value + 1] * 4]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(recordings) == 1 and peak < table.nbytes / 2


@pytest.mark.cpu_form
def test_a_large_captured_array_is_not_copied_for_a_jax_array_that_is_written():
    table = np.ones((2048, 1024), np.float32)

    @pypto.jit
    def kernel(x):
        x[:] = x + pypto.from_numpy(table)[7:8, :4]

    old = jnp.ones((1, 4))
    facts = kernel.explain(old, platform="cpu").facts
    assert [text[0] for name, text in facts if name == "copied"] == ["x"]
    new = kernel(kernel(old))
    assert isinstance(new, jax.Array) and new.tolist() == [[3] * 4] and old.is_deleted()


def test_a_call_reads_no_more_of_a_model_than_the_body_does():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(3)))
    kernel = pypto.jit(lambda x: x + pypto.from_torch(model[1].bias) * model[0].in_features)
    kernel(x := torch.ones(1024))
    tracemalloc.start()
    got = kernel(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20 and torch.equal(got, x + model[1].bias * 1024)


def test_a_write_reaches_a_captured_array_but_not_one_that_the_body_made():
    total = np.zeros(2, np.float32)

    @pypto.jit
    def kernel(x):
        kept, own = pypto.from_numpy(total), pypto.from_numpy(np.zeros(2**15, np.float32))
        kept[:], own[:2] = kept + x, own[:2] + x
        return own[:2] + pypto.from_numpy(total)

    ones = np.ones(2, np.float32)
    calls = (kernel, ones), (kernel, ones), (kernel, jnp.ones(2)), (kernel.eager, ones)
    assert [call(x)[0] for call, x in calls] == [2, 3, 4, 5] and total.tolist() == [4, 4]
    with pytest.raises(KernelError, match="also an array that the kernel captures"):
        kernel(total)
    with pytest.raises(KernelError, match="while JAX is tracing"):
        jax.jit(kernel)(ones)


def test_a_captured_tracer_has_a_gradient():
    def loss(w):
        return pypto.jit(lambda x: x * pypto.from_jax(w))(jnp.arange(3.0)).sum()

    assert jax.jit(jax.grad(loss))(jnp.ones(3)).tolist() == [0, 1, 2]


def test_an_array_that_was_replaced_is_not_kept_alive():
    weights = {"w": np.ones(4, np.float32)}
    kernel, old = pypto.jit(lambda x: x * pypto.from_numpy(weights["w"])), weakref.ref(weights["w"])
    for _ in range(2):
        kernel(np.ones(4, np.float32))
        weights["w"] = np.ones(4, np.float32)
    gc.collect()
    assert old() is None


AUTORELOAD = """
import os, pathlib, time
from IPython.core.interactiveshell import InteractiveShell

def write(helper, own):
    text = f"def helper(x, n): return x * ({helper} if n[0] > 0 else 0.0)\\n@pypto.jit\\n"
    text += f"def kernel(x, n): return helper(x, n) + {own}"
    pathlib.Path("edited.py").write_text(f"import pypto_jax as pypto\\n{text}\\n")
    os.utime("edited.py", (time.time() + helper + own,) * 2)

run = InteractiveShell.instance().run_cell
write(2.0, 0.0)
run("%load_ext autoreload\\n%autoreload 2")
run("import numpy as np, edited; from edited import kernel; x = np.ones(1, 'f')")
run("n = np.int32([1])")
for factors in ((2.0, 0.0), (3.0, 0.0), (3.0, 10.0)):
    write(*factors)
    run("print(kernel(x, n)[0], edited.kernel(x, n)[0])")
"""


@pytest.mark.long
def test_autoreload(tmp_path):
    done = python("-c", AUTORELOAD, cwd=tmp_path, IPYTHONDIR=str(tmp_path))
    assert done.stdout.split() == ["2.0", "2.0", "3.0", "3.0", "13.0", "13.0"], done.stderr


def test_a_write_that_would_be_lost_under_jit_is_refused():
    @pypto.jit
    def kernel(x, out):
        out[:] = x * 2.0

    def helper(x, out):
        return kernel(x, out)

    def drops(x, call):
        out = jnp.zeros_like(x)
        call(x, out)
        return out

    def ignores(x, call):
        out = jnp.zeros_like(x)
        _ = call(x, out=out)
        return out

    for function, call in ((drops, kernel), (ignores, kernel), (drops, helper)):
        with pytest.raises(KernelError, match=r"`out = kernel\(...\)`"):
            jax.jit(functools.partial(function, call=call))(jnp.ones(2))
    jax.jit(kernel)(jnp.ones(2), jnp.ones(2))
    assert jax.jit(lambda x: helper(x, jnp.zeros_like(x)))(jnp.ones(2)).tolist() == [2, 2]


def test_a_limit_on_recordings_holds_for_free_sizes():
    chex.clear_trace_counter()

    @pypto.jit
    @chex.assert_max_traces(n=1)
    def kernel(x: pypto.Tensor([pypto.DYNAMIC])):
        return x * float(len(range(x.shape[0])))

    assert kernel(np.ones(2, np.float32))[0] == 2
    with pytest.raises(AssertionError, match="traced > 1 times"):
        kernel(np.ones(3, np.float32))


def test_a_framework_is_followed_only_so_far():
    framework = {"__name__": "framework"}
    exec("\n".join(f"def f{k}(): return f{k + 1}()" for k in range(5000)), framework)
    guards = Reachable([("self", framework["f0"])]).guards()
    assert 200 < len(guards.all) < 2000
