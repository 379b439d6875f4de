"""A Tik object that moves arrays on and off the chip, so that one kernel can hold many cases."""

import numpy as np

from pypto_jax import tik
from pypto_jax.tracing.ir.program import walk


def blocks(tensor):
    return -(-tensor.size * np.dtype(tensor.dtype).itemsize // 32)


def bits(array):
    return np.ascontiguousarray(array).view(f"u{array.dtype.itemsize}")


class Bench(tik.Tik):
    def __init__(self):
        super().__init__()
        self.inputs, self.feed, self.outputs, self.checks = [], {}, [], []
        self.count = 0

    def new(self, dtype, shape, scope=tik.scope_ubuf, **options):
        self.count += 1
        shape = (shape,) if isinstance(shape, int) else shape
        return self.Tensor(str(np.dtype(dtype)), shape, scope, f"x{self.count}", **options)

    def gm(self, array):
        tensor = self.new(array.dtype, array.shape, tik.scope_gm)
        self.inputs.append(tensor)
        self.feed[tensor.name] = array
        return tensor

    def put(self, array, scope=tik.scope_ubuf):
        tensor = self.new(array.dtype, array.shape, scope)
        self.data_move(tensor, self.gm(array), 0, 1, blocks(tensor), 0, 0)
        return tensor

    def unknown(self, *values, dtype="int32"):
        """Scalars whose values only the run knows."""
        tensor = self.put(np.array(values, dtype))
        scalars = [self.Scalar(dtype, init_value=tensor[k]) for k in range(len(values))]
        return scalars if len(values) > 1 else scalars[0]

    def expect(self, tensor, expected, rtol=0, atol=0):
        """`tensor` must now hold `expected`: bit for bit, unless a tolerance is given."""
        out = tensor
        if tensor.scope != tik.scope_gm:
            out = self.new(tensor.dtype, tensor.shape, tik.scope_gm)
            self.data_move(out, tensor, 0, 1, blocks(tensor), 0, 0)
        self.outputs.append(out)
        self.checks.append((np.array(expected, tensor.dtype).reshape(-1), rtol, atol))

    def expect_values(self, values, expected, dtype="int64"):
        tensor = self.new(dtype, len(values))
        for k, value in enumerate(values):
            tensor[k].set_as(value)
        self.expect(tensor, expected)

    def statements(self):
        """Those of the Program, before it is optimised."""
        call = self.kernel._bind(tuple(self.feed.values()), {})
        return list(walk(self.kernel._prepare(call)[0].program.body))

    def verify(self):
        assert self.checks
        self.BuildCCE("bench", self.inputs, self.outputs)
        # Not start_debug: its checks would triple the time that these kernels take to compile.
        results = self.kernel(*self.feed.values())
        results = map(np.asarray, results if isinstance(results, tuple) else [results])
        for k, (got, (expected, rtol, atol)) in enumerate(zip(results, self.checks, strict=True)):
            got = got.reshape(-1)
            if rtol or atol:
                np.testing.assert_allclose(got, expected, rtol, atol, err_msg=f"case {k}")
            else:
                np.testing.assert_array_equal(got, expected, err_msg=f"case {k}")
                np.testing.assert_array_equal(bits(got), bits(expected), err_msg=f"case {k}")


def noise(seed, shape, dtype="float16"):
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
