"""For any TIK instruction in any of its dtypes, a kernel that calls it once on random data."""

import inspect

import numpy as np

from pypto_jax import tik
from pypto_jax.tik._instructions.convert import CONVERSIONS
from pypto_jax.tik._instructions.declare import INSTRUCTIONS
from tests.pypto_jax.tik.bench import Bench, blocks, noise

SIZE = 2048
CONVERTING = ("vec_conv", "vconv", "h_cast", "scatter_vconv")
# `printf` calls the host, so it compiles only where the device is.
PAIRS = [
    (name, dtype)
    for name, instruction in INSTRUCTIONS.items()
    for dtype in instruction.support
    if name != "printf" and (name not in CONVERTING or any(a == dtype for a, _ in CONVERSIONS))
]
# Arguments by the end of their names; any other is a tensor of the dtype, or has a default.
NUMBERS = {
    "mask": 27,
    "repeat_times": 2,
    "blk_stride": 1,
    "rep_stride": 8,
    "_stride": 1,
    "_gap": 1,
    "scalar": 3,
    "number": 5,
    "burst": 2,
    "burst_num": 2,
    "burst_len": 32,
    "sid": 0,
    "index": 0,
    "high_half": False,
    "chw2hwc": True,
    "m_len": 32,
    "channels": 3,
    "cmp_mode": "GE",
    "src1_pattern": 2,
    "pipe": "PIPE_ALL",
}


class OneCall(Bench):
    """Every tensor and Scalar that the instruction gets comes from GM, and goes back there."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.held, self.scalars = dtype, [], []

    def tensor(self, dtype=None, scope=tik.scope_ubuf, size=SIZE, data=None):
        if data is None:
            data = noise(self.count, size, dtype or self.dtype)
            data = data * 4 if data.dtype.kind == "f" else data
        self.held.append(self.put(data, scope))
        return self.held[-1]

    def blank(self, dtype, scope=tik.scope_ubuf, size=SIZE):
        self.held.append(self.new(dtype, size, scope))
        return self.held[-1]

    def scalar(self, dtype):
        self.scalars.append(self.Scalar(dtype, init_value=self.tensor(dtype, size=32)[3]))
        return self.scalars[-1]

    def call(self, name, **given):
        method = getattr(self, name)
        for role, parameter in inspect.signature(method).parameters.items():
            is_optional = parameter.default is not parameter.empty or role in ("args", "argv")
            if role not in given and (not is_optional or role.endswith("rep_stride")):
                numbers = (value for end, value in NUMBERS.items() if role.endswith(end))
                number = next(numbers, None)
                given[role] = self.tensor() if number is None else number
        return method(**given)

    def finished(self, name):
        for scalar in self.scalars:
            self.blank(scalar.dtype, size=32)[0].set_as(scalar)
        for tensor in self.held:
            self.outputs.append(self.new(tensor.dtype, tensor.shape, tik.scope_gm))
            if tensor.scope == tik.scope_cc:
                self.fixpipe(self.outputs[-1], tensor, 1, blocks(tensor), 0, 0)
            else:
                self.data_move(self.outputs[-1], tensor, 0, 1, blocks(tensor), 0, 0)
        return self.BuildCCE(name, self.inputs, self.outputs), list(self.feed.values())


def _conversions(t, name):
    for (source, target), modes in CONVERSIONS.items():
        for mode in modes if source == t.dtype else ():
            is_scaled = (source, target) == ("int32", "float16")
            if not (is_scaled and name == "h_cast"):
                scale = {"deqscale": 2.0**-18} if is_scaled else {}
                dst, src = t.tensor(target, size=512), t.held[0]
                given = {"dst": dst, "src": src[:512]}
                if name == "scatter_vconv":
                    given = {f"{role}_list": _blocks(x) for role, x in given.items()}
                t.call(name, round_mode=mode, **given, **scale)


def _blocks(x):
    return [x[k * 32 // np.dtype(x.dtype).itemsize] for k in range(8)]


def _listed(t, name):
    roles = inspect.signature(getattr(t, name)).parameters
    t.call(name, **{role: _blocks(t.tensor()) for role in roles if role.endswith("_list")})


def _windows(t, name):
    geometry = [1, 0, 1, 0], 5, 5, *[0] * (name == "load3dv1"), 1, 0, -1, -1, 1, 1, 2, 2, 1, 1
    if name == "col2img":
        return t.col2img(t.tensor(), t.tensor(), *geometry, 2)
    return t.load3dv1(
        t.tensor(), t.put(noise(0, SIZE, t.dtype), tik.scope_cbuf), *geometry, 1, 1, 2
    )


def _interpolation(t, _):
    offsets = t.tensor(data=np.arange(32, 0, -1, np.int32) * 64)
    t.vbi(100, t.tensor(), t.tensor(), t.tensor(), offsets, 1, 2, 2, 1, 128)


def _overflow(t, _):
    t.set_overflow_status(0)
    t.vec_ln(64, t.tensor("float32"), t.tensor("float32"), 1, 8, 8)
    t.get_overflow_status(t.scalar("uint64"))


def _box_offset(t, _):
    t.set_rpn_offset(0.0)
    t.call("vrpac")


def _product(t, name):
    wide = "float32" if t.dtype == "float16" else "int32"
    depth, dst = 32 // np.dtype(t.dtype).itemsize, t.blank(wide, tik.scope_cc)
    a, b = (t.put(noise(seed, 4096, t.dtype), tik.scope_cbuf) for seed in range(2))
    if name == "conv2d":
        shapes = [1, 5, 5, depth], [1, 2, 2, 16, depth]
        t.conv2d(dst, a, b, *shapes, [1, 1], [0, 0, 0, 0], [1, 1])
    elif name == "matmul":
        t.matmul(dst, a, b, 19, 40, 30)
    else:
        left, right = (t.new(t.dtype, 4096, scope) for scope in (tik.scope_ca, tik.scope_cb))
        load = "load2dv1" if name == "mmad" else name
        for target, source in ((left, a), (right, b)):
            t.call(load, dst=target, src=source, repeat_times=4)
        t.mmad(dst, left, right, 32, 2 * depth, 32, 0)


def _fixpipe(t, name):
    sums = t.blank(t.dtype, tik.scope_cc)
    t.broadcast_ub_to_l0c(sums, t.tensor(), 2, 3, 1, 1)
    t.call("fixpipe", dst=t.tensor(), src=sums)


def _atomic(t, name):
    t.outputs.append(t.gm(noise(0, SIZE, t.dtype)))
    t.set_atomic_add(["float32", "float16", "int16", "int32", "int8"].index(t.dtype) + 1)
    t.data_move(t.outputs[0], t.tensor(), 0, 1, 5, 0, 0)
    t.set_atomic_add(0)


def _scalars(t, name):
    if name != "scalar_conv":
        sources = [t.scalar(t.dtype) for _ in range(1 + (name in ("scalar_min", "scalar_max")))]
        return getattr(t, name)(t.scalar(t.dtype), *sources)
    targets = ("int32", "float16") if t.dtype == "float32" else ("float32",)
    return [t.scalar_conv("", t.scalar(target), t.scalar(t.dtype)) for target in targets]


def _suppression(t, _):
    t.set_rpn_cor_ir(1)
    t.rpn_cor_diag(t.tensor(), t.tensor(), t.rpn_cor(t.tensor(), t.tensor(), 1, 1, 2))


def _mask_register(t, name):
    if name.startswith("vcmp_"):
        return t.mov_cmpmask_to_tensor(t.tensor("uint16"), t.call(name))
    return t.mov_cmpmask_to_tensor(t.tensor(), t.call("mov_tensor_to_cmpmask"))


def _scatter(t, name):
    dst, src = t.tensor(), t.tensor()
    block = 32 // np.dtype(t.dtype).itemsize
    lists = {"dst_list": dst, "src_list": src}
    lists = {role: [x[k * block] for k in range(16)] for role, x in lists.items()}
    t.call(name, **lists, dst_rep_stride=16, src_rep_stride=16)


def _merge(t, name):
    boxes = noise(0, (4, 16, 8), t.dtype)
    boxes[..., 4] = -np.sort(-boxes[..., 4])
    t.vmrgsort4(t.tensor(), [t.put(each) for each in boxes], [16, 9, 4, 1], False, 15)


def _with(**makers):
    return lambda t, name: t.call(name, **{role: make(t) for role, make in makers.items()})


def _words(t):
    return t.tensor("uint16")


# By the start of the name, the instructions that need more than `OneCall.call` gives.
SPECIAL = {
    CONVERTING: lambda t, name: (t.tensor(), _conversions(t, name)),
    ("matmul", "mmad", "conv2d", "load2d"): _product,
    ("fixpipe", "broadcast_ub_to_l0c"): _fixpipe,
    ("scatter_v",): _listed,
    ("load3dv1", "col2img"): _windows,
    ("vbi",): _interpolation,
    ("get_overflow", "set_overflow"): _overflow,
    ("set_rpn_offset",): _box_offset,
    ("set_atomic_add",): _atomic,
    ("scalar_",): _scalars,
    ("set_rpn_cor_ir", "rpn_cor"): _suppression,
    ("vcmp_", "mov_"): _mask_register,
    ("vec_trans_scatter", "vnchwconv"): _scatter,
    ("vmrgsort4",): _merge,
    ("vec_cmpv", "vcmpv"): _with(dst=_words),
    ("vec_sel", "vsel"): _with(mode=lambda t: 2, sel=_words),
    ("h_cmpv", "h_sel"): _with(mask_tensor=_words),
    ("h_reduce",): _with(dst=lambda t: t.tensor()[:1]),
    ("vcbd",): _with(dst=lambda t: t.tensor("int32" if "16" in t.dtype else "int16")),
    ("vgather",): _with(offsets=lambda t: t.tensor(data=np.arange(256, 0, -1, np.int32) * 12)),
    ("vec_trans",): _with(dst_rep_stride=lambda t: 1, src_rep_stride=lambda t: 2),
    ("tensor_mov",): _with(block_mode=lambda t: ""),
    ("data_move_pad",): _with(src=lambda t: t.gm(noise(0, SIZE, t.dtype)), burst=lambda t: 24),
    ("pipe_barrier",): lambda t, name: (t.tensor(), t.call(name)),
    ("block_barrier",): lambda t, name: (t.tensor(), t.block_barrier(t.gm(np.zeros(8, np.int64)))),
}


def one_call(name, dtype):
    """The kernel, and its arguments."""
    tik.set_current_compile_soc_info("Ascend310B")
    try:
        t = OneCall(dtype)
        next((f for starts, f in SPECIAL.items() if name.startswith(starts)), OneCall.call)(t, name)
        return t.finished(f"{name}_{dtype}")
    finally:
        tik.set_current_compile_soc_info("Ascend310")
