"""Methods, operators, errors and the reference page."""

import operator
import pathlib
import runpy

import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import _ops, experimental, pypto_impl
from pypto_jax._ops.declare import OPS
from pypto_jax.operation import op_wrapper
from tests.pypto_jax.ops.harness import tensor

METHODS = """abs add amax amin axpy_ ceil clone cos cumprod cumsum div exp exp2 expand_clone expm1
floor fmod gather gcd gelu index_add index_add_ log log10 log2 logical_not matmul maximum mul neg
permute reciprocal relu remainder reshape round rsqrt scatter scatter_ scatter_update sigmoid sin
softmax sqrt sub sum topk transpose tril triu trunc unsqueeze view concat"""
DOCS = pathlib.Path(__file__).parents[3] / "docs"


def test_methods_are_the_ops_themselves():
    for name in METHODS.split():
        assert getattr(pypto.Tensor, name) is getattr(pypto, name)


def test_every_declared_op_is_exported():
    assert set(_ops.__all__) == {name for name, op in OPS.items() if not op.is_experimental}
    assert {name for name, op in OPS.items() if op.is_experimental} < set(experimental.__all__)


def test_the_reference_page_is_current():
    page = runpy.run_path(str(DOCS / "make_reference.py"))["page"]()
    assert (DOCS / "pypto-reference.md").read_text("utf-8") == page, "Run docs/make_reference.py."


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge"]
)
def test_operators_take_a_scalar_of_any_kind_on_either_side(name):
    apply, x = getattr(operator, name), np.float32([1, 2, 4])
    for two in (2, 2.0, np.float32(2), pypto.Element(pypto.DT_FP32, 2), pypto.SymbolicScalar(2)):
        np.testing.assert_array_equal(apply(tensor(x), two), apply(x, 2))
        np.testing.assert_array_equal(apply(two, tensor(x)), apply(2, x))


def test_the_method_where_keeps_its_own_elements():
    x = tensor([1, 2, 4])
    np.testing.assert_array_equal(x.where(x > 1, -x), [-1, 2, 4])


def test_ops_that_programs_define():
    divide, eight = op_wrapper(pypto_impl.ScalarDivS), pypto_impl.Element(pypto.DT_FP32, 8)
    results = [divide(tensor([2]), eight, reverse) for reverse in (False, True)]
    np.testing.assert_array_equal(results, [[0.25], [4]])


def f(*shape):
    return pypto.Tensor(shape, pypto.DT_FP32)


def i(*shape):
    return pypto.Tensor(shape, pypto.DT_INT32)


def conv(x, weight, dtype=pypto.DT_FP32, **options):
    return pypto.conv(x, weight, dtype, [1], [0, 0], [1], **options)


FP32 = pypto.DT_FP32
ERRORS = [
    (lambda: pypto.exp(f(0, 2)), ValueError, r"exp: `input` of shape \[0, 2\] is empty"),
    (lambda: pypto.exp(np.ones(2)), TypeError, "must be a Tensor, not a ndarray"),
    (lambda: pypto.amax(f(2)), TypeError, r"amax: missing a required argument: 'dim'"),
    (lambda: f(2, 3) + f(2, 4), ValueError, r"add: The shapes \[2, 3\] and \[2, 4\] do not"),
    (lambda: f(2) * i(2), TypeError, "`input` is DT_FP32 and `other` is DT_INT32"),
    (lambda: i(2) / 0.5, TypeError, "float scalar cannot be combined with a DT_INT32"),
    (lambda: 0.5 - i(2), TypeError, "float scalar"),
    (lambda: pypto.maximum(1, 2), TypeError, "must be a Tensor"),
    (lambda: pypto.bitwise_and(f(2), 1), TypeError, "must hold integers"),
    (lambda: pypto.lrelu(f(2), -1.0), ValueError, "finite and not negative"),
    (lambda: pypto.where(f(2), 1, 0), TypeError, "must be a DT_BOOL"),
    (lambda: pypto.clip(f(2), f(2), 1), TypeError, "One bound is a tensor"),
    (lambda: pypto.clip(f(2), f(3, 2)), ValueError, "does not broadcast to"),
    (lambda: pypto.prelu(f(2, 3, 4), f(4)), ValueError, r"must have shape \[3\]"),
    (lambda: pypto.cast(f(2), FP32, "floor"), TypeError, "must be a CastMode"),
    (lambda: pypto.cast(f(2), pypto.DT_HF8), RuntimeError, "DT_HF8 is not supported"),
    (lambda: f(2, 3).sum(2), ValueError, "`dim` 2 is out of range"),
    (lambda: pypto.var(f(2, 3), (1, -1)), ValueError, "each once"),
    (lambda: f(2, 3).topk(4), ValueError, "`k` is 4"),
    (lambda: pypto.full([2], np.inf, pypto.DT_INT32), ValueError, "DT_INT32 cannot hold"),
    (lambda: pypto.zeros([2], FP32), TypeError, "keyword-only"),
    (lambda: pypto.arange(0, 1, 1e-9), ValueError, "too near"),
    (lambda: pypto.arange(3, 3), ValueError, "gives 0 elements"),
    (lambda: pypto.arange(2**31, 2**31 + 2), ValueError, "INT32 range"),
    (lambda: pypto.uniform([4], [1], [0], [1], FP32), ValueError, "`counter` must be a list"),
    (lambda: pypto.normal([4], [1], [0, 0], [2], FP32), ValueError, "`alg`"),
    (lambda: f(2, 3).view([2], [0, 0]), ValueError, "must have the rank"),
    (lambda: f(2, 3).view([2, 2], [0]), ValueError, "`offsets` must list"),
    (lambda: f(2, 3).view(dtype=pypto.DT_INT64), ValueError, "not a whole number"),
    (lambda: f(4).assemble(i(2), [0]), TypeError, "cannot be written into"),
    (lambda: f(2, 3).reshape([4, -1]), ValueError, "cannot take the shape"),
    (lambda: f(2, 3).permute([0, 0]), ValueError, "not a permutation"),
    (lambda: f(2, 3).expand_clone([4, 3]), ValueError, "cannot expand"),
    (lambda: pypto.concat([f(2, 3), f(2, 4)]), ValueError, r"`tensors\[1\]` has shape"),
    (lambda: pypto.concat([f(2).view([4], [0]), f(2)]), ValueError, "not fully valid"),
    (lambda: pypto.pad(f(2), (0, 1.0)), TypeError, "sequence of ints"),
    (lambda: pypto.pad(f(2), (0, -1)), ValueError, "negative"),
    (lambda: pypto.pad(i(2), (0, 1), value=0.5), ValueError, "is a float"),
    (lambda: pypto.pad(f(2), (0, 1, 0, 1)), ValueError, "4 entries"),
    (lambda: pypto.pad(f(2), (0, 1), "reflect"), ValueError, "not supported"),
    (lambda: pypto.fillpad([1]), TypeError, "must be a Tensor"),
    (lambda: f(3).tril(), ValueError, "must have rank 2"),
    (lambda: pypto.interleave(f(3), f(3)), ValueError, "multiple of 2"),
    (lambda: pypto.gathermask(f(4), 8), ValueError, "does not exist"),
    (lambda: f(2, 3).gather(0, i(5, 4)), ValueError, "does not fit"),
    (lambda: f(2, 3).gather(0, f(1, 1)), TypeError, "must hold integers"),
    (lambda: f(3).scatter(0, i(2), 1.0, reduce="max"), ValueError, "scatter: `reduce`"),
    (lambda: f(3).scatter_(0, i(2), f(1)), ValueError, "does not fit `src`"),
    (lambda: f(4, 3).scatter_update(-1, i(1, 1), f(1, 3)), ValueError, "must be -2"),
    (lambda: f(4, 2, 3).scatter_update(-2, i(1, 1), f(1, 3)), ValueError, r"\[rows, d\]"),
    (lambda: f(4, 3).index_add(0, i(2), f(3, 3)), ValueError, r"must have shape \[2, 3\]"),
    (lambda: pypto.index_put_(f(4, 3), (i(2),), f(2, 1)), ValueError, "`values` has shape"),
    (lambda: experimental.gather_in_ub(f(4, 3), i(1, 2), i(1, 2), 2, -1), ValueError, "be -2"),
    (lambda: f(2, 3) @ f(4, 2), ValueError, "differ in K"),
    (lambda: f(1, 2, 3) @ f(3, 2), ValueError, "same rank"),
    (lambda: f(2, 2).matmul(f(2, 2), extend_params={"bias": 1}), ValueError, "unknown key"),
    (lambda: conv(f(1, 2, 4), f(2, 2, 1), pypto.DT_FP16), ValueError, "share one float dtype"),
    (lambda: conv(f(1, 2, 4), f(2, 2, 1, 1)), RuntimeError, "must have rank 3"),
    (lambda: conv(f(1, 2, 4), f(3, 1, 1), groups=2), ValueError, "in 2 groups"),
    (lambda: conv(f(1, 2, 4), f(2, 2, 1), transposed=True), RuntimeError, "not supported"),
    (lambda: pypto.quantize(f(2, 3), f(3), pypto.DT_INT8, -1), ValueError, "`scale` has shape"),
    (lambda: pypto.dequantize(i(2), f(1), pypto.DT_FP16, -1), TypeError, "must be DT_FP32"),
    (lambda: pypto.quant_mx(f(32, 2), axis=-2), ValueError, "multiple of 64"),
]


@pytest.mark.parametrize(("mistake", "kind", "message"), ERRORS)
def test_a_mistake_is_named_at_its_line(mistake, kind, message):
    for run in (mistake, pypto.jit(mistake)):
        with pytest.raises(kind, match=message) as caught:
            run()
        assert isinstance(caught.value, pypto.KernelError)
        assert caught.value.where.file == __file__
