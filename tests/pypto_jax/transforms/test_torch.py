"""Kernels as torch operators."""

import collections
import dataclasses
import io

import jax
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import library
from pypto_jax.library import tik
from tests.support import python

torch = pytest.importorskip("torch")
GRAPHS_HOLD_KERNELS = pytest.importorskip("pypto_jax._call.in_torch.entries").GRAPHS_HOLD_KERNELS

close = torch.testing.assert_close
slow = pytest.mark.slow
in_one_graph = pytest.mark.skipif(not GRAPHS_HOLD_KERNELS, reason="this torch breaks the graph")
BACKENDS = ["aot_eager", pytest.param("inductor", marks=slow)]


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pypto.jit
def gate(x: pypto.Tensor([pypto.DYNAMIC, 8]), w, out: pypto.Tensor([pypto.DYNAMIC, 8]), by=1.0):
    pypto.set_vec_tile_shapes(2, 8)
    for row in pypto.loop(0, x.shape[0], 2):
        tile = x[row : row + 2]
        out[row:] = tile * pypto.sigmoid(tile * w) * by


@pypto.jit
def double(x):
    x[:] = x * 2.0


def ours(x, w, by=1.0):
    return gate.as_torch()(x, w, torch.empty_like(x), by=by)


def theirs(x, w, by=1.0):
    return x * torch.sigmoid(x * w) * by


def inputs(rows=3):
    return torch.randn(rows, 8, requires_grad=True), torch.randn(1, 8, requires_grad=True)


def with_gradients(function, *args):
    result = function(*args)
    tensors = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    return result, *torch.autograd.grad(result.sin().sum(), tensors)


def test_first_and_second_gradients_match_torch_and_no_argument_changes():
    x, weights, out = torch.randn(3, 8, requires_grad=True), torch.randn(3, 8), torch.zeros(3, 8)

    def derivatives(softmax):
        y = softmax(x)
        (first,) = torch.autograd.grad((y * weights).sum(), x, create_graph=True)
        return y, first, *torch.autograd.grad(first.square().sum(), x)

    wanted = derivatives(lambda x: torch.softmax(x, -1))
    close(derivatives(lambda x: library.softmax.as_torch()(x, out)), wanted)
    close(derivatives(tik.softmax(3, 8).as_torch()), wanted)
    assert not out.any()


def test_nested_results_with_integers_constants_and_bfloat16():
    @pypto.jit
    def kernel(pair, counts, out, by):
        out[:] = pair[0] * pair[1] * by
        return {"out": out, "counts": counts + counts, "label": "done"}

    x = torch.tensor([1.0, 3.0], dtype=torch.bfloat16, requires_grad=True)
    like = jax.ShapeDtypeStruct((2,), jax.numpy.bfloat16)
    function = kernel.as_torch()
    for run in (
        function,
        torch.compile(function, fullgraph=GRAPHS_HOLD_KERNELS, backend="aot_eager"),
    ):
        result = run([x, x], torch.tensor([2**40]), like, by=2.0)
        assert result["out"].tolist() == [2, 18] and result["label"] == "done"
        assert result["counts"].tolist() == [2**41] and not result["counts"].requires_grad
        assert torch.autograd.grad(result["out"].sum(), x)[0].tolist() == [4, 12]


@dataclasses.dataclass
class Holder:
    x: object
    by: float = 2.0
    dtype: object = pypto.DT_FP32


@pypto.jit
def held(holder):
    return pypto.cast(holder.x * holder.by, holder.dtype)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_dataclass_is_followed_and_may_change_before_the_backward_pass(compiles):
    holder, function = Holder(torch.ones(2, requires_grad=True)), held.as_torch()
    run = (
        torch.compile(function, fullgraph=GRAPHS_HOLD_KERNELS, backend="aot_eager")
        if compiles
        else function
    )
    first, holder.by = run(holder), 3.0
    (first + 10 * run(holder)).sum().backward()
    assert holder.x.grad.tolist() == [32, 32]


def test_arrays_that_autograd_cannot_follow_are_refused():
    slotted = dataclasses.make_dataclass("Slotted", ["x"], slots=True)(torch.ones(2))
    with pytest.raises(pypto.KernelError, match="inside an object"):
        pypto.jit(lambda holder: holder.x * 2.0).as_torch()(slotted)
    with pytest.raises(pypto.KernelError, match="is a ndarray"):
        library.axpy.as_torch()(torch.ones(2), np.ones(2, np.float32))
    with pytest.raises(pypto.KernelError, match="float64"):
        library.axpy.as_torch()(torch.ones(2), torch.ones(2).double())


@pytest.mark.parametrize("backend", BACKENDS)
@in_one_graph
def test_one_graph_serves_every_size_and_a_new_constant_makes_another(backend):
    compiled = torch.compile(ours, fullgraph=GRAPHS_HOLD_KERNELS, dynamic=True, backend=backend)
    for rows, stance in ((3, "default"), (5, "fail_on_recompile")):
        args = inputs(rows)
        with torch.compiler.set_stance(stance):
            close(with_gradients(compiled, *args, 1.0), with_gradients(theirs, *args))
    close(compiled(*args, 0.5), theirs(*args, 0.5))


@in_one_graph
def test_a_tik_kernel_takes_a_symbolic_size():
    add = tik.add().as_torch()

    @torch.compile(fullgraph=GRAPHS_HOLD_KERNELS, dynamic=True, backend="aot_eager")
    def function(x):
        return add(x, x * x, x.numel(), out=torch.empty_like(x))

    for size, stance in ((16, "default"), (24, "fail_on_recompile")):
        x = torch.randn(size, requires_grad=True)
        with torch.compiler.set_stance(stance):
            close(with_gradients(function, x), with_gradients(lambda x: x + x * x, x))


def _sum(f):
    return lambda x, w: f(x, w).sin().sum()


func = torch.func
TRANSFORMS = {
    "grad": lambda f, x, w: func.grad(_sum(f), (0, 1))(x, w),
    "vmap": lambda f, x, w: func.vmap(f, (2, None))(torch.stack([x, -x], 2), w),
    "jvp": lambda f, x, w: func.jvp(lambda w: f(x, w), (w,), (w.cos(),)),
    "per_sample": lambda f, x, w: func.vmap(func.grad(_sum(f), 1), (0, None))(x[:, None], w),
    "grad_of_vmap": lambda f, x, w: func.grad(_sum(func.vmap(f, (0, None))), 1)(x[:, None], w),
    "jacrev": lambda f, x, w: func.jacrev(f, 1)(x, w),
    "jacfwd": lambda f, x, w: func.jacfwd(f)(x, w),
    "hessian": lambda f, x, w: func.hessian(_sum(f), 1)(x, w),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func(name):
    x, w = torch.randn(3, 8), torch.randn(1, 8)
    close(TRANSFORMS[name](ours, x, w), TRANSFORMS[name](theirs, x, w))


@pytest.mark.parametrize("name", ["grad", "vmap", "jvp", "per_sample"])
def test_torch_func_compiles(name):
    x, w = torch.randn(3, 8), torch.randn(1, 8)
    compiled = torch.compile(TRANSFORMS[name], fullgraph=GRAPHS_HOLD_KERNELS, backend="aot_eager")
    close(compiled(ours, x, w), TRANSFORMS[name](theirs, x, w))


def test_dual_tensors():
    from torch.autograd import forward_ad

    x, w = torch.randn(3, 8), torch.randn(1, 8)
    double(torch.ones(3, 8))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.cos())
        close(*(forward_ad.unpack_dual(f(dual, w)).tangent for f in (ours, theirs)))
        with pytest.raises(pypto.KernelError, match="as_torch"):
            double(dual)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    from torch.utils.checkpoint import checkpoint

    x, w = inputs()
    checkpoint(ours, x, w, use_reentrant=use_reentrant).sin().sum().backward()
    close((x.grad, w.grad), with_gradients(theirs, x, w)[1:])


def test_opcheck():
    x, w = inputs()
    results = torch.library.opcheck(*gate.as_torch().operator(x, w, torch.zeros(3, 8)))
    assert set(results.values()) == {"SUCCESS"}


class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.norm = torch.nn.Parameter(torch.randn(8)), library.rms_norm.as_torch()

    def forward(self, x):
        return self.norm(x, self.gain, torch.empty_like(x))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=in_one_graph)])
def test_export_keeps_the_operator_its_rules_and_a_free_size(strict):
    model, free = Norm(), {"x": {0: torch.export.Dim("rows")}}
    exported = torch.export.export(model, (torch.randn(3, 8),), dynamic_shapes=free, strict=strict)
    assert "pypto_jax.call" in str(exported.graph)
    x, module = torch.randn(5, 8, requires_grad=True), exported.module()
    wanted = with_gradients(lambda x: torch.rms_norm(x, [8], model.gain, 1e-6), x)
    close(with_gradients(module, x), wanted)
    close(func.grad(lambda x: module(x).sin().sum())(x), wanted[1])


@slow
def test_another_process_runs_a_saved_export(tmp_path):
    model, x = Norm(), torch.randn(3, 8)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "norm.pt2")
    torch.save((x, torch.rms_norm(x, [8], model.gain, 1e-6)), tmp_path / "case.pt")
    script = f"""
import torch, pypto_jax.library, pypto_jax.torch_ops
x, wanted = torch.load({str(tmp_path / "case.pt")!r})
torch.testing.assert_close(torch.export.load({str(tmp_path / "norm.pt2")!r}).module()(x), wanted)
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr


def test_autocast_gives_a_kernel_the_dtypes_that_it_takes():
    @pypto.jit
    def declared(x: pypto.Tensor([3, 8], pypto.DT_FP32), w: pypto.Tensor([1, 8], pypto.DT_BF16)):
        return x * pypto.cast(w, pypto.DT_FP32)

    x, w = inputs()
    with torch.autocast("cpu"):
        narrow = x @ torch.eye(8)
        results = ours(narrow, w), declared.as_torch()(narrow, w)
        through_tik = tik.softmax(3, 8).as_torch()(narrow)
        assert Norm()(narrow).dtype == torch.bfloat16
    close(results, (theirs(narrow.float(), w), narrow.float() * w.bfloat16()))
    close(through_tik, narrow.float().softmax(-1))
    close(torch.autograd.grad(results[1].sum(), x)[0], w.bfloat16().float().expand(3, 8))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_plain_call_writes_in_place_in_a_compiled_function(backend):
    softmax = tik.softmax(3, 8)

    @torch.compile(fullgraph=GRAPHS_HOLD_KERNELS, backend=backend)
    def function(x, w, state):
        out = torch.empty_like(x)
        gate(x, w, out)
        double(state[1:])
        return softmax(out) + state

    x, w, state = torch.randn(3, 8), torch.randn(1, 8), torch.ones(3, 8)
    result = function(x, w, state)
    assert state[:, 0].tolist() == [1, 2, 2]
    close(result, theirs(x, w).softmax(-1) + state)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return double(x.clone())

    @staticmethod
    def backward(ctx, gradient):
        return double(gradient.clone())


def test_hand_written_rules_compile():
    x = torch.randn(3, 8, requires_grad=True)
    compiled = torch.compile(
        lambda x: Doubled.apply(x), fullgraph=GRAPHS_HOLD_KERNELS, backend="aot_eager"
    )
    close(with_gradients(compiled, x), with_gradients(lambda x: 2 * x, x))


def test_other_arrays_end_the_graph():
    array = jax.numpy.ones(2)
    function = torch.compile(lambda y: library.axpy(array, y, 2.0) + 1, backend="eager")
    assert function(torch.ones(2)).tolist() == [4, 4]


def test_fake_and_meta_tensors():
    from torch._subclasses import FakeTensorMode

    softmax = tik.softmax(3, 8)
    for mode in (FakeTensorMode(), torch.device("meta")):
        with mode:
            (x, w), out = inputs(), torch.empty(3, 8)
            assert gate(x, w, out) is out
            results = softmax(out), *with_gradients(ours, x, w)
        assert [tuple(r.shape) for r in results] == [(3, 8), (3, 8), (3, 8), (1, 8)]
        assert {(type(r), r.device) for r in results} == {(type(x), x.device)}


def test_make_fx_sees_a_warm_plain_call():
    from torch.fx.experimental.proxy_tensor import make_fx

    def function(x):
        return double(x + 1)

    function(torch.ones(2))
    assert make_fx(function)(torch.ones(2))(torch.zeros(2)).tolist() == [2, 2]


def test_a_write_that_autograd_would_miss_is_refused():
    h = torch.ones(2, requires_grad=True) * 3
    with torch.no_grad():
        for _ in range(2):
            double(h)
    wrapped = pypto.from_torch(h)
    for call in (
        lambda: double(h),
        lambda: double(h[:1]),
        lambda: double.check(h),
        lambda: double.eager(h),
        lambda: double(wrapped),
        lambda: func.grad(lambda w: double(w * 3).sum())(h),
        lambda: torch.compile(lambda h: double(h * 1), backend="eager")(h),
    ):
        with pytest.raises(RuntimeError, match="as_torch"):
            call()
    assert h.tolist() == [12, 12]


def test_a_call_leaves_a_tensor_resizable():
    x = torch.ones(2)
    for call in (double, double, double.as_torch(), double.check, double.eager):
        for tensor in (x, call(x)):
            assert tensor.untyped_storage().resizable()
    wrapped = pypto.from_torch(x)
    double(wrapped)
    assert x.resize_(4096)[:2].tolist() == [32, 32]
    with pytest.raises(pypto.KernelError, match="resized"):
        double(wrapped)


def test_a_tensor_whose_memory_was_freed_is_refused():
    x = double(double(torch.ones(2)))
    x.untyped_storage().resize_(0)
    with pytest.raises(pypto.KernelError, match="no memory"):
        double(x)


def test_a_lazily_negated_view_is_read_and_written():
    z, y = torch.tensor([1 + 2j, 3 + 4j]), torch.zeros(2)
    view = z.conj().imag
    assert library.axpy(view, y, 1.0).tolist() == [-2, -4]
    assert double.as_torch()(view).tolist() == [-4, -8]
    assert library.axpy(torch.ones(2), view, 1.0) is view and view.is_neg()
    assert z.tolist() == [1 + 1j, 3 + 3j]


def test_a_model_is_saved_before_and_after_a_call():
    model, x = Norm(), torch.randn(3, 8)
    for _ in range(2):
        torch.save(model, file := io.BytesIO())
        file.seek(0)
        close(torch.load(file, weights_only=False)(x), torch.rms_norm(x, [8], model.gain, 1e-6))
        model(x).sum().backward()


Rows = pypto.Tensor([pypto.DYNAMIC, 8])
Pair = collections.namedtuple("Pair", "twice more")


@pytest.mark.parametrize("pack", [tuple, list, Pair._make, lambda xs: {"a": xs, "b": (None, 3)}])
def test_several_results_compile_in_any_container(pack):
    kernel, x = pypto.jit(lambda x: pack([x * 2.0, x + 1.0])), torch.randn(3, 8)
    for call in (kernel, kernel.as_torch()):
        got = torch.compile(
            lambda x, call=call: call(x), fullgraph=GRAPHS_HOLD_KERNELS, backend="aot_eager"
        )(x)
        assert type(got) is type(pack([x, x]))
        close(got, pack([x * 2, x + 1]))


def padded(x: Rows):
    out = pypto.Tensor([pypto.ceildiv(x.shape[0], 4) * 4, 8], x.dtype)
    for row in pypto.loop(0, x.shape[0], 4):
        out[row:] = x[row : row + 4] * 2.0
    return out


def whole(x: Rows):
    return pypto.concat([x * 2.0, x], 0), pypto.sum(x, 0)


def capped(x: Rows):
    return x[:9] * 2.0 if x.shape[0] > 9 else x * 2.0


@pytest.mark.parametrize("is_operator", [False, True])
@pytest.mark.parametrize(
    ("body", "formula", "count"),
    [
        (padded, lambda x: torch.nn.functional.pad(x * 2, (0, 0, 0, -len(x) % 4)), 1),
        (whole, lambda x: (torch.cat([x * 2, x]), x.sum(0)), 1),
        (capped, lambda x: x[:9] * 2, None),
    ],
)
def test_a_returned_result_follows_a_symbolic_size(body, formula, count, is_operator):
    kernel, graphs = pypto.jit(body), []
    call = kernel.as_torch() if is_operator else kernel

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(
        lambda x: call(x), fullgraph=GRAPHS_HOLD_KERNELS, dynamic=True, backend=backend
    )
    for rows in (5, 3, 12, 21):
        x = torch.randn(rows, 8, requires_grad=is_operator)
        close(got := compiled(x), wanted := formula(x))
        if is_operator:
            close(*(torch.autograd.grad(y[0].sum(), x) for y in (got, wanted)))
    assert count in (None, len(graphs)) or not GRAPHS_HOLD_KERNELS


def test_an_export_of_a_returned_result_takes_any_size():
    call = pypto.jit(padded).as_torch()

    class Model(torch.nn.Module):
        def forward(self, x):
            return call(x)

    free = {"x": {0: torch.export.Dim("rows", min=2)}}
    module = torch.export.export(
        Model(), (torch.ones(5, 8),), dynamic_shapes=free, strict=False
    ).module()
    assert module(torch.ones(10, 8)).sum(1).tolist() == [16] * 10 + [0] * 2


def test_a_warm_call_refuses_a_view_whose_storage_has_shrunk():
    for size in (0, 40):
        base = torch.ones(16)
        view = double(double(base[8:]))
        base.untyped_storage().resize_(size)
        with pytest.raises(pypto.KernelError, match="no memory"):
            double(view)


class Scaling(torch.nn.Module):
    factor = 1.0

    @pypto.jit
    def scale(self, x):
        return x * self.factor

    def forward(self, x):
        for factor in (2.0, 5.0):
            self.factor = factor
            x = self.scale.as_torch()(x)
        return x


FACTOR = 1.0


@pypto.jit
def by_the_global(x):
    return x * FACTOR


def through_a_global(x):
    global FACTOR
    FACTOR = 2.0
    y = by_the_global.as_torch()(x)
    FACTOR = 5.0
    return by_the_global.as_torch()(y)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("make", [Scaling, lambda: through_a_global])
def test_a_gradient_is_that_of_the_call_that_ran(make, compiles):
    function = torch.compile(make(), backend="aot_eager") if compiles else make()
    for _ in range(2):
        x = torch.ones(1, requires_grad=True)
        (y := function(x)).backward()
        assert (y.item(), x.grad.item()) == (10, 10)
    if not compiles:
        assert func.grad(lambda x: function(x).sum())(x) == 10


@pytest.mark.parametrize("backend", [None, *BACKENDS])
def test_state_and_captured_arrays_may_change_before_the_backward_pass(backend):
    factor, table = 2.0, np.float32([1, 2])
    call = pypto.jit(lambda x: x * pypto.from_numpy(table) * factor).as_torch()
    run = (
        torch.compile(lambda x: call(x), fullgraph=GRAPHS_HOLD_KERNELS, backend=backend)
        if backend
        else call
    )
    x = torch.ones(2, requires_grad=True)
    first, factor, table[:] = run(x), 3.0, 10
    second, factor, table[:] = run(x), 0.0, 0
    (first + second).sum().backward()
    assert (first.tolist(), x.grad.tolist()) == ([2, 4], [32, 34])


def test_a_captured_parameter_has_a_gradient():
    w, x = torch.nn.Parameter(torch.tensor([2.0, 3.0])), torch.tensor([5.0, 7.0])
    call = pypto.jit(lambda x: x * pypto.from_torch(w)).as_torch()
    call(x).sum().backward()
    assert w.grad.tolist() == [5, 7]
    assert func.vmap(call)(torch.stack([x, -x])).tolist() == [[10, 21], [-10, -21]]
    if GRAPHS_HOLD_KERNELS:
        with pytest.raises(RuntimeError, match="Pass that tensor as an argument"):
            torch.compile(lambda x: call(x), fullgraph=True, backend="aot_eager")(x)


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no FP4")
def test_packed_fp4_has_two_values_in_a_byte_and_the_first_in_its_low_half():
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([magnitudes, -magnitudes]).bfloat16().reshape(2, 8)
    pairs = torch.arange(0x10, 0x100, 0x22, dtype=torch.uint8).reshape(2, 4)
    widen = pypto.jit(lambda x: pypto.cast(x, pypto.DT_BF16))
    narrow = pypto.jit(lambda x: pypto.cast(x, pypto.DT_FP4_E2M1X2))

    @pypto.jit
    def narrow_into(x, out):
        out[:] = pypto.cast(x, pypto.DT_FP4_E2M1X2)

    for _ in range(2):
        out = torch.zeros_like(pairs).view(torch.float4_e2m1fn_x2)
        narrow_into(values, out)
        close(widen(pairs.view(torch.float4_e2m1fn_x2)), values)
        close([narrow(values).view(torch.uint8), out.view(torch.uint8)], [pairs, pairs])
        out.view(torch.uint8).zero_()
        narrow_into(pypto.from_torch(values), pypto.from_torch(out))
        close(out.view(torch.uint8), pairs)
