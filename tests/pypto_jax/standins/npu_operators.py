"""The reference operators against NumPy and torch's own. test_torch_npu.py runs this apart."""

import numpy as np
import pypto
import pytest
import torch
import torch_npu
from torch.nn.functional import scaled_dot_product_attention, silu
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def call(name, *args, **options):
    """The results on the host. They must come on the operands' NPU, and from both homes."""
    args, options = tree_map_only(torch.Tensor, lambda x: x.to("npu:1"), (args, options))
    results = [
        getattr(home, f"npu_{name}")(*args, **options) for home in (torch_npu, torch.ops.npu)
    ]
    assert {str(x.device) for x in tree_leaves(results) if torch.is_tensor(x)} == {"npu:1"}
    assert_close(*results)
    return tree_map_only(torch.Tensor, lambda x: x.cpu(), results[0])


def integers(*shape, most=8, dtype=torch.int8):
    return torch.randint(-most, most, shape, dtype=dtype)


def int8(x):
    return torch.tensor(np.rint(x.numpy()).clip(-128, 127).astype(np.int8))


def by_rows(x):
    scale = x.abs().amax(-1) / 127
    return int8(x / scale[:, None]), scale


def attention(q, k, v, sees=None, scale=0.3):
    return scaled_dot_product_attention(q, k, v, sees, scale=scale, enable_gqa=True)


def band(queries, keys, before, after, shift):
    rows = [
        [i + shift - before <= j <= i + shift + after for j in range(keys)] for i in range(queries)
    ]
    return torch.tensor(rows)


def test_norms_activations_and_casts():
    x, y, cos, sin = np.random.default_rng(0).standard_normal((4, 3, 8), np.float32)
    x[2] = 0
    gamma = y[0]

    def rms(v, gamma=gamma):
        scale = 1 / np.sqrt((v * v).mean(-1, keepdims=True) + 1e-6)
        return v * scale * gamma, scale

    def turned(v, pairs):
        out = v * cos
        for a, b in pairs:
            out[:, a] -= v[:, b] * sin[:, a]
            out[:, b] += v[:, a] * sin[:, b]
        return out

    halves, neighbours = [(k, k + 4) for k in range(4)], [(k, k + 1) for k in range(0, 8, 2)]
    scale = np.abs(y * gamma).max(-1) / 127
    cases = [
        ("rms_norm", (x, gamma), {}, rms(x)),
        ("gemma_rms_norm", (x, gamma), {}, rms(x, 1 + gamma)),
        ("add_rms_norm", (x, y, gamma), {}, (*rms(x + y), x + y)),
        ("swiglu", (x,), {"dim": -1}, x[:, :4] / (1 + np.exp(-x[:, :4])) * x[:, 4:]),
        ("rotary_mul", (x, cos, sin), {}, turned(x, halves)),
        ("rotary_mul", (x, cos, sin), {"rotary_mode": "interleave"}, turned(x, neighbours)),
        ("interleave_rope", (x, cos, sin), {}, turned(x[:, [0, 2, 4, 6, 1, 3, 5, 7]], halves)),
        ("dynamic_quant", (0 * x,), {}, (np.zeros((3, 8), np.int8), np.zeros(3, np.float32))),
        (
            "dynamic_quant",
            (y,),
            {"smooth_scales": torch.tensor(gamma)},
            (np.rint(y * gamma / scale[:, None]).astype(np.int8), scale),
        ),
        ("format_cast", (x,), {"acl_format": 29}, x),
        ("dtype_cast", (x,), {"dtype": torch.float16}, x.astype(np.float16)),
        ("silu", (x,), {}, x / (1 + np.exp(-x))),
        ("fast_gelu", (x,), {}, x / (1 + np.exp(-1.702 * x))),
    ]
    for name, arrays, options, expected in cases:
        for home in (torch_npu, torch.ops.npu):
            got = getattr(home, f"npu_{name}")(*(torch.tensor(a).npu() for a in arrays), **options)
            torch.testing.assert_close(got, torch.utils._pytree.tree_map(torch.tensor, expected))
    q, k, *angles = map(torch.tensor, (x, y, cos, sin))
    torch_npu.npu_apply_rotary_pos_emb(q, k, *angles)
    np.testing.assert_allclose([q, k], [turned(x, halves), turned(y, halves)], atol=1e-6)
    got = torch_npu.npu_scatter_nd_update(torch.zeros(2, 2), torch.tensor([[1, 0]]), torch.ones(1))
    assert got.tolist() == [[0, 0], [1, 0]]
    assert torch_npu.get_npu_format(torch_npu.npu_format_cast(q, torch_npu.Format.FRACTAL_NZ)) == 29


LAYOUTS = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
}
GROUPED = {"num_heads": 4, "num_key_value_heads": 2}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("mode", "seen"), [(1, None), (2, (9, 0, 0)), (3, (9, 0, 2)), (4, (1, 1, 2)), (0, (1, 1, 0))]
)
def test_attention_with_masks_and_grouped_heads(layout, mode, seen):
    q, (k, v) = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 2, 7, 8)
    mask = torch.rand(2, 1, 5, 7) < 0.3
    mask[..., range(5), range(5)] = False
    sees = (band(5, 7, *seen) if seen else True) & (~mask if mode < 2 else True)
    expected, operands = (
        LAYOUTS[layout](attention(q, k, v, sees)),
        [*map(LAYOUTS[layout], (q, k, v))],
    )
    shared = {"atten_mask": mask if mode < 2 else TRIANGLE, "sparse_mode": mode}
    options = shared | GROUPED | {"input_layout": layout, "pre_tokens": 1, "next_tokens": 1}
    assert_close(call("fused_infer_attention_score", *operands, scale=0.3, **options)[0], expected)
    assert_close(call("prompt_flash_attention", *operands, scale_value=0.3, **options), expected)
    options = shared | {"pre_tockens": 1, "next_tockens": 1, "scale": 0.3}
    assert_close(call("fusion_attention", *operands, 4, layout, **options)[0], expected)


def test_attention_over_packed_sequences():
    q, (k, v) = torch.randn(5, 4, 8), torch.randn(2, 9, 2, 8)
    parts = [(q[:2], k[:4], v[:4]), (q[2:], k[4:], v[4:])]
    expected = torch.cat(
        [
            attention(*(x.transpose(0, 1) for x in p), band(len(p[0]), len(p[1]), 9, 0, 2))
            for p in parts
        ],
        1,
    ).transpose(0, 1)
    options = {"atten_mask": TRIANGLE, "sparse_mode": 3, "scale": 0.3}
    ends = {"actual_seq_lengths": [2, 5], "actual_seq_lengths_kv": [4, 9], "softmax_lse_flag": True}
    got, lse = call(
        "fused_infer_attention_score", q, k, v, input_layout="TND", **options, **ends, **GROUPED
    )
    assert_close(got, expected)
    assert_close(lse[4, 3, 0], (k[4:, 1] @ q[4, 3] * 0.3).logsumexp(0))
    ends = {"actual_seq_qlen": [2, 5], "actual_seq_kvlen": [4, 9], "softmax_layout": "TND"}
    got, top, total, *_ = call("fusion_attention", q, k, v, 4, "TND", **options, **ends)
    assert_close((got, top + total.log()), (expected, lse.expand(5, 4, 8)))


@pytest.mark.parametrize("layout", ["BNSD", "BSH"])
def test_decoding_from_a_paged_int8_cache(layout):
    q, cache, factors = torch.randn(2, 4, 1, 8), integers(2, 5, 2, 4, 8), torch.rand(2, 2, 1, 8)
    table, lengths = torch.tensor([[3, 0, 4], [1, 99, -1]]), [9, 2]
    expected = []
    for b, n in enumerate(lengths):
        tokens = torch.stack([cache[:, table[b, j // 4], :, j % 4] for j in range(n)], 2)
        expected.append(attention(q[b], *(tokens * factors)))
    operands = q, *map(LAYOUTS[layout], cache)
    options = GROUPED | {"input_layout": "BNSD", "block_table": table, "block_size": 4}
    got = call(
        "incre_flash_attention",
        *operands,
        actual_seq_lengths=lengths,
        scale_value=0.3,
        antiquant_scale=factors,
        **options,
    )
    assert_close(got, torch.stack(expected))
    options |= {"key_antiquant_scale": factors[:1], "value_antiquant_scale": factors[1:]}
    fused = call(
        "fused_infer_attention_score",
        *operands,
        actual_seq_lengths_kv=lengths,
        scale=0.3,
        **options,
    )
    assert_close(fused[0], got)


def test_attention_with_rotary_parts_a_bias_and_short_sequences():
    (q, k), v, bias = torch.randn(2, 2, 1, 3, 12), torch.randn(2, 1, 3, 8), torch.randn(1, 1, 3, 3)
    options = {"query_rope": q[..., 8:], "key_rope": k[..., 8:], "pse_shift": bias, "scale": 0.3}
    got, _ = call(
        "fused_infer_attention_score",
        q[..., :8],
        k[..., :8],
        v,
        input_layout="BNSD",
        actual_seq_lengths=[3, 2],
        **options,
    )
    expected = attention(q, k, v, bias)
    expected[1, :, 2] = 0
    assert_close(got, expected)


def test_fusion_attention_has_a_gradient():
    operands = [torch.randn(1, 2, 4, 8, requires_grad=True) for _ in range(3)]
    got = call("fusion_attention", *operands, 2, "BNSD", atten_mask=TRIANGLE[:4, :4], scale=0.3)[0]
    expected = attention(*operands, ~TRIANGLE[:4, :4])
    assert_close(*(torch.autograd.grad(x.square().sum(), operands) for x in (got, expected)))


def test_int4_is_packed_from_the_lowest_bits():
    values = torch.tensor([[1, 2, 3, 4, 5, 6, 7, -8]], dtype=torch.int32)
    word = call("convert_weight_to_int4pack", values)
    assert word.tolist() == [[0x87654321 - 2**32]]
    assert call("quantize", values.float(), torch.ones(8), None, torch.quint4x2, -1, False) == word
    assert_close(call("anti_quant", word, torch.ones(8), offset=torch.ones(8)), (values + 1).half())


def test_quantize_rounds_to_even_and_saturates():
    x, scales = torch.tensor([[1.0, 3, 999], [-999, 5, 2]]), torch.tensor([2.0, 1])
    got = call("quantize", x, scales, torch.tensor([0, 1]), torch.qint8, 0)
    assert_close(got, torch.tensor([[0, 2, 127], [-128, 6, 3]], dtype=torch.int8))


def test_quant_matmul():
    x, w, bias = integers(2, 3, 16), integers(16, 8), integers(8, most=99, dtype=torch.int32)
    scale, tokens, exact = torch.randint(1, 9, (8,)) / 64, torch.rand(3), x.int() @ w.int()
    got = call(
        "quant_matmul", x, w, scale, pertoken_scale=tokens, bias=bias, output_dtype=torch.float32
    )
    assert_close(got, (exact + bias) * scale * tokens[:, None])
    got = call("quant_matmul", x, w, scale, bias=bias.float(), output_dtype=torch.float32)
    assert_close(got, exact * scale + bias)
    parameter = call("trans_quant_param", scale, torch.full((8,), -3.0))
    assert_close(call("quant_matmul", x, w, parameter), int8(exact * scale - 3))
    x4, w4 = (call("convert_weight_to_int4pack", a.int()) for a in (x, w.T.contiguous()))
    assert_close(call("quant_matmul", x4, w4.T, scale, output_dtype=torch.int32), exact)


@pytest.mark.parametrize("is_packed", [False, True])
def test_weight_quant_batchmatmul_in_groups(is_packed):
    x, w, (scale, offset) = torch.randn(3, 40), integers(40, 8), torch.rand(2, 2, 8)
    expected = x[:, :32] @ ((w[:32] + offset[0]) * scale[0]) + x[:, 32:] @ (
        (w[32:] + offset[1]) * scale[1]
    )
    w = call("convert_weight_to_int4pack", w.int()) if is_packed else w
    assert_close(
        call("weight_quant_batchmatmul", x, w, scale, offset, antiquant_group_size=32), expected
    )


@pytest.mark.parametrize("kind", range(3))
def test_grouped_matmul(kind):
    groups = torch.tensor([[2, 2, 5], [2, 0, 3], [[0, 2], [2, 3]]][kind])
    x, w, scale, tokens = integers(5, 4), integers(3, 4, 6), torch.rand(3, 6), torch.rand(5)
    options = {"group_list": groups, "group_list_type": kind, "group_type": 0, "split_item": 2}
    owners = [0, 0, 2, 2, 2]
    exact = torch.einsum("mk,mkn->mn", x.float(), w[owners].float())
    assert_close(
        call("grouped_matmul", [x.float()], [w.float()], act_type=1, **options), [exact.relu()]
    )
    assert_close(
        call("grouped_matmul", [x.float()], [w], antiquant_scale=[scale], **options),
        [exact * scale[owners]],
    )
    got = call(
        "grouped_matmul",
        [x],
        [w],
        scale=[scale],
        per_token_scale=[tokens],
        output_dtype=torch.float32,
        **options,
    )
    assert_close(got, [exact * scale[owners] * tokens[:, None]])


def test_grouped_matmul_of_lists_and_along_the_sum():
    x, w = torch.randn(3, 5), torch.randn(5, 2)
    xs, ws, expected = [x[:, :2], x[:, 2:]], [w[:2], w[2:]], [x[:, :2] @ w[:2], x[:, 2:] @ w[2:]]
    assert_close(call("grouped_matmul", xs, ws, group_type=-1), expected)
    got = call(
        "grouped_matmul", [x], [w], group_list=torch.tensor([2, 5]), group_type=2, split_item=3
    )
    assert_close(got, [torch.stack(expected)])


def test_a_mixture_of_experts_from_gate_to_sum():
    x, logits, w = torch.randn(6, 4), torch.randn(6, 5), torch.randn(5, 4, 4)
    weights, experts, rows = call("moe_gating_top_k_softmax", logits, None, 2)
    assert_close((weights, experts.long()), tuple(logits.softmax(-1).topk(2)))
    assert rows[1].tolist() == [1, 7]
    sent, places, ends, _ = call(
        "moe_init_routing_v2", x, experts, expert_num=5, expert_tokens_num_flag=True
    )
    (y,) = call("grouped_matmul", [sent], [w], group_list=ends, group_type=0, split_item=2)
    got = call("moe_finalize_routing", y, x, None, None, weights, places, experts, 2)
    assert_close(got, x + torch.einsum("te,tk,tekn->tn", weights, x, w[experts.long()]))


def test_routing_drops_what_passes_a_capacity_or_a_range():
    x, experts = torch.tensor([[1.0], [2], [3]]), torch.tensor([[2, 0], [2, 1], [0, 2]])
    sent, places, counts, _ = call(
        "moe_init_routing_v2", x, experts, expert_num=3, expert_capacity=2, drop_pad_mode=1
    )
    assert sent[..., 0].tolist() == [[1, 3], [2, 0], [1, 2]]
    assert (places.tolist(), counts.tolist()) == ([4, 0, 5, 2, 1, -1], [2, 1, 3])
    got = call("moe_finalize_routing", sent, None, None, None, torch.ones(3, 2), places, None, 3)
    assert got.tolist() == [[2], [4], [3]]
    options = {"active_expert_range": [1, 3], "expert_tokens_num_type": 2, "row_idx_type": 1}
    sent, places, counts, scales = call(
        "moe_init_routing_v2", x, experts, expert_num=3, quant_mode=1, **options
    )
    assert (places[:4].tolist(), counts.tolist()) == ([3, 0, 2, 5], [[1, 1], [2, 3], [0, 0]])
    assert_close((sent[:, 0] * scales)[:4], torch.tensor([2.0, 1, 2, 3]))


def test_gating_takes_experts_from_the_best_groups():
    scores = torch.tensor([[0.9, 0.1, 0.1, 0.6, 0.5, 0.2]])
    options = {"group_count": 2, "norm_type": 1, "routed_scaling_factor": 1.1}
    weights, experts, _ = call(
        "moe_gating_top_k", scores.logit(), 2, group_select_mode=1, **options
    )
    assert_close((weights, experts.tolist()), (torch.tensor([[0.6, 0.5]]), [[3, 4]]))
    assert call("moe_gating_top_k", scores.logit(), 2, **options)[1].tolist() == [[0, 1]]


def test_swiglu_quantisers():
    x, smooth, owners = torch.randn(3, 8), torch.rand(2, 4), [0, 1, 1]
    options = {"activate_left": True, "quant_mode": 1}
    y, scale = by_rows(silu(x[:, :4]) * x[:, 4:] * smooth[owners])
    got = call("swiglu_quant", x, smooth_scales=smooth, group_index=torch.tensor([1, 3]), **options)
    assert_close(got, (y, 1 / scale))
    sums, columns, tokens = integers(3, 8, dtype=torch.int32), torch.rand(2, 8), torch.rand(3, 1)
    x = sums * columns[owners] * tokens
    options = {"weight_scale": columns, "activation_scale": tokens, "quant_scale": smooth}
    got = call(
        "dequant_swiglu_quant", sums, group_index=torch.tensor([1, 2]), quant_mode=1, **options
    )
    assert_close(got, by_rows(silu(x[:, 4:]) * x[:, :4] * smooth[owners]))


def test_norm_quantisers():
    (a, b), (gamma, beta, scale) = torch.randn(2, 3, 8), torch.rand(3, 8)
    y, ten = torch.rms_norm(a + b, [8], gamma, 1e-6) + beta, torch.tensor([10.0])
    assert_close(call("rms_norm_quant", a + b, gamma, beta, ten, -ten), int8(y * 10 - 10))
    first, _, total = call("add_rms_norm_quant", a, b, gamma, scale, None, beta)
    assert_close((first, total), (int8(y / scale), a + b))
    got = call("add_rms_norm_dynamic_quant", a, b, gamma, smooth_scale2=scale, beta=beta)
    assert_close((got[::3], got[1::3]), (by_rows(y), by_rows(y * scale)))


def test_top_k_top_p():
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3]] * 2).log()
    got = call("top_k_top_p", logits, torch.tensor([1, 0.6]), torch.tensor([3, 4]))
    assert_close(got.exp(), torch.tensor([[0, 0.4, 0.2, 0.3], [0, 0.4, 0, 0.3]]))


def test_what_is_not_implemented_is_refused_by_name():
    x = torch.ones(1, 2, 4)
    paged = {"block_table": torch.tensor([[-1]]), "block_size": 2, "actual_seq_lengths": [2]}
    torch_npu.npu_fused_infer_attention_score(x, x, x, kv_padding_size=None)
    for name, args, options, text in [
        ("fused_infer_attention_score", (x, x, x), {"kv_padding_size": x}, "`kv_padding_size`"),
        (
            "prompt_flash_attention",
            (x, x, x),
            {"sparse_mode": 7},
            "attention` with `sparse_mode=7`",
        ),
        ("fusion_attention", (x, x, x, 1, "BSH", None, x), {}, "`padding_mask`"),
        ("moe_init_routing_v2", (x[0], x[0].int()), {"quant_mode": 9}, "`quant_mode=9`"),
        ("quant_matmul", (x.char(), x.int(), x), {}, "torch.int8 and torch.int32"),
        ("incre_flash_attention", (x, x, x), paged, "outside the cache"),
        ("incre_flash_attention", (x, x, x), {"actual_seq_lengths": [3]}, "at most 2"),
    ]:
        with pytest.raises(pypto.KernelError, match=text):
            getattr(torch_npu, f"npu_{name}")(*args, **options)
