"""Windows of images, lists of blocks and interpolation, against plain loops."""

import numpy as np
import pytest

from pypto_jax import tik
from tests.pypto_jax.tik.bench import Bench, blocks, noise

F16, F32 = np.float16, np.float32


def taps(image, pad, stride, size, dilation, fill):
    """`[C1, H, W, K0]` as `[C1, Kh, Kw, windows, K0]`. Pairs are width first."""
    padded = np.pad(image, [(0, 0), pad[2:], pad[:2], (0, 0)], constant_values=fill)
    span = [dilation[k] * (size[k] - 1) + 1 for k in (1, 0)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, span, axis=(1, 2))
    windows = windows[:, :: stride[1], :: stride[0], :, :: dilation[1], :: dilation[0]]
    return windows.transpose(0, 4, 5, 1, 2, 3).reshape(len(image), *size[::-1], -1, image.shape[3])


def test_the_worked_example():
    t, image = Bench(), np.arange(1, 10).repeat(16).astype(F16)
    l1, pad = t.put(image, tik.scope_cbuf), [1, 0, 1, 0]
    for tap, rows in ((0, [0, 0, 0, 0, 1, 2, 0, 4, 5]), (1, range(1, 10))):
        ub, kept = t.new(F16, 256), t.new(F16, 144)
        t.load3dv1(ub, l1, pad, 3, 3, 0, tap, tap, -1, -1, 1, 1, 2, 2, 1, 1, 1, 1, 1)
        t.data_move(kept, ub, 0, 1, 9, 0, 0)
        t.expect(kept, np.repeat(rows, 16))
    total, ones = t.put(np.zeros(144, F32)), t.put((np.arange(256) < 64).astype(F32))
    for kh, kw in np.ndindex(2, 2):
        t.col2img(total, ones, [0] * 4, 3, 3, kw, kh, 0, 0, 1, 1, 2, 2, 1, 1, 1)
    t.expect(total, np.repeat([1, 2, 1, 2, 4, 2, 1, 2, 1], 16))
    t.verify()


@pytest.mark.parametrize("is_run_time", [False, True])
@pytest.mark.parametrize(("dtype", "given", "fill"), [(F16, -65535.0, -65504), (np.int8, 7, 7)])
def test_image_to_columns_in_both_modes(dtype, given, fill, is_run_time):
    t, depth = Bench(), 32 // np.dtype(dtype).itemsize
    image = noise(0, (2, 13, 12, depth), dtype)
    pad, stride, size, dilation = (2, 1, 1, 3), (2, 1), (3, 2), (1, 2)
    columns, l1 = taps(image, pad, stride, size, dilation, fill), t.put(image, tik.scope_cbuf)
    # The window 9 is the third of the second row.
    numbers = 13, 12, 2, 0, 3, 2, -2, -1
    h, w, x, y, three, left, x0, y0 = t.unknown(*numbers) if is_run_time else numbers
    common = *stride, *size, *dilation
    ub = t.new(dtype, (3, 16, depth))
    t.load3dv1(ub, l1, [left, *pad[1:]], h, w, 1, 2, 1, x, y, *common, 1, 1, three, 0, given)
    t.expect(ub, columns[1, 1, 2, 9:57])
    ub = t.put(np.zeros((5, 16, depth), dtype))
    t.load3dv1(ub, l1, pad, h, w, 0, 1, 1, x0, y0, *common, 2, 0, three, pad_value=given)
    expected = np.zeros((5, 16, depth), dtype)
    expected[::2] = columns.reshape(12, -1, depth)[4:7, :16]
    t.expect(ub, expected)
    t.verify()


@pytest.mark.parametrize("dtype", [F32, F16])
def test_columns_add_into_the_image(dtype):
    t, image = Bench(), noise(0, (7, 9, 16), dtype)
    pad, stride, size, dilation = (1, 1, 1, 0), (2, 1), (3, 3), (1, 1)
    pixels = taps(np.arange(63).reshape(1, 7, 9, 1), pad, stride, size, dilation, -1)[0, ..., 0]
    ub, expected, two = t.put(image), image.reshape(63, 16).copy(), t.unknown(2)
    for kh, kw in ((0, 0), (2, 1), (1, 2)):
        columns = noise(kh, (32, 16), dtype)
        columns[30:] = 0
        t.col2img(ub, t.put(columns), pad, 7, 9, kw, kh, -1, -1, *stride, *size, *dilation, two)
        inside = pixels[kh, kw] >= 0
        expected[pixels[kh, kw][inside]] += columns[:30][inside]
    t.expect(ub, expected)
    t.verify()


def test_a_checked_run_minds_only_the_pixels_that_are_read():
    for height, kinds in ((4, []), (40, ["bounds"])):
        t = Bench()
        l1, ub = t.put(noise(0, (4, 4, 16)), tik.scope_cbuf), t.new(F16, 512)
        t.load3dv1(ub, l1, [0] * 4, height, 4, *[0] * 5, *[1] * 8, 2)
        t.expect(ub, 0)
        findings = t.BuildCCE("pixels", t.inputs, t.outputs).findings(*t.feed.values())
        assert [finding.kind for finding in findings][:1] == kinds


def test_channels_are_merged_and_rows_broadcast():
    t = Bench()
    for dtype, kept in ((F16, 4), (np.uint8, 8)):
        x = noise(0, (16, 4 * kept), dtype)
        t.vmrgch(packed := t.new(dtype, 16 * kept), t.put(x), 2)
        t.expect(packed, x[:, :kept])
    x, sums, ub = noise(1, 80, F32), t.new(F32, 1280, tik.scope_cc), t.new(F32, 1024)
    t.broadcast_ub_to_l0c(sums, t.put(x), 2, 2, 1, 1)
    t.data_move(ub, sums, 0, 2, 2, 1, 0)
    t.expect(ub, np.concatenate([x[:32], x[40:72]]).reshape(4, 1, 16).repeat(16, 1))
    t.verify()


@pytest.mark.parametrize(("mode", "mask"), [(0, 128), (1, 40)])
def test_interpolation(mode, mask):
    t, x, weights = Bench(), np.arange(1, 513, dtype=F16), np.arange(2, 34, dtype=F16)
    dst, offsets = t.put(np.full(256, -1, F16)), t.put(np.arange(32, dtype=np.int32) * 32)
    t.vbi(mask, dst, t.put(x), t.put(weights), offsets, 1, 2, t.unknown(2), mode, 128)
    scale = weights.reshape(2, 2, 8, 1) if mode else weights[:4].reshape(2, 2, 1, 1)
    terms = (x.reshape(2, 2, 8, 16) * scale).reshape(2, 2, 128)
    expected = np.where(np.arange(128) < mask, terms[:, 0] + terms[:, 1], -1)
    assert mode or [*expected[0, :4], expected[1, -1]] == [389, 394, 399, 404, 4096]
    t.expect(dst, expected)
    t.verify()


def test_a_finding_on_interpolation_names_the_users_tensor():
    t = Bench()
    dst, offsets = t.put(np.zeros(256, F16)), t.put(np.arange(32, dtype=np.int32) * 32)
    unwritten = t.Tensor("float16", (512,), tik.scope_ubuf, "image")
    t.vbi(128, dst, unwritten, t.put(np.ones(32, F16)), offsets, 1, 2, 2, 0, 128)
    t.expect(dst, np.zeros(256))
    t.verify()
    found = t.kernel.findings(*t.feed.values())
    assert [(finding.kind, finding.tensor) for finding in found] == [("unwritten", "image")]


def test_operands_that_are_lists_of_blocks():
    t, a, b = Bench(), noise(0, (8, 8), F32), noise(1, (8, 8), F32)
    x, y, z = t.put(a), t.put(b), t.put(np.zeros((8, 8), F32))
    t.scatter_vmul(t.unknown(11), [z[8], z[0]], [x[0], x[24]], [y[16], y[16]], 2, 4, 1, 0)
    expected = np.zeros((8, 8), F32)
    expected[[1, 5]], expected[[0, 4], :3] = a[:2] * b[2], (a[3:5] * b[2])[:, :3]
    t.expect(z, expected)
    halves = t.put(np.ones((2, 16), F16))
    t.scatter_vconv(16, "", [halves[16], halves[0]], [x[0], x[8]], 1, 0, 0, None, True)
    t.expect(halves, np.concatenate([np.ones((2, 8)), a[[1, 0]]], axis=1))
    t.scatter_vector_dup([0, 0b100000010], [y[8], y[0]], 3, 1, 0)
    t.scatter_vaxpy(8, [y[56]], [x[0]], 2, 2, 0, 1)
    b = b.copy()
    b[1, 1] = b[0, 0] = 3
    b[7] = b[7] + 2 * a[0] + 2 * a[1]
    t.expect(y, b)
    t.verify()


def test_the_offset_in_the_sides_of_boxes():
    t, boxes = Bench(), np.tile(np.array([1, 2, 4, 7, 0, 0, 0, 0], F16), 16)
    for offset, area in ((None, 24), (0.0, 15)):
        if offset is not None:
            t.set_rpn_offset(offset)
        t.vrpac(areas := t.new(F16, 16), ub := t.put(boxes), 1)
        t.viou(shared := t.new(F16, 256), ub, ub, 1)
        t.expect(areas, [area] * 16)
        t.expect(shared, [area] * 256)
    t.verify()


def test_sums_start_from_fractals_that_are_moved_in_from_ub():
    t, (a, b), start = Bench(), noise(0, (2, 16, 16)), noise(1, 520, F32)
    sums, ub = t.new(F32, 768, tik.scope_cc), t.new(F32, 512)
    t.data_move(sums, t.put(start), 0, 2, 1, 1, 1)
    t.matmul(sums[512:], t.put(a, tik.scope_cbuf), t.put(b, tik.scope_cbuf), 16, 16, 16, False)
    t.data_move(ub, sums, 0, 2, 1, 1, 0)
    product = a.astype(F32) @ b.T.astype(F32)
    t.expect(ub, [start[:256], start[264:] + product.reshape(-1)], atol=1e-5)
    t.verify()


def test_a_chip_without_float32_keeps_products_in_float16():
    tik.set_current_compile_soc_info("Hi3796CV300CS")
    t, (a, b) = Bench(), noise(0, (2, 16, 16))
    sums, out = t.new(F16, 256, tik.scope_cc), t.new(F16, 256, tik.scope_gm)
    t.matmul(sums, t.put(a, tik.scope_cbuf), t.put(b, tik.scope_cbuf), 16, 16, 16)
    t.fixpipe(out, sums, 1, blocks(sums), 0, 0)
    t.expect(out, a.astype(F32) @ b.T.astype(F32), rtol=1e-3)
    t.verify()
