"""Moves, transposes, compaction, proposals and whole-tensor calls."""

import numpy as np
import pytest

from pypto_jax import KernelError, tik
from tests.pypto_jax.tik.bench import Bench, noise

F16, F32 = np.float16, np.float32


def test_long_moves_of_a_run_time_length():
    t, x = Bench(), noise(0, 20_000, F32)
    gm, (burst, none) = t.gm(x), t.unknown(1301, 0)
    ub = t.new(F32, 20_000)
    t.data_move(ub, gm[3], 0, 1, burst, 0, 0)
    t.data_move(ub, gm, 0, none, 7, 0, 0)
    t.data_move(ub[8], ub, 0, 1, burst, 0, 0)
    t.vec_muls(64, ub, ub, 2, burst // 10, 8, 8)
    expected = np.zeros_like(x)
    expected[:8], expected[8:10416] = x[3:11], x[3:10411]
    expected[: 130 * 64] *= 2
    t.expect(ub, expected)
    t.verify()


@pytest.mark.parametrize("is_run_time", [False, True])
def test_padded_moves_count_bytes(is_run_time):
    t, x = Bench(), np.arange(1, 41, dtype=F32)
    twelve, four, five = t.unknown(12, 4, 5) if is_run_time else (12, 4, 5)
    ub, out = t.put(np.full(32, -1, F32)), t.gm(np.full(16, -1, F32))
    t.data_move_pad(ub, t.gm(x)[1], 2, twelve, 1, four, 2, 1, 0.5)
    first, second = [0.5, 2, 3, 4, 0.5, 0.5], [0.5, 6, 7, 8, 0.5, 0.5]
    t.expect(ub, first + [0.5] * 2 + [-1] * 8 + second + [0.5] * 2 + [-1] * 8)
    t.data_move_pad(out[1], ub, 2, twelve, four, 1)
    t.data_move_pad(out[12], ub, 1, five, 0, 0)
    expected = np.array([-1, *first[:3], -1, *second[:3]] + [-1] * 8, F32)
    expected[12:].view(np.uint8)[:5] = np.array(first, F32).view(np.uint8)[:5]
    t.expect(out, expected)
    t.verify()


@pytest.mark.parametrize("is_run_time", [False, True])
def test_without_paddings_the_filler_is_each_bursts_first_element(is_run_time):
    t, x = Bench(), np.array([5, 2, 3, 9, 7, 1, 4, 8], np.float16)
    six, five, none = t.unknown(6, 5, 0) if is_run_time else (6, 5, 0)
    ub, total = t.put(np.full(48, -1, np.float16)), t.put(np.zeros(16, np.float16))
    t.data_move_pad(ub, t.gm(x), 2, six, 0, 2, none, none, padding_value=100)
    t.expect(ub, [5, 2, 3] + [5] * 13 + [7, 1, 4] + [7] * 13 + [-1] * 16)
    t.vcadd(16, total, ub, 1, 1, 1, 8)
    t.expect(total, [75] + [0] * 15)
    words, odd = np.array([0x0102, 0x0304, 0x0506], np.int16), t.new("int16", 16)
    t.data_move_pad(odd, t.gm(words), 1, five, 0, 0)
    t.expect(odd, [0x0102, 0x0304, 0x0106] + [0x0102] * 13)
    t.verify()


def test_padding_without_a_value_is_reported_when_it_is_used():
    for mask, kinds in ((2, []), (3, ["unwritten"])):
        t = Bench()
        ub, out = t.new(F32, 8), t.new(F32, 1, tik.scope_gm)
        t.data_move_pad(ub, t.gm(np.ones(2, F32)), 1, 8, 0, 0, right_padding=1)
        t.vcadd(mask, ub, ub, 1, 1, 1, 8)
        t.data_move_pad(out, ub, 1, 4, 0, 0)
        kernel = t.BuildCCE("padded", t.inputs, [out])
        assert [finding.kind for finding in kernel.findings(*t.feed.values())] == kinds


def test_a_move_between_dtypes_copies_the_bytes():
    t, x = Bench(), noise(0, 64, "int32")
    source = t.gm(x)
    for dtype in ("float32", "float16", "uint8", "int64"):
        ub = t.put(np.zeros(16, np.int32).view(dtype))
        t.data_move(ub, source[3], 0, 2, 1, 1, 0)
        t.expect(ub, np.concatenate([x[3:11], x[19:27]]).view(dtype))
    t.verify()


def test_atomic_add_in_each_dtype_and_switched_at_run_time():
    t = Bench()
    for mode, dtype in enumerate(["float32", "float16", "int16", "int32", "int8"], 1):
        x = np.arange(32, dtype=dtype)
        ub, out = t.put(x), t.gm(np.ones(32, dtype))
        with t.for_range(0, 3) as i:
            with t.if_scope(i == 1):
                t.set_atomic_add(mode)
            t.data_move(out, ub, 0, 1, x.itemsize, 0, 0)
        t.set_atomic_add(0)
        t.expect(out, 3 * x)
    t.verify()
    t.set_atomic_add(1)
    t.data_move(out, ub, 0, 1, 1, 0, 0)
    with pytest.raises(KernelError, match="set_atomic_add is on for another dtype"):
        t.verify()


def test_matrix_transposes():
    t, x = Bench(), noise(0, (4, 16, 16), "uint16")
    src = t.put(x.view(F16))
    t.vtranspose(one := t.new(F16, 256), src[256])
    t.expect(one, x[1].T.view(F16))
    t.v4dtrans(True, channels := t.new(F16, 96), src, 32, 3)
    t.expect(channels, x.reshape(-1, 32)[:3].T.view(F16))
    t.v4dtrans(False, back := t.new(F16, 96), channels, t.unknown(32), 3)
    t.expect(back, x.reshape(-1)[:96].view(F16))
    t.vec_trans(src, src, 2, 2, 2)
    t.expect(src, np.stack([x[0].T, x[1], x[2].T, x[3]]).view(F16))
    t.verify()


def scattered(source, dst_high=False, src_high=False):
    """The manual's three formulas, for 16 source blocks."""
    out = np.zeros_like(source)
    for j, i in np.ndindex(16, min(source.shape[1], 16)):
        if source.itemsize == 4:
            out[2 * i + j // 8, j % 8] = source[j, i]
        else:
            out[i, 16 * dst_high + j] = source[j, 16 * src_high + i]
    return out


def test_scatter_transposes():
    t, starts = Bench(), {}
    order = np.random.default_rng(0).permutation(16)
    for dtype, is_high in (("int16", False), ("float32", False), ("int8", True)):
        block = 32 // np.dtype(dtype).itemsize
        x = np.arange(32 * block).astype(dtype).reshape(2, 16, block)
        src, dst, late = t.put(x), t.new(dtype, x.shape), t.new(dtype, x.shape)
        sources = [src[0, k, 0] for k in range(16)]
        t.vnchwconv(is_high, is_high, [dst[0, k, 0] for k in range(16)], sources, 2, 16, 16)
        expected = np.stack([scattered(part, is_high, is_high) for part in x])
        t.expect(dst, expected)
        starts[dtype] = expected.reshape(-1).tolist()
        targets = [late[0, int(k), 0] for k in order]
        t.vec_trans_scatter(False, is_high, targets, sources, 1, 16, 16)
        t.expect(late, [0 * x[0], scattered(x[1], False, is_high)[np.argsort(order)]])
    assert starts["int16"][:18] == [*range(0, 256, 16), 1, 17]
    assert starts["float32"][:18] == [*range(0, 128, 8), 1, 9]
    assert starts["int8"][16:20] == [16, 48, 80, 112]
    t.verify()


def test_compaction_and_gather():
    t, x = Bench(), noise(0, 192, F32)
    flags = noise(1, (3, 256), F32) > 0
    src, pattern = t.put(x), t.put(np.packbits(flags, bitorder="little").view(np.uint32))
    count, (total, two) = t.Scalar("uint32"), t.unknown(150, 2)
    cases = [
        ((0, p, 3, 1, 8, 0, 0, count), x[s::k]) for p, s, k in ((1, 0, 2), (6, 3, 4), (7, 0, 1))
    ]
    cases += [
        ((0, pattern, 3, 1, 8, 1, 0, count), x[flags[:, :64].reshape(-1)]),
        ((0, pattern, two, 1, 8, 0, 0, count), x[:128][np.tile(flags[0, :64], 2)]),
        ((total, pattern, 1, 1, 0, 0, 0, count, "counter"), x[:150][flags[0, :150]]),
        ((total, pattern, 3, 1, 8, 1, 0, count, "counter"), x[:150][flags[0, :150]]),
        ((151, 2, 3, 1, 8, 0, 0, count, "counter"), x[1:151:2]),
    ]
    for (mask, *rest), kept in cases:
        t.vreduce(mask, dst := t.put(np.ones(192, F32)), src, *rest)
        t.expect(dst, np.append(kept, np.ones(192 - kept.size)))
        t.expect_values([count], [kept.size])
    order = np.random.default_rng(0).integers(0, 190, (2, 64), np.int32)
    t.vgather(50, dst := t.new(F32, 128), src, t.put(order * 4), 2, 8, 8)
    t.expect(dst, np.where(np.arange(64) < 50, x[order + 2], 0))
    t.verify()


def proposals(seed, count):
    rng = np.random.default_rng(seed)
    boxes = rng.integers(0, 12, (count, 8)).astype(F16)
    boxes[:, 2:4] += boxes[:, :2]
    return boxes


def by_score(boxes):
    return boxes[np.argsort(-boxes[:, 4], kind="stable")]


def test_proposal_fields_sorting_and_areas():
    t, boxes = Bench(), proposals(0, 32)
    src, labels = t.put(boxes), np.arange(32, dtype=F16)
    t.vconcat(src, t.put(labels), 2, 5)
    boxes = boxes.copy()
    boxes[:, 5] = labels
    t.vextract(scores := t.new(F16, 32), src, 2, 4)
    t.expect(scores, boxes[:, 4])
    t.vrpsort16(dst := t.new(F16, (32, 8)), src, 2)
    t.expect(dst, [by_score(boxes[:16]), by_score(boxes[16:])])
    t.vrpac(area := t.new(F16, 32), src, 2)
    areas = (boxes[:, 2] - boxes[:, 0] + 1) * (boxes[:, 3] - boxes[:, 1] + 1)
    t.expect(area, areas)
    t.vaadd(dst := t.new(F16, 512), area, area[16], 2)
    t.expect(dst, areas[:, None] + areas[16:])
    t.viou(dst, src, src[16, 0], 2)
    cells = [{*np.ndindex(*(box[2:4] + 1))} for box in boxes.astype(int)]
    cells = [
        {c for c in inside if c[0] >= b[0] and c[1] >= b[1]}
        for inside, b in zip(cells, boxes, strict=True)
    ]
    t.expect(dst, [len(a & b) for a in cells for b in cells[16:]])
    t.verify()


@pytest.mark.parametrize("suspends", [False, True])
def test_merging(suspends):
    t, lists = Bench(), [by_score(proposals(k, n)) for k, n in enumerate((6, 9, 4))]
    lists[1][2, 4] = 99
    taken, merged = [0, 0, 0], []
    while left := [k for k in range(3) if taken[k] < len(lists[k])]:
        if suspends and len(left) < 3:
            break
        k = max(left, key=lambda k: lists[k][taken[k], 4])
        merged.append(lists[k][taken[k]])
        taken[k] += 1
    sources, counts = [t.put(each) for each in (*lists, lists[0])], t.ScalarArray("int64", 4)
    lengths = [6, t.unknown(9), 4, 0]
    t.vmrgsort4(dst := t.new(F16, (19, 8)), sources, lengths, suspends, "0111", 1, counts)
    t.expect(dst, np.concatenate([merged, np.zeros((19 - len(merged), 8))]))
    t.expect_values([*counts], [*taken, 0])
    t.verify()


def test_suppression():
    t, rng = Bench(), np.random.default_rng(0)
    overlaps, suppressed = rng.random((48, 16)) < 0.04, list(rng.random(32) < 0.5)
    overlaps[32:] |= rng.random((16, 16)) < 0.2
    rows = t.put(np.packbits(overlaps, axis=1, bitorder="little").view(np.uint16).reshape(-1))
    t.set_rpn_cor_ir(0)
    flags = t.rpn_cor(rows, t.put(np.array(suppressed, np.uint16)), 1, 1, 2)
    t.rpn_cor_diag(dst := t.new("uint16", 16), rows[32], flags)
    for box in range(16):
        suppressed.append(any(overlaps[a, box] and not suppressed[a] for a in range(32 + box)))
    assert 0 < sum(suppressed[32:]) < 16
    t.expect(dst, suppressed[32:])
    t.verify()


def test_whole_tensor_calls_follow_slices():
    t, x = Bench(), noise(0, (3, 5, 7), F32)
    gm, ub, n = t.gm(x), t.new(F32, (4, 6)), t.unknown(3)
    t.h_duplicate(ub, 9)
    t.h_data_move(ub[1:4, 2:5], gm[1, 2:5, 3:6])
    held = np.full((4, 6), 9, F32)
    held[1:4, 2:5] = x[1, 2:5, 3:6]
    t.h_sub(ub[:n, :2], ub[:n, 3:5], 1)
    held[:3, :2] = held[:3, 3:5] - 1
    t.expect(ub, held)
    for name, expected in {
        "add": held + held,
        "mul": held * held,
        "div": held / held,
        "min": held,
    }.items():
        getattr(t, f"h_{name}")(dst := t.new(F32, (4, 6)), ub, ub)
        t.expect(dst, expected, 1e-6)
    t.h_exp(dst, ub)
    t.expect(dst, np.exp(held), 1e-6)
    t.h_cast(whole := t.new("int32", (4, 6)), ub, "floor")
    t.expect(whole, np.floor(held))
    t.h_cmpv(flags := t.new("uint8", (4, 6)), ub, 0.1, "GE")
    t.h_sel(dst, ub, -1, flags)
    t.expect(dst, np.where(held >= 0.1, held, -1))
    t.h_reduce_sum(sums := t.new(F32, 6), ub[:n, :], 0)
    t.expect(sums, held[:3].sum(0), 1e-6)
    t.h_reduce_max(top := t.new(F32, 1), ub[1:, 2:5])
    t.expect(top, held[1:, 2:5].max())
    t.verify()


def fractals(matrix, depth):
    """`[rows, k]` as `[K1, ceil16(rows), K0]`, with junk in the padding."""
    rows, k = matrix.shape
    junk = np.nan if matrix.dtype.kind == "f" else 77
    padded = np.pad(matrix, ((0, -rows % 16), (0, -k % depth)), constant_values=junk)
    return np.ascontiguousarray(padded.reshape(len(padded), -1, depth).swapaxes(0, 1))


def columns(product):
    """`[m, n]` as `[N / 16, m, 16]`."""
    padded = np.pad(product, ((0, 0), (0, -product.shape[1] % 16)))
    return padded.reshape(len(product), -1, 16).swapaxes(0, 1)


@pytest.mark.parametrize(
    ("dtype", "wide", "depth"), [("float16", "float32", 16), ("int8", "int32", 32)]
)
def test_matmul_and_fixpipe(dtype, wide, depth):
    t, rng = Bench(), np.random.default_rng(0)
    a, b, bias = (rng.integers(-5, 5, shape).astype(dtype) for shape in ((19, 40), (30, 40), 32))
    ua, ub = (t.put(fractals(x, depth), tik.scope_cbuf) for x in (a, b))
    sums = t.new(wide, (2, 32, 16), tik.scope_cbuf_out)
    for init in (True, True, False):
        t.matmul(sums, ua, ub, 19, 40, 30, init_l1out=init)
    product = columns(2 * a.astype(int) @ b.T.astype(int))
    t.fixpipe(out := t.new(wide, (2, 20, 16), tik.scope_gm), sums, 2, 19 * 2, 2, 0)
    t.expect(out, np.pad(product, ((0, 0), (0, 1), (0, 0))))
    scale = None if wide == "float32" else 0.5
    quantise = {"mode": "int322fp16" if scale else "fp322fp16", "mode_param": scale}
    params = {
        "quantize_params": quantise,
        "relu": True,
        "bias": t.put(bias.astype(wide), tik.scope_cbuf),
    }
    t.fixpipe(out := t.new(F16, (2, 19, 16), tik.scope_gm), sums, 2, 19 * 2, 0, 0, params)
    t.expect(out, ((product + bias.reshape(2, 1, 16)) * (scale or 1)).clip(0))
    t.tensor_mov(half := t.new(F16, (2, 17, 16)), sums, "m", 2, 1, 1, 1, deqscale=scale)
    t.expect(half, np.pad(product[:, :16] * (scale or 1), ((0, 0), (0, 1), (0, 0))))
    t.verify()


@pytest.mark.parametrize("m", [1, 32])
def test_load2d_and_mmad(m):
    t, rng = Bench(), np.random.default_rng(0)
    a, b = (rng.integers(-5, 5, shape).astype(F16) for shape in ((m, 48), (48, 32)))
    tiles = np.pad(a[0], (0, 1536 - 48)) if m == 1 else a.reshape(2, 16, 3, 16).swapaxes(1, 2)
    la, lb = t.new(F16, 1536, tik.scope_ca), t.new(F16, 1536, tik.scope_cb)
    t.load2dv1(la, t.put(np.ascontiguousarray(tiles), tik.scope_cbuf), 0, 6, 1, 0)
    by_column = t.gm(np.ascontiguousarray(b.reshape(48, 2, 16).swapaxes(0, 1)))
    for n1 in range(2):
        t.load2dv2(lb[256 * n1], by_column, 3 * n1, 3, 1, 1, 0, True)
    rows = -(-m // 16) * 16
    sums = t.new(F32, (2, rows, 16), tik.scope_cc)
    t.mmad(sums, la, lb, m, 48, 32, 0)
    t.mmad(sums, la, lb, *t.unknown(m, 48, 32, 1))
    t.data_move(out := t.new(F32, sums.shape), sums, 0, 1, rows // 8, 0, 0)
    t.expect(
        out, np.pad(columns(2 * a.astype(int) @ b.astype(int)), ((0, 0), (0, rows - m), (0, 0)))
    )
    t.verify()


@pytest.mark.parametrize(
    ("dtype", "wide", "depth"), [("float16", "float32", 16), ("int8", "int32", 32)]
)
def test_conv2d(dtype, wide, depth):
    t, rng = Bench(), np.random.default_rng(0)
    image = rng.integers(-3, 3, (2, 6, 7, depth)).astype(dtype)
    weight = rng.integers(-3, 3, (2, 2, 3, 32, depth)).astype(dtype)
    padded = np.pad(image.astype(int), ((0, 0), (0, 2), (1, 0), (0, 0)), constant_values=2)
    expected = [
        np.einsum("chwk,chwok->o", padded[:, 2 * y : 2 * y + 2, x : x + 5 : 2], weight.astype(int))
        for y, x in np.ndindex(4, 4)
    ]
    sums = t.new(wide, (2, 16, 16), tik.scope_cbuf_out)
    operands = t.put(image, tik.scope_cbuf), t.put(weight, tik.scope_cbuf)
    t.conv2d(sums, *operands, image.shape, weight.shape, [2, 1], [1, 0, 0, 2], [1, 2], 2)
    t.fixpipe(out := t.new(wide, (2, 16, 16), tik.scope_gm), sums, 2, 32, 0, 0)
    t.expect(out, columns(np.array(expected)))
    t.verify()


@pytest.mark.parametrize("is_earlier_box", [False, True])
def test_a_box_does_not_suppress_itself(is_earlier_box):
    """Box 0 overlaps itself and box 2. The same bits in an earlier box's row do suppress it."""
    t, overlaps = Bench(), np.array([0b101, *(1 << np.arange(1, 16))], np.uint16)
    rows, kept = t.put(np.tile(overlaps, 2)), t.put(np.array([0, *[1] * 15] * 2, np.uint16))
    t.set_rpn_cor_ir(0)
    start = t.unknown(0 if is_earlier_box else 16)
    flags = t.rpn_cor(rows[start], kept, 1, 1, 1 + is_earlier_box)
    t.rpn_cor_diag(dst := t.new("uint16", 16), rows[16], flags)
    t.expect(dst, [is_earlier_box, 0, 1, *[0] * 13])
    t.verify()


def test_a_fill_takes_a_block_stride_of_0_for_1():
    t = Bench()
    for stride in (0, t.unknown(0)):
        t.vector_dup(40, dst := t.put(np.zeros(128, F32)), 7, 2, stride, 8)
        t.expect(dst, 7 * (np.arange(128) % 64 < 40))
    t.verify()


@pytest.mark.parametrize(("used", "is_scalar"), [(2, False), (2, True), (3, True), (4, True)])
def test_a_merge_of_the_lists_that_valid_bit_names(used, is_scalar):
    t, scores = Bench(), np.arange(32, 0, -1).reshape(8, 4).T
    lists = [t.put(np.repeat(each, 8).astype(F16)) for each in scores]
    bits, counts = 2**used - 1, t.ScalarArray("int64", 4)
    dst = t.put(np.zeros(256, F16))
    t.vmrgsort4(dst, lists, [8] * 4, False, t.unknown(bits) if is_scalar else bits, 1, counts)
    t.expect(dst, np.pad(-np.sort(-scores[:used], None), (0, 32 - 8 * used)).repeat(8))
    t.expect_values([*counts], [8] * used + [0] * (4 - used))
    t.verify()
    assert {finding.kind for finding in t.kernel.findings(*t.feed.values())} <= {"overhang"}


def test_whole_tensor_functions():
    t, x = Bench(), noise(0, (4, 6), F32)
    positive = abs(x) + 1
    cases = {"abs": (x, abs(x)), "relu": (x, x.clip(0)), "ln": (positive, np.log(positive))}
    for name, power in (("rec", -1), ("sqrt", 0.5), ("rsqrt", -0.5)):
        cases[name] = positive, positive**power
    for name, (given, expected) in cases.items():
        getattr(t, f"h_{name}")(dst := t.new(F32, (4, 6)), t.put(given))
        t.expect(dst, expected, rtol=1e-6)
    t.h_reduce_min(dst := t.new(F32, 4), t.put(positive)[:, 1:], 1)
    t.expect(dst, positive[:, 1:].min(1))
    t.verify()
